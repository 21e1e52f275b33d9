#include "tensors/save/compressed_files.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <stdexcept>
#include <thread>
#include <utility>

#include "base/clock.hpp"
#include "cuda/allocation.hpp"
#include "cuda/ordering.hpp"
#include "tensors/formats/hrz/container.hpp"
#include "tensors/save/block_writer.hpp"
#include "tensors/save/encoder.hpp"

namespace headrace::tensors {
namespace {

/// A tensor of the save. Empty ones have no blocks, and are not listed.
struct TensorToEncode {
  std::size_t number;  ///< Among those of all files.
  std::size_t file;
  std::size_t index;  ///< In its file.
  std::uint64_t bytes;
  codec::NumberLayout numbers;
  Device device;
  std::span<const codec::BlockCode> codes;  ///< As in `NewFile`.
};

std::vector<TensorToEncode> list_tensors(std::span<const NewFile> files) {
  std::vector<TensorToEncode> tensors;
  std::size_t number = 0;
  for (std::size_t file = 0; file < files.size(); ++file) {
    const NewFile& each = files[file];
    for (std::size_t i = 0; i < each.infos.size(); ++i, ++number) {
      if (each.infos[i].bytes == 0) continue;
      TensorToEncode& tensor =
          tensors.emplace_back(TensorToEncode{number,
                                              file,
                                              i,
                                              each.infos[i].bytes,
                                              hrz::number_layout_of(each.infos[i].dtype),
                                              {},
                                              {}});
      if (!each.tensors.empty()) tensor.device = cuda::device_of(each.tensors[i].memory);
      if (!each.codes.empty()) tensor.codes = each.codes[i];
    }
  }
  return tensors;
}

std::map<Device, std::uint64_t> blocks_by_device(std::span<const TensorToEncode> tensors) {
  std::map<Device, std::uint64_t> blocks;
  for (const TensorToEncode& tensor : tensors) {
    if (tensor.codes.empty()) blocks[tensor.device] += hrz::count_blocks(tensor.bytes);
  }
  return blocks;
}

/// The host, if no tensor is on a GPU.
Device first_gpu(std::span<const TensorToEncode> tensors) {
  const auto found =
      std::ranges::find_if(tensors, [](const auto& tensor) { return !tensor.device.is_host(); });
  return found == tensors.end() ? Device::host() : found->device;
}

/// Cuts tensors into blocks and batches. While some batches are written, the next two are encoded.
class Compressor {
 public:
  Compressor(std::span<const NewFile> files, const SaveOptions& options, const Engine& engine)
      : files_{files},
        tensors_{list_tensors(files)},
        written_{create_files(files, engine)},
        writer_{first_gpu(tensors_), tensor_bytes_in(files), options, engine},
        encoders_{blocks_by_device(tensors_), engine} {
    for (const NewFile& file : files) written_.blocks.emplace_back(file.infos.size());
  }

  /// Adds all tensors from their memory, after the earlier work on their streams.
  void add_tensors(std::optional<StreamView> stream) {
    std::set<Device> devices;
    for (const TensorToEncode& tensor : tensors_) {
      devices.insert(locate(memory_of(tensor).data()).device);
    }
    if (stream) {
      follow(*stream);
      devices.erase(stream->device());
    }
    for (const Device device : devices) follow(cuda::default_stream(device));
    for (const TensorToEncode& tensor : tensors_) add_bytes(memory_of(tensor), nullptr);
  }

  void add(const TensorBatch& batch) {
    for (const auto& [tensor, offset, memory] : batch.pieces) {
      if (memory.empty()) continue;
      if (next_tensor_ == tensors_.size() || tensor != tensors_[next_tensor_].number ||
          offset != position_ || memory.size() > tensors_[next_tensor_].bytes - offset) {
        throw std::logic_error{"the pieces of a compressed save are out of order"};
      }
      add_bytes(memory, batch.buffer);
    }
  }

  [[nodiscard]] Written finish() && {
    while (!started_.empty()) store_oldest();
    written_.report.notes = writer_.finish().notes;
    written_.report.target = first_gpu(tensors_);
    for (const TensorToEncode& tensor : tensors_) {
      written_.checksums[tensor.file][tensor.index] =
          hrz::checksum_of(written_.blocks[tensor.file][tensor.index], tensor.bytes);
    }
    return std::move(written_);
  }

 private:
  struct Block {
    const TensorToEncode* tensor;
    std::span<const std::byte> memory;
    std::shared_ptr<Buffer> owner;  ///< Null if the memory is the caller's.
    codec::BlockCode code{};
    std::byte* place = nullptr;  ///< In the writer's buffer.
  };

  /// Consecutive blocks of one file.
  struct Batch {
    std::size_t number = 0;
    std::vector<Block> blocks{};
    std::map<Device, std::vector<std::size_t>> shares{};  ///< The blocks that each device encodes.
    bool ends_file = false;
  };

  [[nodiscard]] std::span<const std::byte> memory_of(const TensorToEncode& tensor) const {
    return files_[tensor.file].tensors[tensor.index].memory;
  }

  /// The wait is on the host, where the caller can still abandon the save.
  void follow(StreamView stream) {
    if (stream.device().is_host()) return;
    if (cuda::is_capturing(stream)) {
      throw save_refusal(files_.front().path.native(), "the stream is capturing a graph",
                         "Save before or after the capture");
    }
    if (stream.done()) return;
    Event earlier_work{stream.device()};
    earlier_work.record(stream);
    const auto start = base::Clock::now();
    for (auto due = start + progress_period; !earlier_work.done();) {
      std::this_thread::sleep_for(base::polling_pause(start));
      if (base::Clock::now() < due) continue;
      writer_.report_progress();
      due += progress_period;
    }
  }

  /// Takes the next bytes of the current tensor. A block that comes in parts is joined first.
  void add_bytes(std::span<const std::byte> bytes, const std::shared_ptr<Buffer>& owner) {
    while (!bytes.empty()) {
      const std::size_t arrived = position_ % codec::block_size;
      const std::size_t size = std::min<std::uint64_t>(
          codec::block_size, tensors_[next_tensor_].bytes - position_ + arrived);
      const std::span part = bytes.first(std::min(bytes.size(), size - arrived));
      bytes = bytes.subspan(part.size());
      position_ += part.size();
      if (part.size() == size) {
        add_block(part, owner);
        continue;
      }
      if (arrived == 0) joined_ = std::make_shared<Buffer>(size, Device::host());
      std::memcpy(joined_->data() + arrived, part.data(), part.size());
      if (arrived + part.size() == size) add_block(joined_->span(), joined_);
    }
  }

  /// Takes the block that ends at `position_`.
  void add_block(std::span<const std::byte> memory, const std::shared_ptr<Buffer>& owner) {
    const TensorToEncode& tensor = tensors_[next_tensor_];
    if (tensor.codes.empty()) next_.shares[tensor.device].push_back(next_.blocks.size());
    Block& block = next_.blocks.emplace_back(Block{&tensor, memory, owner});
    if (!tensor.codes.empty()) block.code = tensor.codes[(position_ - 1) / codec::block_size];
    if (position_ == tensor.bytes) {
      position_ = 0;
      next_.ends_file =
          ++next_tensor_ == tensors_.size() || tensors_[next_tensor_].file != tensor.file;
    }
    if (next_.ends_file || next_.blocks.size() == encoders_.batch_size()) start_batch();
  }

  void start_batch() {
    if (started_.size() == Encoders::per_device) store_oldest();
    const Batch& batch = started_.emplace_back(std::exchange(next_, {next_.number + 1}));
    for (const auto& [device, share] : batch.shares) {
      std::vector<PlainBlock> blocks;
      for (const std::size_t i : share) {
        blocks.push_back({batch.blocks[i].memory, batch.blocks[i].tensor->numbers});
      }
      encoders_.of(device, batch.number).start(blocks);
    }
  }

  void store_oldest() {
    Batch& batch = started_.front();
    for (const auto& [device, share] : batch.shares) {
      const std::vector<codec::BlockCode> codes =
          encoders_.of(device, batch.number).codes([&] { writer_.report_progress(); });
      for (std::size_t i = 0; i < share.size(); ++i) batch.blocks[share[i]].code = codes[i];
    }
    if (const std::size_t file = batch.blocks.front().tensor->file; file != open_file_) open(file);
    std::size_t stored_bytes = 0;
    std::uint64_t bytes = 0;
    for (Block& block : batch.blocks) {
      const TensorToEncode& tensor = *block.tensor;
      const std::size_t size = hrz::padded_size(block.code);
      block.place = writer_.room() + stored_bytes;
      if (!tensor.codes.empty()) std::memcpy(block.place, block.memory.data(), size);
      written_.blocks[tensor.file][tensor.index].push_back(
          {writer_.end() + stored_bytes, block.code});
      const Route route = tensor.device.is_host() ? Route::host : Route::staged;
      written_.report.routes[std::string{to_string(route)}] += size;
      stored_bytes += size;
      bytes += block.memory.size();
    }
    deliver(batch);
    written_.report.bytes += bytes;
    written_.report.stored_bytes += stored_bytes;
    writer_.append(stored_bytes, bytes);
    if (batch.ends_file) writer_.close();
    started_.pop_front();
    writer_.report_progress();
  }

  void deliver(const Batch& batch) {
    for (const auto& [device, share] : batch.shares) {
      std::vector<std::byte*> places;
      for (const std::size_t i : share) places.push_back(batch.blocks[i].place);
      encoders_.of(device, batch.number).deliver(places);
    }
    for (const auto& [device, share] : batch.shares) {
      encoders_.of(device, batch.number).wait_for_delivery();
    }
  }

  void open(std::size_t number) {
    const NewFile& file = files_[number];
    std::uint64_t most_bytes = 0;
    for (const TensorInfo& tensor : file.infos) {
      most_bytes += base::align_up(tensor.bytes, codec::block_alignment);
    }
    // In the plain file, the first tensor starts where the header ends.
    const std::uint64_t header_size = std::ranges::min(file.layout.offsets);
    writer_.open(written_.files[number],
                 hrz::front_size(header_size, file.infos, file.path.native()), most_bytes);
    open_file_ = number;
  }

  std::span<const NewFile> files_;
  std::vector<TensorToEncode> tensors_;
  Written written_;
  BlockWriter writer_;
  std::optional<std::size_t> open_file_;

  std::size_t next_tensor_ = 0;
  std::uint64_t position_ = 0;  // Of the next byte in that tensor.
  std::shared_ptr<Buffer> joined_;
  Batch next_;
  std::deque<Batch> started_;
  Encoders encoders_;  // They come last, since their work uses the batches and the writer's memory.
};

}  // namespace

Written write_compressed(std::span<const NewFile> files, const NextBatch& next,
                         const SaveOptions& options, const Engine& engine) {
  Compressor compressor{files, options, engine};
  if (next) {
    while (const std::optional<TensorBatch> batch = next()) compressor.add(*batch);
  } else {
    compressor.add_tensors(options.stream);
  }
  return std::move(compressor).finish();
}

}  // namespace headrace::tensors
