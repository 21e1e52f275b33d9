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

enum class Format { safetensors, npy, npz, pytorch, hrz };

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

/// Stored tensors, listed from their headers alone. After a save over its files, a load gives the
/// old tensors or fails with `file_changed`. Copies name the same model. Threads may share one.
class HEADRACE_API Model {
 public:
  /// Opens a safetensors, `.hrz`, PyTorch, `.npy` or `.npz` file, an index, or a model's folder.
  /// Throws `bad_format`, naming the file and the tensor, if a header is damaged or passes a limit.
  /// That includes repeated names, holes, overlaps and trailing bytes in safetensors. The error
  /// says when the file is a plain pickle, a Git LFS pointer, an error page or a truncated
  /// download.
  ///
  /// Every tensor of an index's shards loads, and the index decides between copies. A shard's name
  /// may be a link, but may not be absolute or contain "..". For a URL, the shards are opened
  /// beside the index, with the same query. Shards without an index load if all of "N-of-M" are
  /// there and no name repeats. If one is missing, no other model of the folder is taken instead. A
  /// plain name is preferred to a variant such as ".fp16". A folder that has a model's file or
  /// index both as safetensors and as `.hrz` is an error.
  ///
  /// It reads versions 1 to 3 of `.npy`. An `.npz` file may be zip64, the last of a repeated name
  /// counts, and one thread inflates each compressed member. The limits are:
  /// - 100,000,000 bytes for a safetensors header, an index or a zip directory;
  /// - 1 MiB for a `.npy` header, and 16 MiB for those of an `.npz` file, beyond 256 bytes each;
  /// - 16,777,216 blocks, which hold 4 TiB, for an `.hrz` file;
  /// - 128 levels of nesting in JSON, and 64 in a `.npy` header;
  /// - 1,032 times its stored size for a compressed member.
  ///
  /// It reads both formats of `torch.save`, and never runs or imports what a file names. A tensor's
  /// name is the keys that lead to it, joined by dots, and the rest of the file is described in the
  /// metadata, as docs/reference/stored-formats.md specifies. A view is read through its strides.
  /// Only a tensor that fills its storage has a checksum, and only in the zip format. An object
  /// that code would have to rebuild, which includes sparse, quantised and lazily conjugated
  /// tensors, is `unsupported` when it is asked for. The limits are:
  /// - 100,000,000 bytes, 20,000,000 opcodes and 6,000,000 values for the pickle;
  /// - 64 levels of nesting, and so no container that holds itself;
  /// - 8 MB plus 64 times the pickle's size, and at most 500 MB, for its values with each shared
  ///   one repeated. A value counts as 32 bytes and its text, and a tensor as about 1,500;
  /// - 256 MiB plus 4 times the stored bytes for what broadcast and overlapping views take beyond
  ///   their storages. A view past that is omitted;
  /// - 256 MiB plus 1,024 times the stored bytes for all tensors, with each tied name counted;
  /// - 4,194,304 strided ranges for the views of one load. Each repeat of a broadcast takes one.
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
  /// the save stored too is also among the `tensors`, as is each of a PyTorch file.
  [[nodiscard]] std::span<const Tie> ties() const noexcept;

  /// Names that the model lists, and `tensors` lacks: entries of an index that no shard holds,
  /// members of an archive that are object arrays or no arrays, and objects of a PyTorch file that
  /// hold tensors. For each, `at` throws the reason.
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
  ///
  /// With several devices, the report's `target` is the lowest GPU, a failure on one ends the
  /// others, and `enqueue` waits for the whole load. Copies count in the report's `bytes` and
  /// `routes`, but not in `progress` or the live counters. The first copy between two GPUs waits
  /// for their queued work, to test the connection, and peer access then stays on. Memory from
  /// `cudaMallocAsync` or virtual memory mapping is copied through the host, unless its allocator
  /// grants peer access. That keeps 2 MiB of pinned memory for each thread, beyond `staging_limit`.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the report is optional reading.
  Report load(std::span<const TensorRead> reads, const TransferOptions& options = {}) const;
  Transfer load_async(std::span<const TensorRead> reads, const TransferOptions& options = {}) const;

 private:
  friend detail::Access;
  struct HEADRACE_HIDDEN State;

  std::shared_ptr<const State> state_;
};

}  // namespace headrace
