#include "tensors/save/spool.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "tensors/catalog/listing.hpp"

namespace headrace::tensors {
namespace {

/// A path on the target's file system, in a folder that exists.
std::filesystem::path spool_path(const SaveTarget& target) {
  if (!target.is_folder) return target.path;
  std::filesystem::path path = target.path / target.weights.value().single_name();
  std::error_code ignored;
  while (path.has_relative_path() && path.has_parent_path() &&
         !std::filesystem::exists(path.parent_path(), ignored)) {
    path = path.parent_path();
  }
  return path;
}

}  // namespace

Spool::Spool(const SaveTarget& target, const SaveOptions& options, const Engine& engine)
    : target_{target}, options_{options}, file_{spool_path(target), Mode::replace, engine} {}

void Spool::add(const TensorWrite& tensor) {
  // What the final plan would refuse is refused here, before the other tensors are made.
  const std::string& path = target_.path.native();
  TensorInfo info = std::move(describe_writes({&tensor, 1}, path).front());
  std::ignore = file_format(target_.format).lay_out({&info, 1}, options_.metadata, path);
  if (!names_.insert(info.name).second) {
    throw save_refusal(path, fmt::format("the tensor {} is given twice", quote_name(info.name)),
                       "");
  }
  const bool needs_shards =
      options_.max_shard_size && !tensors_.empty() && size_ + info.bytes > *options_.max_shard_size;
  if (needs_shards && !target_.weights) throw shards_refusal(target_);

  if (!tensor.memory.empty()) {
    const TransferOptions how{.stream = options_.stream, .route = options_.route};
    const auto without_total = [&](Progress progress) {
      if (options_.on_progress) options_.on_progress({size_ + progress.bytes, 0});
    };
    std::ignore = wait_with_progress(file_.write_async(tensor.memory, size_, how),
                                     {.on_progress = without_total});
  }
  info.offset = std::exchange(size_, size_ + info.bytes);
  tensors_.push_back(std::move(info));
}

std::optional<TensorBatch> Spool::next_batch() {
  if (position_ == size_) return std::nullopt;
  const std::uint64_t bytes = std::min(batch_bytes, size_ - position_);
  TensorBatch batch = pool_.empty_batch(bytes);
  std::span rest = batch.buffer->span().first(bytes);
  file_.read(rest, position_, {.route = Route::automatic});
  while (!rest.empty()) {
    const TensorInfo& tensor = tensors_[next_tensor_];
    const std::uint64_t offset = position_ - tensor.offset;
    const std::uint64_t length = std::min(rest.size(), tensor.bytes - offset);
    batch.pieces.push_back({next_tensor_, offset, rest.first(length)});
    rest = rest.subspan(length);
    position_ += length;
    if (offset + length == tensor.bytes) ++next_tensor_;
  }
  return batch;
}

}  // namespace headrace::tensors
