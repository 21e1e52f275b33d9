#pragma once

#include <memory>
#include <span>
#include <vector>

#include <headrace/buffer.hpp>

#include "bench/workload.hpp"
#include "gdsio/settings.hpp"
#include "storage/local/open_file.hpp"

namespace headrace::bench::gdsio {

/// What a worker's channel is made from. All must outlive it.
struct Assignment {
  const Settings* settings;
  Device device;
  std::vector<const storage::OpenFile*> files;  ///< One for each slot.
  std::uint64_t seed;
};

/// A channel with a buffer for each slot, at the far end of its way. It sees to what the buffers
/// hold, and leaves the moving to its subclasses.
class SlotChannel : public Channel {
 public:
  explicit SlotChannel(Assignment assignment);

  void prepare(std::span<const Io> batch) final;
  void inspect(std::span<const Io> batch) final;

 protected:
  [[nodiscard]] const Assignment& assignment() const noexcept { return assignment_; }
  [[nodiscard]] const Settings& settings() const noexcept { return *assignment_.settings; }
  [[nodiscard]] const storage::OpenFile& file_of(const Io& io) const {
    return *assignment_.files[io.slot];
  }

  [[nodiscard]] std::span<std::byte> slot(std::size_t index) const {
    return {slots_[index].get(), settings().request_sizes.most};
  }
  [[nodiscard]] std::span<std::byte> memory_of(const Io& io) const {
    return slot(io.slot).first(io.range.length);
  }

 private:
  void fill_slot(std::span<std::byte> memory, std::uint64_t file_offset);

  Assignment assignment_;
  std::vector<std::shared_ptr<std::byte>> slots_;
  std::vector<std::byte> on_host_;  // To make and check the bytes of GPU memory.
  RandomWords seeds_;
};

/// Host memory for O_DIRECT, which is pinned for `device` if that is a GPU.
[[nodiscard]] Buffer direct_io_buffer(std::size_t size, Device device);

/// For -x 1 to 4, and for -x 0 and 5 to 7.
[[nodiscard]] std::unique_ptr<Channel> open_posix_channel(Assignment assignment);
[[nodiscard]] std::unique_ptr<Channel> open_cufile_channel(Assignment assignment);

}  // namespace headrace::bench::gdsio
