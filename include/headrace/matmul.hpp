#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include <headrace/array.hpp>
#include <headrace/engine.hpp>
#include <headrace/error.hpp>
#include <headrace/export.hpp>
#include <headrace/tensor.hpp>

namespace headrace {

/// A dense matrix or vector in memory of any kind.
template <typename Byte>
struct BasicMatrix {
  std::span<Byte> memory{};
  DType dtype = DType::float32;
  Shape shape{};
  bool is_fortran_order = false;
};

using Matrix = BasicMatrix<std::byte>;
using ConstMatrix = BasicMatrix<const std::byte>;

/// A `.npy` file, a safetensors or `.npz` file that holds one array, memory, or an open array.
using MatmulInput = std::variant<std::filesystem::path, ConstMatrix, StoredArray>;

/// A `.npy` file to make or replace, or memory of the product's shape and any floating type.
using MatmulOutput = std::variant<std::filesystem::path, Matrix>;

struct MatmulOptions {
  /// Where to compute. By default the GPU that holds an input or the output, or else the host.
  std::optional<Device> device{};
  /// In place of `device`: each computes an equal band of the result, with its own memory limit.
  std::vector<Device> devices{};
  /// The most of that device's memory to take for tiles: by default 4 GiB of a GPU's or 1 GiB of
  /// the host's. Less is taken where less is free, or more would not help.
  std::optional<std::uint64_t> memory_limit{};
  /// Lets a GPU's tensor cores round float32 inputs to 11 significant bits.
  bool tf32 = false;
  /// The matmul starts after the earlier work on this stream. The default is a transfer's.
  std::optional<StreamView> stream{};
  /// Called some 20 times a second, on the caller's thread, with the share of the arithmetic that
  /// is done. What it throws cancels the matmul.
  std::function<void(double)> on_progress{};
  /// Checks the inputs' stored checksums as they are read, and throws `bad_checksum` for damage.
  bool verify = true;
};

/// A matmul's bottleneck.
enum class MatmulLimit {
  storage,     ///< A disk, or copying out of or into the page cache.
  link,        ///< PCIe, or whatever else connects host memory and the GPU.
  arithmetic,  ///< The GPU, or the CPUs.
};

[[nodiscard]] HEADRACE_API std::string_view to_string(MatmulLimit limit) noexcept;

/// The members of `Report` sum up the matmul's transfers, and `target` is the device that
/// computed. With several it is the first, and `limit` and the stages' times are the slowest one's.
struct MatmulReport : Report {
  Shape shape{};  ///< Of the result.
  DType dtype{};  ///< Of the result.
  MatmulLimit limit = MatmulLimit::arithmetic;
  std::uint64_t operations = 0;  ///< Multiplications and additions.
  /// These add up to `bytes`. A matrix that is used where it lies counts in neither.
  std::uint64_t read_bytes = 0;
  std::uint64_t written_bytes = 0;
  /// How long each stage was busy. They overlap.
  double read_seconds = 0;
  double arithmetic_seconds = 0;
  double write_seconds = 0;
  std::uint64_t memory_bytes = 0;  ///< The memory used for tiles.
};

/// The shape, type and bytes of `a` times `b`, by NumPy's rules. Reads only headers, and throws as
/// `matmul` does for inputs that do not fit together.
[[nodiscard]] HEADRACE_API TensorInfo describe_product(const MatmulInput& a, const MatmulInput& b);

/// Computes `out = a @ b` in tiles, so that none of the three need fit in memory. Either input may
/// be a vector. The types are float16, bfloat16, float32 and float64, and sums are kept in float32
/// at the least. A result that is too large for its type, as beyond 65504 in float16, becomes
/// infinity with no error, as in NumPy, PyTorch and cuBLAS. A float32 `out` avoids that.
///
/// Before any work, it throws `invalid_argument` for shapes that do not match, a limit too small
/// for one tile, an output that is also an input and one that would replace a file of another
/// kind, and `unsupported` for another type or a missing cuBLAS or OpenBLAS. After a later failure
/// an output file is as it was, and output memory holds unspecified values. When it returns or
/// throws, nothing touches the caller's memory.
///
/// - Two different input types give float64 if one of them is float64, and otherwise float32. A
///   16-bit result is rounded once, at the end. A bfloat16 result is written to a file as float32,
///   since `.npy` has no bfloat16.
/// - An `.npz` input must be uncompressed. A size may be 0. An input file that changes meanwhile is
///   an error. Input files that do not fit in the page cache bypass it.
/// - It takes at most 7/8 of a GPU's free memory, or half of the host's available memory. The
///   engine's staging comes on top. `memory_limit` must allow a tile of 32 by 32, and entries of a
///   device list that name the same device share it.
/// - An output that overlaps an input, even through a memory map, is refused. So is an output file
///   that the disk has no room for.
/// - OpenBLAS's threads are limited to the container's CPU quota.
// NOLINTNEXTLINE(modernize-use-nodiscard): the report is optional reading.
HEADRACE_API MatmulReport matmul(const MatmulInput& a, const MatmulInput& b,
                                 const MatmulOutput& out, const MatmulOptions& options = {},
                                 const Engine& engine = default_engine());

}  // namespace headrace
