#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include <headrace/buffer.hpp>
#include <headrace/device.hpp>
#include <headrace/stream.hpp>

#include "bench/trial.hpp"
#include "gdsio/settings.hpp"
#include "storage/local/open_file.hpp"

namespace headrace::cli::gdsio {

using bench::Channel;
using bench::Io;

/// What a worker's channel is made from. The settings and files must outlive the channel.
struct ChannelSetup {
  const RunSettings* settings;
  Device device;
  std::vector<const storage::OpenFile*> files;  ///< One for each slot.
  std::uint64_t seed;
};

/// A channel with a buffer for each slot, where reads end and writes start. It fills and checks the
/// buffers, and its subclasses move the data.
class BufferChannel : public Channel {
 public:
  explicit BufferChannel(ChannelSetup setup);

  void prepare(std::span<const Io> batch) final;
  void inspect(std::span<const Io> batch) final;

 protected:
  [[nodiscard]] const ChannelSetup& setup() const noexcept { return setup_; }
  [[nodiscard]] const RunSettings& settings() const noexcept { return *setup_.settings; }
  [[nodiscard]] const storage::OpenFile& file_of(const Io& io) const {
    return *setup_.files[io.slot];
  }

  [[nodiscard]] std::span<std::byte> slot(std::size_t index) const {
    return {slots_[index].get(), settings().request_sizes.most};
  }
  [[nodiscard]] std::span<std::byte> memory_of(const Io& io) const {
    return slot(io.slot).first(io.range.length);
  }

 private:
  void fill_slot(std::span<std::byte> memory, std::uint64_t file_offset);

  ChannelSetup setup_;
  std::vector<std::shared_ptr<std::byte>> slots_;
  std::vector<std::byte> on_host_;  // To make and check the bytes of GPU memory.
  RandomWords seeds_;
};

/// For -x 1 to 4, and for -x 0 and 5 to 7.
[[nodiscard]] std::unique_ptr<Channel> open_posix_channel(ChannelSetup setup);
[[nodiscard]] std::unique_ptr<Channel> open_cufile_channel(ChannelSetup setup);

/// Lets each GPU reach all those that it can.
void enable_peer_access();

}  // namespace headrace::cli::gdsio
