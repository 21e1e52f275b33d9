#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/engine.hpp>
#include <headrace/export.hpp>
#include <headrace/tensor.hpp>

namespace headrace {

enum class Format { safetensors, npy, npz };

[[nodiscard]] HEADRACE_API std::string_view to_string(Format format) noexcept;

/// A tensor, or part of one, and where it goes. It arrives little-endian.
struct TensorRead {
  std::string_view name{};
  std::span<std::byte> memory{};  ///< Of any alignment, and at least as large as `bytes_of` says.
  Slice slice{};
  std::optional<DType> dtype{};  ///< What to cast it to on the way.
  /// One for each axis of the slice, or none for C order without gaps. `memory` then reaches from
  /// the lowest element to the highest, and the bytes between the elements stay as they are. Each
  /// stride must step over all that the smaller ones reach, as in any view of a dense array.
  Strides strides{};
};

/// Stored tensors, listed from their headers alone. It holds its files open, so a later save over
/// them changes nothing here. Copies name the same model. Threads may share one.
class HEADRACE_API Model {
 public:
  /// Opens a safetensors, `.npy` or `.npz` file, an index of shards, or a folder with a model.
  /// Throws `bad_format`, naming the file and the tensor, if a header is damaged or passes a limit.
  explicit Model(const std::filesystem::path& path, const Engine& engine = default_engine());

  /// Opens files of one format as the parts of one model. No two may have a name in common.
  explicit Model(std::span<const std::filesystem::path> files,
                 const Engine& engine = default_engine());

  [[nodiscard]] Format format() const noexcept;
  [[nodiscard]] std::span<const std::filesystem::path> files() const noexcept;
  [[nodiscard]] const Metadata& metadata() const noexcept;

  /// The stored tensors, in the order of the header or the index. Those that an index forgot come
  /// last.
  [[nodiscard]] std::span<const TensorInfo> tensors() const noexcept;

  /// The further names that a save has recorded, which serve wherever a stored name does. One that
  /// the save stored too is also among the `tensors`.
  [[nodiscard]] std::span<const Tie> ties() const noexcept;

  /// Names that the model lists, and `tensors` lacks: entries of an index that no shard holds, and
  /// members of an archive that are object arrays or no arrays. For each, `at` throws the reason.
  [[nodiscard]] std::vector<std::string> omitted() const;

  /// A sentence for whoever loads the whole model, if a name is omitted, its index passes over
  /// shards, its ties cannot be read, or `File::warning` would give one for one of its files.
  [[nodiscard]] std::optional<std::string> warning() const;

  /// The first gives null for a name that is not there, and the second throws `no_tensor`. For a
  /// tied name that is not stored, both give the tensor that it is tied to.
  [[nodiscard]] const TensorInfo* find(std::string_view name) const noexcept;
  [[nodiscard]] const TensorInfo& at(std::string_view name) const;

  /// Moves them all as one transfer, and only the bytes that are wanted. The list need not outlive
  /// the call. A transfer that meets a damaged tensor fails with `bad_checksum`.
  ///
  /// The memory may be on any devices. Reads without strides that have the same tensor, slice and
  /// type share one read of storage, which is copied on. In either case, the call first waits for
  /// the default stream of each of those GPUs that `stream` is not on.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the report is optional reading.
  Report load(std::span<const TensorRead> reads, const TransferOptions& options = {}) const;
  Transfer load_async(std::span<const TensorRead> reads, const TransferOptions& options = {}) const;

 private:
  friend detail::Access;
  struct HEADRACE_HIDDEN State;

  std::shared_ptr<const State> state_;
};

}  // namespace headrace
