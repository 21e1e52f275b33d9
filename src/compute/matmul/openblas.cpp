#include <algorithm>
#include <filesystem>
#include <string>
#include <utility>
#include <variant>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/lazy.hpp"
#include "base/library_search.hpp"
#include "base/shared_library.hpp"
#include "compute/matmul/blas.hpp"
#include "platform/limits.hpp"

namespace headrace::compute::matmul {
namespace {

namespace fs = std::filesystem;

// CBLAS's values.
enum class Layout { row_major = 101 };
enum class Transpose { none = 111, transpose = 112 };

/// The one way into OpenBLAS. Python's packages build it with a prefix to its names, and NumPy's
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

using AnyCblasTable = std::variant<CblasTable<std::int32_t>, CblasTable<std::int64_t>>;

constexpr const char* install = "pip install scipy-openblas32";

/// The system's, SciPy's package, and last NumPy's own, whose name holds a hash.
base::WantedLibrary wanted() {
  base::WantedLibrary library{.name = "OpenBLAS",
                              .sonames = {"libopenblas.so.0", "libscipy_openblas.so"},
                              .install = install};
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

template <typename Integer>
AnyCblasTable load_as(const fs::path& path) {
  const bool has_prefix = path.filename().native().starts_with("libscipy_");
  CblasTable<Integer> table{.library = base::SharedLibrary{path.c_str()},
                            .prefix = has_prefix ? "scipy_" : ""};
  if (!table.library.problem().empty()) {
    throw Error{{.code = ErrorCode::unsupported,
                 .operation = "load OpenBLAS",
                 .path = path,
                 .cause = table.library.problem(),
                 .hint = fmt::format("Install it with `{}`", install)}};
  }
  // It counts the CPUs that it may run on, but knows nothing of a container's quota.
  const auto usable = static_cast<int>(platform::usable_cpus(platform::SystemFiles{}));
  if (table.threads() > usable) table.set_threads(usable);
  return table;
}

const AnyCblasTable& cblas() {
  static const auto* const loaded = new base::Lazy<AnyCblasTable>;
  return loaded->get([] {
    const fs::path path = base::find_library(wanted());
    const bool is_wide = path.filename().native().find("64_") != std::string::npos;
    return is_wide ? load_as<std::int64_t>(path) : load_as<std::int32_t>(path);
  });
}

Transpose operation(bool is_transposed) {
  return is_transposed ? Transpose::transpose : Transpose::none;
}

template <typename Real, typename Integer>
void run(const Gemm& gemm, typename CblasTable<Integer>::template GemmCall<Real>* by_matrix,
         typename CblasTable<Integer>::template GemvCall<Real>* by_vector) {
  const auto number = [](std::uint64_t value) { return static_cast<Integer>(value); };
  const auto* const left = reinterpret_cast<const Real*>(gemm.left.data);
  const auto* const right = reinterpret_cast<const Real*>(gemm.right.data);
  auto* const sums = reinterpret_cast<Real*>(gemm.sums);
  if (gemm.rows > 1) {
    by_matrix(Layout::row_major, operation(gemm.left.is_transposed),
              operation(gemm.right.is_transposed), number(gemm.rows), number(gemm.columns),
              number(gemm.depth), 1, left, number(gemm.left.stride), right,
              number(gemm.right.stride), gemm.adds ? 1 : 0, sums, number(gemm.sums_stride));
    return;
  }
  // gemm would first copy the whole matrix. Some versions' gemv keep a NaN that they scale by 0.
  if (!gemm.adds) std::fill_n(sums, gemm.columns, Real{});
  const auto [lines, length] = gemm.right.is_transposed ? std::pair{gemm.columns, gemm.depth}
                                                        : std::pair{gemm.depth, gemm.columns};
  by_vector(Layout::row_major, operation(!gemm.right.is_transposed), number(lines), number(length),
            1, right, number(gemm.right.stride), left,
            number(gemm.left.is_transposed ? gemm.left.stride : 1), 1, sums, 1);
}

template <typename Integer>
class OpenBlas final : public Blas {
 public:
  OpenBlas(const CblasTable<Integer>& table, DType type) : table_{&table}, type_{type} {}

  void multiply(const Gemm& gemm) override {
    if (type_ == DType::float64) return run<double, Integer>(gemm, table_->dgemm, table_->dgemv);
    run<float, Integer>(gemm, table_->sgemm, table_->sgemv);
  }

 private:
  const CblasTable<Integer>* table_;
  DType type_;
};

}  // namespace

std::unique_ptr<Blas> open_openblas(DType type) {
  return std::visit(
      [&]<typename Integer>(const CblasTable<Integer>& found) -> std::unique_ptr<Blas> {
        return std::make_unique<OpenBlas<Integer>>(found, type);
      },
      cblas());
}

}  // namespace headrace::compute::matmul
