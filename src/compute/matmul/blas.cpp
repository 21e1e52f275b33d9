#include "compute/matmul/blas.hpp"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/per_process.hpp"
#include "base/shared_library.hpp"
#include "base/text.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"
#include "platform/limits.hpp"

namespace headrace::compute::matmul {
namespace {

namespace fs = std::filesystem;

// Declared here, since cuBLAS's header comes only in a package of several hundred megabytes. These
// values are the same in every version from 11 on.
struct Context;
enum class Status { success = 0, allocation_failed = 3, wrong_architecture = 8, unsupported = 15 };
enum class Operation { none = 0, transpose = 1 };
enum class Element { float32 = 0, float64 = 1, float16 = 2, bfloat16 = 14 };
enum class Precision { float32 = 68, float64 = 70, tf32 = 77 };
enum class Algorithm { automatic = -1 };

struct CublasTable {
  base::SharedLibrary library;

  Status (*create)(Context**) = library.required("cublasCreate_v2");
  Status (*destroy)(Context*) = library.required("cublasDestroy_v2");
  Status (*set_stream)(Context*, CUstream) = library.required("cublasSetStream_v2");
  const char* (*status_name)(Status) = library.required("cublasGetStatusName");
  Status (*gemm)(Context*, Operation, Operation, int, int, int, const void*, const void*, Element,
                 int, const void*, Element, int, const void*, void*, Element, int, Precision,
                 Algorithm) = library.required("cublasGemmEx");
};

CublasTable load_cublas() {
  base::WantedLibrary wanted{.name = "cuBLAS",
                             .sonames = {"libcublas.so.12"},
                             .install = "pip install nvidia-cublas-cu12"};
  // cuBLAS 13 does not start on an older driver.
  if (cuda::driver_version() >= 13000)
    wanted.sonames.emplace(wanted.sonames.begin(), "libcublas.so.13");
  const fs::path path = base::find_library(wanted);
  CublasTable table{.library = base::SharedLibrary{path.c_str()}};
  base::require_complete(table.library, wanted, path);
  return table;
}

const CublasTable& cublas() {
  static const auto* const loaded = new base::Lazy<CublasTable>;
  return loaded->get(load_cublas);
}

void check(Status status, const char* operation) {
  if (status == Status::success) return;
  ErrorDetails details{.code = ErrorCode::device,
                       .operation = operation,
                       .cause = base::printable(cublas().status_name(status)),
                       .hint = "Earlier GPU work may be the cause; check it, and `nvidia-smi`"};
  if (status == Status::allocation_failed) {
    details.code = ErrorCode::out_of_memory;
    details.hint = "See what holds the GPU's memory with `nvidia-smi`";
  } else if (status == Status::wrong_architecture || status == Status::unsupported) {
    details.code = ErrorCode::unsupported;
    details.hint = "This GPU may be too old for the type; use float32, or the host";
  }
  throw Error{std::move(details)};
}

Element element_of(DType type) {
  switch (type) {
    case DType::float16: return Element::float16;
    case DType::bfloat16: return Element::bfloat16;
    case DType::float64: return Element::float64;
    default: return Element::float32;
  }
}

/// cuBLAS knows only Fortran order, in which the sums are transposed and the factors swapped.
template <typename Sum>
void run_cublas(Context* context, const Gemm& gemm, Element factor, Precision precision) {
  const auto number = [](std::uint64_t value) { return static_cast<int>(value); };
  const auto operation = [](const Gemm::Factor& side) {
    return side.is_transposed ? Operation::transpose : Operation::none;
  };
  const Element sum = sizeof(Sum) == 8 ? Element::float64 : Element::float32;
  const Sum one = 1;
  const Sum earlier = gemm.adds ? 1 : 0;
  check(cublas().gemm(context, operation(gemm.right), operation(gemm.left), number(gemm.columns),
                      number(gemm.rows), number(gemm.depth), &one, gemm.right.data, factor,
                      number(gemm.right.stride), gemm.left.data, factor, number(gemm.left.stride),
                      &earlier, gemm.sums, sum, number(gemm.sums_stride), precision,
                      Algorithm::automatic),
        "multiply with cuBLAS");
}

Blas open_cublas(DType type, bool tf32, StreamView stream) {
  const Device gpu = stream.device();
  const cuda::ContextScope scope{gpu};
  Context* created = nullptr;
  check(cublas().create(&created), "start cuBLAS");
  const std::shared_ptr<Context> context{created, [gpu](Context* unused) {
                                           cuda::release_on(
                                               gpu, [&](const auto&) { cublas().destroy(unused); });
                                         }};
  check(cublas().set_stream(created, cuda::handle(stream)), "give cuBLAS its stream");
  return [=](const Gemm& gemm) {
    const cuda::ContextScope current{gpu};
    const Element factor = element_of(type);
    if (type == DType::float64)
      return run_cublas<double>(context.get(), gemm, factor, Precision::float64);
    run_cublas<float>(context.get(), gemm, factor, tf32 ? Precision::tf32 : Precision::float32);
  };
}

// CBLAS's values.
enum class Layout { row_major = 101 };
enum class Transpose { none = 111, transpose = 112 };

/// OpenBLAS's function table. Python's packages build it with a prefix to its names, and NumPy's
/// also with 64-bit integers and a suffix.
template <typename Integer>
struct CblasTable {
  template <typename Real>
  using GemmCall = void(Layout, Transpose, Transpose, Integer, Integer, Integer, Real, const Real*,
                        Integer, const Real*, Integer, Real, Real*, Integer);
  template <typename Real>
  using GemvCall = void(Layout, Transpose, Integer, Integer, Real, const Real*, Integer,
                        const Real*, Integer, Real, Real*, Integer);

  base::SharedLibrary library;
  std::string prefix;

  GemmCall<float>* sgemm = required("cblas_sgemm");
  GemmCall<double>* dgemm = required("cblas_dgemm");
  GemvCall<float>* sgemv = required("cblas_sgemv");
  GemvCall<double>* dgemv = required("cblas_dgemv");
  int (*threads)() = required("openblas_get_num_threads");
  void (*set_threads)(int) = required("openblas_set_num_threads");

  base::SharedLibrary::Symbol required(const char* name) {
    return library.required((prefix + name + (sizeof(Integer) == 8 ? "64_" : "")).c_str());
  }
};

/// Prefers the system's OpenBLAS, then SciPy's package, then NumPy's copy, whose name has a hash.
base::WantedLibrary wanted_openblas() {
  base::WantedLibrary library{.name = "OpenBLAS",
                              .sonames = {"libopenblas.so.0", "libscipy_openblas.so"},
                              .install = "pip install scipy-openblas32"};
  for (const fs::path& folder : base::library_folders()) {
    if (folder.filename() != "numpy.libs") continue;
    std::error_code error;
    for (fs::directory_iterator at{folder, error}; at != fs::end(at); at.increment(error)) {
      const std::string name = at->path().filename();
      if (name.find("openblas64_") != std::string::npos) library.sonames.push_back(name);
    }
  }
  return library;
}

Transpose transpose_if(bool is_transposed) {
  return is_transposed ? Transpose::transpose : Transpose::none;
}

template <typename Real, typename Integer>
void run_openblas(const Gemm& gemm,
                  typename CblasTable<Integer>::template GemmCall<Real>* by_matrix,
                  typename CblasTable<Integer>::template GemvCall<Real>* by_vector) {
  const auto number = [](std::uint64_t value) { return static_cast<Integer>(value); };
  const auto* const left = reinterpret_cast<const Real*>(gemm.left.data);
  const auto* const right = reinterpret_cast<const Real*>(gemm.right.data);
  auto* const sums = reinterpret_cast<Real*>(gemm.sums);
  if (gemm.rows > 1) {
    by_matrix(Layout::row_major, transpose_if(gemm.left.is_transposed),
              transpose_if(gemm.right.is_transposed), number(gemm.rows), number(gemm.columns),
              number(gemm.depth), 1, left, number(gemm.left.stride), right,
              number(gemm.right.stride), gemm.adds ? 1 : 0, sums, number(gemm.sums_stride));
    return;
  }
  // gemm would first copy the whole matrix. Some versions' gemv keep a NaN that they scale by 0.
  if (!gemm.adds) std::fill_n(sums, gemm.columns, Real{});
  const auto [lines, length] = gemm.right.is_transposed ? std::pair{gemm.columns, gemm.depth}
                                                        : std::pair{gemm.depth, gemm.columns};
  by_vector(Layout::row_major, transpose_if(!gemm.right.is_transposed), number(lines),
            number(length), 1, right, number(gemm.right.stride), left,
            number(gemm.left.is_transposed ? gemm.left.stride : 1), 1, sums, 1);
}

struct OpenBlas {
  Blas float32;
  Blas float64;
};

template <typename Integer>
OpenBlas load_openblas_as(const base::WantedLibrary& wanted, const fs::path& path) {
  const bool has_prefix = path.filename().native().starts_with("libscipy_");
  const CblasTable<Integer> table{.library = base::SharedLibrary{path.c_str()},
                                  .prefix = has_prefix ? "scipy_" : ""};
  base::require_complete(table.library, wanted, path);
  // OpenBLAS counts the CPUs that it may run on, but knows nothing of a container's quota.
  const auto usable = static_cast<int>(platform::usable_cpus(platform::SystemFiles{}));
  if (table.threads() > usable) table.set_threads(usable);
  return {[=](const Gemm& gemm) { run_openblas<float, Integer>(gemm, table.sgemm, table.sgemv); },
          [=](const Gemm& gemm) { run_openblas<double, Integer>(gemm, table.dgemm, table.dgemv); }};
}

OpenBlas load_openblas() {
  const base::WantedLibrary wanted = wanted_openblas();
  const fs::path path = base::find_library(wanted);
  const bool is_wide = path.filename().native().find("64_") != std::string::npos;
  return is_wide ? load_openblas_as<std::int64_t>(wanted, path)
                 : load_openblas_as<std::int32_t>(wanted, path);
}

}  // namespace

Blas open_blas(DType factor_type, bool tf32, StreamView stream) {
  if (!stream.device().is_host()) return open_cublas(factor_type, tf32, stream);
  static const auto* const loaded = new base::Lazy<OpenBlas>;
  const OpenBlas& openblas = loaded->get(load_openblas);
  return factor_type == DType::float64 ? openblas.float64 : openblas.float32;
}

}  // namespace headrace::compute::matmul
