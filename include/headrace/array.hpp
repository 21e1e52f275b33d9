#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include <headrace/engine.hpp>
#include <headrace/export.hpp>
#include <headrace/tensor.hpp>

namespace headrace {

namespace arrays {
class ArrayFiles;
}

struct ArrayOptions {
  /// The tensor to open, if the files hold several.
  std::optional<std::string> name{};
  /// The type of raw bytes, or of a void array of NumPy's. Any other file must have this type.
  std::optional<DType> dtype{};

  /// Takes the files as raw bytes, by default `uint8`. Without it they are raw if there is a
  /// `dtype`, and neither a `name`, nor a model's suffix, nor content of a known format.
  std::optional<bool> raw{};
  /// For raw bytes: the shape of a row, where in each file the first one starts, and whether each
  /// number has its most significant byte first.
  Shape row_shape{};
  std::uint64_t offset = 0;
  bool is_big_endian = false;

  /// For raw bytes: makes each row of the array a window of this many consecutive stored rows.
  /// No window spans two files, and what is left after a file's last window is left out.
  std::optional<std::uint64_t> window{};
  /// How many stored rows lie between the starts of two windows. By default `window`.
  std::optional<std::uint64_t> step{};
};

/// What a read of a `StoredArray` fills. The elements arrive dense, in C order and little-endian.
struct ArrayRead {
  std::span<std::byte> memory{};  ///< On any device, of any alignment, and large enough.
  std::optional<DType> dtype{};   ///< What to cast to on the way.
};

/// An array that stays in storage, and is read by index. A row is one index of its first axis.
/// Copies name the same array. Threads may share one.
///
/// A read throws `out_of_range` for an index outside the array or too little memory, before any
/// byte moves. It fails with `file_changed` if one of its files has changed since the opening.
class HEADRACE_API StoredArray {
 public:
  /// Use `open_array`.
  explicit StoredArray(std::shared_ptr<const arrays::ArrayFiles> files) noexcept
      : state_{std::move(files)} {}

  /// The type, shape and size of all the files' rows together.
  [[nodiscard]] const TensorInfo& info() const noexcept;

  /// Reads a slice, which takes `bytes_of(info(), slice, dtype)`. A tensor that is read whole is
  /// checked against its stored checksum.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the report is optional reading.
  Report read(const Slice& slice, const ArrayRead& into, const TransferOptions& options = {}) const;
  Transfer read_async(const Slice& slice, const ArrayRead& into,
                      const TransferOptions& options = {}) const;

  /// Reads these rows, in this order, as one transfer. A row may repeat, and a negative one counts
  /// from the end. The list need not outlive the call.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the report is optional reading.
  Report gather(std::span<const std::int64_t> rows, const ArrayRead& into,
                const TransferOptions& options = {}) const;
  Transfer gather_async(std::span<const std::int64_t> rows, const ArrayRead& into,
                        const TransferOptions& options = {}) const;

 private:
  friend detail::Access;

  std::shared_ptr<const arrays::ArrayFiles> state_;
};

/// Opens a `.npy` file, a tensor of a model or a raw file, from its header alone. Several files are
/// joined along the first axis, and `bad_format` is thrown unless they differ only there.
///
/// A local path that does not exist, and has `*`, `?` or `[`, is a pattern as in the shell. Its
/// files come in natural order, in which "part2" precedes "part10".
///
/// 0-d tensors, compressed members of an `.npz` file, strided views in a PyTorch file and packed
/// rows that split a byte are refused. Zarr and HDF5 open only from Python.
[[nodiscard]] HEADRACE_API StoredArray open_array(std::span<const std::filesystem::path> paths,
                                                  const ArrayOptions& options = {},
                                                  const Engine& engine = default_engine());
[[nodiscard]] HEADRACE_API StoredArray open_array(const std::filesystem::path& path,
                                                  const ArrayOptions& options = {},
                                                  const Engine& engine = default_engine());

}  // namespace headrace
