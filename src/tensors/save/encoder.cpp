#include "tensors/save/encoder.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>
#include <optional>
#include <tuple>
#include <utility>

#include <headrace/error.hpp>

#include "base/per_process.hpp"
#include "codec/codec.hpp"
#include "cuda/context.hpp"
#include "cuda/kernels.hpp"
#include "cuda/ordering.hpp"
#include "cuda/recycler.hpp"
#include "storage/memory_source.hpp"
#include "tensors/formats/hrz/container.hpp"
#include "tensors/save/new_files.hpp"
#include "transfer/access.hpp"

namespace headrace::tensors {
namespace {

using codec::BlockCode;

/// The pinned memory that is kept for each GPU.
struct KeptMemory {
  std::array<cuda::Recycler, cuda::max_devices> recyclers;

  static KeptMemory& instance() {
    static auto* const memory = new base::PerProcess<KeptMemory>;
    return memory->get();
  }

  static Buffer allocate(std::size_t size, Location location) {
    auto& recycler = instance().recyclers.at(static_cast<std::size_t>(location.device.index()));
    const std::shared_ptr<Allocator> unowned{std::shared_ptr<void>{}, &recycler};
    return {size, location.device, {.kind = location.kind, .allocator = unowned}};
  }
};

/// Encodes the private copies as a transfer fills them, and puts each result in its copy's place.
/// A block's tag is its number in the batch.
class EncodeStep final : public transfer::Step {
 public:
  EncodeStep(std::span<const PlainBlock> blocks, std::byte* memory) : blocks_(blocks.size()) {
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const std::size_t size = blocks[i].memory.size();
      copies_.emplace_back(memory, size);
      blocks_[i].numbers = blocks[i].numbers;
      blocks_[i].missing.store(size);
      memory += base::align_up(size, codec::block_alignment);
    }
  }

  [[nodiscard]] std::span<const std::span<std::byte>> copies() const noexcept { return copies_; }
  [[nodiscard]] const BlockCode& code_of(std::size_t tag) const { return blocks_[tag].code; }

  // A small staging limit makes tasks shorter than blocks, so the last to arrive does the work.
  void run(std::span<const transfer::Part> parts) override {
    for (const transfer::Part& part : parts) {
      Block& block = blocks_[part.tag];
      if (block.missing.fetch_sub(part.bytes.size()) != part.bytes.size()) continue;
      const auto room = std::make_unique_for_overwrite<Room>();
      block.code = codec::encode(copies_[part.tag], block.numbers, room->bytes.data());
      std::memcpy(copies_[part.tag].data(), room->bytes.data(), hrz::padded_size(block.code));
    }
  }

  // The copies are in host memory, for which the engine calls only `run`.
  void launch(std::span<const transfer::Part> /*parts*/, std::span<std::byte> /*arguments*/,
              StreamView /*stream*/) override {}
  void collect(std::span<const transfer::Part> /*parts*/, std::span<std::byte> /*arguments*/,
               StreamView /*stream*/) override {}

 private:
  struct Block {
    codec::NumberLayout numbers;
    std::atomic<std::size_t> missing;
    BlockCode code;
  };

  struct alignas(codec::block_alignment) Room {
    std::array<std::byte, codec::encoding_room> bytes;
  };

  std::vector<Block> blocks_;
  std::vector<std::span<std::byte>> copies_;
};

/// A read from the tensors makes the private copies, so the engine's workers do all the work.
class HostEncoder final : public Encoder {
 public:
  HostEncoder(std::size_t most_blocks, Engine engine)
      : engine_{std::move(engine)}, memory_{most_blocks * codec::block_size, Device::host()} {}

  void start(std::span<const PlainBlock> blocks) override {
    step_ = std::make_shared<EncodeStep>(blocks, memory_.data());
    std::vector<std::shared_ptr<storage::Source>> sources;
    std::vector<transfer::Piece> pieces;
    for (std::uint32_t i = 0; i < blocks.size(); ++i) {
      const std::span plain{const_cast<std::byte*>(blocks[i].memory.data()),
                            blocks[i].memory.size()};
      sources.push_back(std::make_shared<storage::MemorySource>(plain, "a tensor"));
      pieces.push_back(
          {.memory = step_->copies()[i].data(), .length = plain.size(), .source = i, .tag = i});
    }
    transfer::Request request{Direction::read, sources, detail::Access::runtime(engine_).ledger};
    request.set_extents(std::move(pieces), step_->copies(), step_);
    const TransferOptions how{.route = Route::automatic, .cache = Cache::keep};
    transfer_ = detail::Access::start(engine_, std::move(request), how, transfer::Caller::goes_on);
  }

  std::vector<BlockCode> codes(const std::function<void()>& meanwhile) override {
    std::ignore =
        wait_with_progress(transfer_.value(), {.on_progress = [&](Progress) { meanwhile(); }});
    std::vector<BlockCode> all(step_->copies().size());
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = step_->code_of(i);
    return all;
  }

  void deliver(std::span<std::byte* const> places) override {
    for (std::size_t i = 0; i < places.size(); ++i) {
      std::memcpy(places[i], step_->copies()[i].data(), hrz::padded_size(step_->code_of(i)));
    }
  }

  void wait_for_delivery() override {}

 private:
  Engine engine_;
  Buffer memory_;
  std::shared_ptr<EncodeStep> step_;
  std::optional<Transfer> transfer_;  // It comes last, so that it ends before its memory is freed.
};

/// Memory from the stream's pool is freed without a wait for other streams.
Buffer encoding_scratch(std::size_t size, StreamView stream, const Engine& engine) {
  const Device gpu = stream.device();
  const std::shared_ptr<Allocator>& allocator = engine.options().allocator;
  if (allocator || cuda::attribute(gpu, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) == 0) {
    return {size, gpu, {.allocator = allocator}};
  }
  return {size, gpu, {.kind = MemoryKind::stream_ordered, .stream = stream}};
}

/// A batch takes three launches, however many tensors it has: one makes the private copies, one
/// encodes them, and one writes the results to host memory.
class GpuEncoder final : public Encoder {
 public:
  GpuEncoder(std::size_t most_blocks, Device gpu, const Engine& engine)
      : stream_{gpu},
        event_{gpu},
        lists_memory_{KeptMemory::allocate(sizeof(Lists), {MemoryKind::mapped, gpu})},
        lists_{new(lists_memory_.data()) Lists},
        scratch_{encoding_scratch(most_blocks * scratch_per_block, stream_, engine)} {}

  GpuEncoder(const GpuEncoder&) = delete;
  GpuEncoder& operator=(const GpuEncoder&) = delete;
  ~GpuEncoder() override { cuda::quiesce(stream_); }

  void start(std::span<const PlainBlock> blocks) override {
    encodings_ = std::span{lists_->encodings}.first(blocks.size());
    cuda::RowGroup* end = lists_->copies.data();
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const auto size = static_cast<unsigned>(blocks[i].memory.size());
      const std::size_t offset = i * scratch_per_block;
      const cuda::Address plain = cuda::device_pointer(scratch_.data()) + offset;
      encodings_[i] = {.plain = plain,
                       .stored = plain + codec::block_size,
                       .code = {},
                       .plain_size = size,
                       .numbers = blocks[i].numbers};
      end = add_rows(end, cuda::device_pointer(blocks[i].memory.data()), offset, size);
    }
    cuda::launch_repack(cuda::Repack::pack, {lists_->copies.data(), end}, scratch_.data(), stream_);
    cuda::launch_encode(encodings_, stream_);
  }

  std::vector<BlockCode> codes(const std::function<void()>& /*meanwhile*/) override {
    wait_for_stream();
    std::vector<BlockCode> all;
    all.reserve(encodings_.size());
    for (const codec::BlockEncoding& block : encodings_) all.push_back(block.code);
    return all;
  }

  void deliver(std::span<std::byte* const> places) override {
    cuda::RowGroup* end = lists_->deliveries.data();
    for (std::size_t i = 0; i < places.size(); ++i) {
      end = add_rows(end, encodings_[i].stored, static_cast<std::size_t>(places[i] - places[0]),
                     static_cast<unsigned>(hrz::padded_size(encodings_[i].code)));
    }
    cuda::launch_repack(cuda::Repack::pack, {lists_->deliveries.data(), end}, places[0], stream_);
  }

  void wait_for_delivery() override { wait_for_stream(); }

 private:
  static constexpr std::size_t largest_batch = batch_bytes / codec::block_size;
  static constexpr std::size_t scratch_per_block = codec::block_size + codec::encoding_room;

  /// A block is copied as several rows, so that a batch occupies the whole GPU.
  static constexpr unsigned row_size = 32 * base::kib;

  /// The kernels' arguments. A delivery may still read its list when the next batch starts.
  struct Lists {
    std::array<codec::BlockEncoding, largest_batch> encodings;
    std::array<cuda::RowGroup, batch_bytes / row_size> copies;
    std::array<cuda::RowGroup, batch_bytes / row_size> deliveries;
  };

  /// Lists the copy of `size` bytes, and gives the list's new end.
  static cuda::RowGroup* add_rows(cuda::RowGroup* end, cuda::Address from, std::size_t to_offset,
                                  unsigned size) {
    for (unsigned at = 0; at < size; at += row_size) {
      *end++ = {.memory = from + at,
                .stride = 0,
                .packed_offset = to_offset + at,
                .length = std::min(row_size, size - at),
                .count = 1};
    }
    return end;
  }

  void wait_for_stream() {
    event_.record(stream_);
    cuda::await(event_);
  }

  Stream stream_;
  Event event_;
  Buffer lists_memory_;
  Lists* lists_;
  Buffer scratch_;
  std::span<codec::BlockEncoding> encodings_;
};

std::unique_ptr<Encoder> make_encoder(std::size_t most_blocks, Device device,
                                      const Engine& engine) {
  if (device.is_host()) return std::make_unique<HostEncoder>(most_blocks, engine);
  return std::make_unique<GpuEncoder>(most_blocks, device, engine);
}

}  // namespace

Encoders::Encoders(const std::map<Device, std::uint64_t>& blocks, const Engine& engine) {
  for (;; batch_size_ /= 2) {
    try {
      for (const auto& [device, count] : blocks) {
        for (std::unique_ptr<Encoder>& encoder : encoders_[device]) {
          encoder = make_encoder(std::min<std::uint64_t>(count, batch_size_), device, engine);
        }
      }
      return;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::out_of_memory || batch_size_ == 1) throw;
      encoders_.clear();
    }
  }
}

Buffer delivery_memory(std::size_t size, Device device) {
  if (device.is_host()) return {size, device};
  return KeptMemory::allocate(size, {MemoryKind::pinned, device});
}

void free_encoder_memory() {
  for (cuda::Recycler& recycler : KeptMemory::instance().recyclers) recycler.trim();
}

}  // namespace headrace::tensors
