// -x 1 to 4: pread and pwrite on host memory, with a copy where there is a GPU.

#include <unistd.h>

#include <cstring>

#include "base/system_error.hpp"
#include "gdsio/gpu_calls.hpp"
#include "gdsio/slot_channel.hpp"

namespace headrace::bench::gdsio {
namespace {

class HostOnly : public SlotChannel {
 public:
  using SlotChannel::SlotChannel;

  void move(std::span<const Io> batch) override { move_on_host(batch.front(), slot(0).data()); }

 protected:
  void move_on_host(const Io& io, std::byte* memory) const {
    const storage::OpenFile& file = file_of(io);
    const int descriptor = (settings().uses_o_direct() ? file.direct() : file.buffered()).get();
    const bool is_read = io.direction == Direction::read;
    for (storage::Segment rest{io.range.offset, memory, io.range.length}; rest.length > 0;) {
      const auto offset = static_cast<off_t>(rest.offset);
      const ssize_t moved = base::uninterrupted([&] {
        return is_read ? ::pread(descriptor, rest.memory, rest.length, offset)
                       : ::pwrite(descriptor, rest.memory, rest.length, offset);
      });
      if (moved <= 0) {
        throw base::system_error(moved < 0 ? errno : ENODATA, is_read ? "read" : "write",
                                 file.path(), rest.offset);
      }
      rest = rest.after(static_cast<std::size_t>(moved));
    }
  }
};

class ThroughHost final : public HostOnly {
 public:
  using HostOnly::HostOnly;

  void move(std::span<const Io> batch) override {
    const Io& io = batch.front();
    const auto on_host = pinned_.span().first(io.range.length);
    if (io.direction == Direction::write) copy_now(on_host, memory_of(io));
    move_on_host(io, on_host.data());
    if (io.direction == Direction::read) copy_now(memory_of(io), on_host);
  }

 private:
  void copy_now(std::span<std::byte> to, std::span<const std::byte> from) const {
    copy(to, from, stream_);
    stream_.synchronize();
  }

  Buffer pinned_ = direct_io_buffer(slot(0).size(), assignment().device);
  Stream stream_{assignment().device};
};

/// O_DIRECT cannot reach managed memory, so the CPU copies between that and a buffer.
class Managed final : public HostOnly {
 public:
  using HostOnly::HostOnly;

  void move(std::span<const Io> batch) override {
    const Io& io = batch.front();
    const auto managed = memory_of(io);
    prefetch(managed, Device::host(), stream_);
    if (io.direction == Direction::read) move_on_host(io, bounce_.data());
    stream_.synchronize();
    if (io.direction == Direction::read) {
      std::memcpy(managed.data(), bounce_.data(), managed.size());
    } else {
      std::memcpy(bounce_.data(), managed.data(), managed.size());
    }
    // After a write too, so that the next one starts on the GPU.
    prefetch(managed, assignment().device, stream_);
    if (io.direction == Direction::write) move_on_host(io, bounce_.data());
    stream_.synchronize();
  }

 private:
  Buffer bounce_ = direct_io_buffer(slot(0).size(), Device::host());
  Stream stream_{assignment().device};
};

}  // namespace

std::unique_ptr<Channel> open_posix_channel(Assignment assignment) {
  switch (assignment.settings->way) {
    case Way::host_only: return std::make_unique<HostOnly>(std::move(assignment));
    case Way::managed: return std::make_unique<Managed>(std::move(assignment));
    default: return std::make_unique<ThroughHost>(std::move(assignment));
  }
}

}  // namespace headrace::bench::gdsio
