#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include <headrace/buffer.hpp>

#include "cuda/peers.hpp"

namespace headrace::cuda {

struct Destination {
  std::byte* memory = nullptr;
  Device device{};
  Crossing crossing = Crossing::local;
};

/// Copies memory of one device to any others, on streams of its own. For one thread at a time.
class Copier {
 public:
  /// The relay is pinned memory, which is taken on first use.
  Copier(std::size_t relay_size, std::shared_ptr<Allocator> allocator) noexcept
      : relay_size_{relay_size}, allocator_{std::move(allocator)} {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;

  /// Waits for what a failure has left in flight.
  ~Copier();

  /// Starts copying `bytes`, which are complete and on `home`, to `offset` in each destination.
  /// They leave their device once for all those that are relayed.
  void add(std::span<const std::byte> bytes, Device home, std::span<const Destination> destinations,
           std::size_t offset);

  /// Returns when all has arrived.
  void finish();

 private:
  /// Bytes in the relay, and where they go on to.
  struct Onward {
    std::span<const std::byte> bytes;
    std::byte* memory;
    Device device;
  };

  [[nodiscard]] std::span<std::byte> room_in_relay(std::size_t most, Device gpu);
  void start(std::byte* memory, std::span<const std::byte> bytes, Device mover);
  void wait_for_streams();

  std::size_t relay_size_;
  std::shared_ptr<Allocator> allocator_;
  Buffer relay_;
  std::size_t relay_used_ = 0;
  std::vector<Onward> onward_;
  std::map<Device, Stream> streams_;
  std::set<Device> busy_;
};

/// Keeps copiers between transfers, since freeing a relay would wait for every stream of the
/// program. Threads may share one.
class CopierPool {
 public:
  CopierPool(std::size_t relay_size, std::shared_ptr<Allocator> allocator) noexcept
      : relay_size_{relay_size}, allocator_{std::move(allocator)} {}

  /// Lends a copier to `add_copies`. When it returns or throws, they have all ended.
  void copy(const std::function<void(Copier&)>& add_copies);

 private:
  [[nodiscard]] std::unique_ptr<Copier> take();

  std::size_t relay_size_;
  std::shared_ptr<Allocator> allocator_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Copier>> idle_;
};

}  // namespace headrace::cuda
