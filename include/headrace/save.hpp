#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include <headrace/engine.hpp>
#include <headrace/export.hpp>
#include <headrace/model.hpp>
#include <headrace/tensor.hpp>

namespace headrace {

/// A tensor to save. Its memory is of any kind, dense, in C order, and exactly of its size.
struct TensorWrite {
  std::string_view name{};
  DType dtype{};
  Shape shape{};
  std::span<const std::byte> memory{};
  std::string_view numpy_type{};  ///< For `DType::opaque`, as in `TensorInfo`.
};

struct SaveOptions {
  /// The most bytes of tensors in one file. A larger tensor gets a file of its own. It is for a
  /// folder, or for a file with the name that transformers or diffusers gives its weights.
  std::optional<std::uint64_t> max_shard_size{};
  /// For safetensors and .hrz. "format" is "pt" unless it is given, since transformers expects one.
  /// Keys that start with "headrace." go into the first shard only.
  Metadata metadata{};
  /// For `save_async`: the most host memory that all snapshots may take together. By default it is
  /// half of what is available.
  std::optional<std::uint64_t> snapshot_limit{};
  /// As in `TransferOptions`.
  std::optional<StreamView> stream{};
  std::optional<Route> route{};
  std::optional<Cache> cache{};
  /// Called some 20 times a second while the call waits. What it throws abandons the save.
  std::function<void(Progress)> on_progress{};
  /// Saves a file of this format whatever its name, such as "last.ckpt". A path that is a folder,
  /// or ends in a slash, stays a folder.
  std::optional<Format> format{};
  /// Stores the tensors in .hrz files, without loss. A path that ends in ".hrz" implies it, and one
  /// that is named for another format is refused. Tensors on a GPU are encoded there, in at most
  /// 192 MiB of its memory, and take the route `staged`. `max_shard_size` counts the plain bytes.
  bool compress = false;
};

/// Saves atomically and durably: whenever it fails or is killed, the path holds the previous
/// tensors or the new ones. A path that ends in ".safetensors", ".hrz", ".npy" or ".npz" is a file
/// of that format. Any other is a folder, which is made if need be, and keeps all but its previous
/// weights, whether those were compressed or not.
///
/// It refuses another format's suffix, a URL other than "file://", and a folder in which diffusers
/// or PEFT would still find their old weights.
///
/// A save to "model.safetensors" or "diffusion_pytorch_model.safetensors" may become shards and an
/// index of that stem, which the same path opens. A save of the single file removes those shards.
/// The same holds for those names with ".hrz", and a save in either format removes the other.
/// New weights get the permissions that all the previous ones had. Links are replaced, not
/// followed.
///
/// The tensors may be on several devices, which are written side by side. What cannot be stored is
/// refused before any write. If a tensor changes during the save, the file mixes old and new
/// values, and the checksum matches what was written.
// NOLINTNEXTLINE(modernize-use-nodiscard): the report is optional reading.
HEADRACE_API Report save(const std::filesystem::path& path, std::span<const TensorWrite> tensors,
                         const SaveOptions& options = {}, const Engine& engine = default_engine());

/// As `save`, for tensors that need not fit in memory together. It calls `next` until that gives
/// nothing, and is done with each tensor before the next call. What `next` throws abandons the
/// save.
///
/// A header precedes the data and depends on all tensors, so they are collected in a temporary file
/// beside the path. Until the save ends, it therefore takes twice their size on the disk. The
/// progress has a total of 0 until all tensors are known. For a compressed save, that file holds
/// the plain bytes, and the host encodes them.
// NOLINTNEXTLINE(modernize-use-nodiscard): the report is optional reading.
HEADRACE_API Report save_each(const std::filesystem::path& path,
                              const std::function<std::optional<TensorWrite>()>& next,
                              const SaveOptions& options = {},
                              const Engine& engine = default_engine());

/// A save in the background. It goes on without this handle, and `exit` waits for it. The members
/// are those of `Transfer`. Copies name the same save. Threads may share one.
///
/// A failure that no `wait` has thrown is thrown by the next `save` or `save_async`, after that has
/// done its own work. If none comes, `exit` prints it, and ends with status 1 instead of 0.
class HEADRACE_API PendingSave {
 public:
  Report wait() const;  // NOLINT(modernize-use-nodiscard): the report is optional reading.
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds timeout) const;
  [[nodiscard]] bool done() const;
  [[nodiscard]] Progress progress() const noexcept;

  /// Leaves the previous tensors in place, unless the commit has begun.
  void cancel() const;

 private:
  friend PendingSave save_async(const std::filesystem::path&, std::span<const TensorWrite>,
                                const SaveOptions&, const Engine&);
  friend detail::Access;
  struct HEADRACE_HIDDEN State;
  explicit PendingSave(std::shared_ptr<State> state) noexcept : state_{std::move(state)} {}

  std::shared_ptr<State> state_;
};

/// As `save`, but it returns once the tensors are copied into a snapshot in host memory, and may
/// change again. Saves to one path end in the order of their calls. Past `snapshot_limit` the call
/// waits: for earlier snapshots to be written, or for this save if it alone is too large.
HEADRACE_API PendingSave save_async(const std::filesystem::path& path,
                                    std::span<const TensorWrite> tensors,
                                    const SaveOptions& options = {},
                                    const Engine& engine = default_engine());

/// Snapshots' memory is kept for the next ones, and so is the pinned memory of a compressed save
/// from a GPU. This frees all that is not in use.
HEADRACE_API void free_snapshot_memory();

}  // namespace headrace
