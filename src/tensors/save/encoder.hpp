#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include <headrace/buffer.hpp>
#include <headrace/engine.hpp>

#include "codec/block.hpp"
#include "tensors/save/batch.hpp"

namespace headrace::tensors {

/// One block of a tensor, before it is encoded.
struct PlainBlock {
  std::span<const std::byte> memory;
  codec::NumberLayout numbers;
};

/// Encodes one batch of blocks at a time, on the device that holds them. The codec reads a block
/// twice, so it gets a private copy, and the tensor may change meanwhile.
///
/// For each batch, call `start`, `codes` and `deliver`. The destructor waits for what is in flight.
class Encoder {
 public:
  Encoder() = default;
  Encoder(const Encoder&) = delete;
  Encoder& operator=(const Encoder&) = delete;
  virtual ~Encoder() = default;

  /// The work that fills the blocks must have ended.
  virtual void start(std::span<const PlainBlock> blocks) = 0;

  /// Waits for the batch. If that takes long, it calls `meanwhile` some 20 times a second.
  [[nodiscard]] virtual std::vector<codec::BlockCode> codes(
      const std::function<void()>& meanwhile) = 0;

  /// Starts to copy each padded block to its place in host memory. The places ascend and are
  /// aligned like blocks, and for a GPU they are pinned. The next batch may start at once.
  virtual void deliver(std::span<std::byte* const> places) = 0;

  virtual void wait_for_delivery() = 0;
};

/// The encoders of one save. Each device has two, so that one works while the other delivers. They
/// take at most 192 MiB on a GPU, and 64 MiB on the host.
class Encoders {
 public:
  static constexpr std::size_t per_device = 2;

  /// `blocks` says how many each device has in all. Where a GPU is short of memory, the batches
  /// become smaller.
  Encoders(const std::map<Device, std::uint64_t>& blocks, const Engine& engine);

  /// The most blocks in a batch.
  [[nodiscard]] std::size_t batch_size() const noexcept { return batch_size_; }

  /// The encoder for the batch with that number. A device's encoders take turns.
  [[nodiscard]] Encoder& of(Device device, std::size_t batch) const {
    return *encoders_.at(device).at(batch % per_device);
  }

 private:
  std::size_t batch_size_ = batch_bytes / codec::block_size;
  std::map<Device, std::array<std::unique_ptr<Encoder>, per_device>> encoders_;
};

/// Host memory that the encoders of `device` can deliver to. Pinned memory is kept for the next
/// save, since the driver's free waits for every stream.
[[nodiscard]] Buffer delivery_memory(std::size_t size, Device device);

/// Frees the pinned memory that saves have kept.
void free_encoder_memory();

}  // namespace headrace::tensors
