#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include <headrace/engine.hpp>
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
  /// For a folder: the most bytes of tensors in one file. A larger tensor gets a file of its own.
  std::optional<std::uint64_t> max_shard_size{};
  /// For safetensors. "format" is "pt" unless it is given, since transformers expects one.
  Metadata metadata{};
  /// As in `TransferOptions`.
  std::optional<StreamView> stream{};
  std::optional<Route> route{};
  std::optional<Cache> cache{};
  /// Called on the caller's thread some 20 times a second. What it throws abandons the save.
  std::function<void(Progress)> on_progress{};
};

/// Saves atomically and durably: whenever it fails or is killed, the path holds the previous
/// tensors or the new ones. A path that ends in ".safetensors", ".npy" or ".npz" is a file of that
/// format. Any other is a folder, which is made if need be, and keeps all but its previous weights.
///
/// The tensors may be on several devices. What cannot be stored is refused before any write.
// NOLINTNEXTLINE(modernize-use-nodiscard): the report is optional reading.
Report save(const std::filesystem::path& path, std::span<const TensorWrite> tensors,
            const SaveOptions& options = {}, const Engine& engine = default_engine());

}  // namespace headrace
