#include "transfer/counters/table.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>
#include <iterator>
#include <mutex>
#include <span>
#include <string>
#include <tuple>

#include <headrace/error.hpp>

#include "base/descriptor.hpp"
#include "base/mapping.hpp"
#include "base/per_process.hpp"
#include "cuda/context.hpp"

namespace headrace::transfer {
namespace {

using counter_layout::Block;
using counter_layout::Table;

static_assert(counter_layout::device_count == cuda::max_devices + 1);

/// An empty descriptor on failure.
base::Descriptor make_memfd() {
  // Growing a file past this limit raises SIGXFSZ, and a memfd counts as a file.
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < sizeof(Table)) return {};
  const base::Descriptor made{
      ::memfd_create(counter_layout::memfd_name, MFD_CLOEXEC | MFD_ALLOW_SEALING)};
  if (!made || ::ftruncate(made.get(), sizeof(Table)) != 0) return {};
  ::fchmod(made.get(), S_IRUSR);
  // It must not stand in for a standard stream that the program has closed.
  return base::Descriptor{::fcntl(made.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1)};
}

/// Gets the pages of `part` now, when a lack of memory is an error and not SIGBUS.
template <typename Part>
bool populate(Part& part) {
  constexpr int populate_write = 23;  // MADV_POPULATE_WRITE, which is unknown before Linux 5.14.
  const std::size_t lead = base::address_of(&part) % base::page_size();
  std::byte* const page = reinterpret_cast<std::byte*>(&part) - lead;
  return ::madvise(page, lead + sizeof part, populate_write) == 0 || errno == EINVAL;
}

std::string pci_address_of(Device device) try {
  return device.is_host() ? "" : cuda::pci_address(device);
} catch (const Error&) {
  return "";  // A missing label must not fail a transfer.
}

class Publication {
 public:
  Publication() {
    base::Descriptor memfd = make_memfd();
    if (!memfd) return;
    auto mapping =
        base::Mapping::of_file(memfd.get(), 0, sizeof(Table), base::Mapping::Access::write);
    if (!mapping) return;
    mapping.advise(MADV_DONTFORK);
    auto* const table = reinterpret_cast<Table*>(mapping.data());
    if (!populate(table->header)) return;
    table->header = {counter_layout::magic, counter_layout::version, ::getpid()};
    // From Linux 5.1, F_SEAL_FUTURE_WRITE leaves the one mapping as the only way to write.
    constexpr int seal_future_write = 0x10;
    ::fcntl(memfd.get(), F_ADD_SEALS, seal_future_write);
    // Nobody can now cut the memory from under the mapping. Readers wait for these seals.
    if (::fcntl(memfd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) return;
    memfd_ = std::move(memfd);
    mapping_ = std::move(mapping);
  }

  Block* block(Device device) {
    if (!mapping_) return nullptr;
    const std::size_t index = counter_layout::block_of(device);
    Block& block = reinterpret_cast<Table*>(mapping_.data())->blocks.at(index);
    const std::string address = pci_address_of(device);  // Not under the lock: the driver may wait.
    const std::scoped_lock lock{mutex_};
    if (!is_ready_[index]) {
      if (!populate(block)) return nullptr;
      address.copy(block.pci_address.data(), block.pci_address.size());
      is_ready_[index] = true;
    }
    return &block;
  }

 private:
  base::Descriptor memfd_;  // If the program closes it, `headrace stats` alone is affected.
  base::Mapping mapping_;
  std::mutex mutex_;
  std::array<bool, counter_layout::device_count> is_ready_{};
};

void increase(std::uint64_t& number, std::uint64_t amount) noexcept {
  std::atomic_ref{number}.fetch_add(amount, std::memory_order_relaxed);
}

std::uint64_t& bucket_of(Histogram& histogram, std::uint64_t value) noexcept {
  return histogram[std::min<std::size_t>(std::bit_width(value / 2), histogram.size() - 1)];
}

}  // namespace

Block* published_counters(Device device) {
  // Never destroyed, since workers count until the process is gone.
  static auto* const publication = new base::PerProcess<Publication>;
  return publication->get().block(device);
}

DeviceCounters::DeviceCounters(Device device)
    : published_{published_counters(device)}, device_{device} {}

void DeviceCounters::count(Route route, Direction direction, std::uint64_t bytes,
                           base::Clock::time_point start) noexcept {
  const auto nanoseconds =
      static_cast<std::uint64_t>(std::chrono::nanoseconds{base::Clock::now() - start}.count());
  for (Block* const block : {&own_, published_}) {
    if (block == nullptr) continue;
    counter_layout::Row& row = counter_layout::row_of(*block, route, direction);
    increase(bucket_of(row.size_bytes, bytes), 1);
    increase(bucket_of(row.latency_nanoseconds, nanoseconds), 1);
    increase(row.nanoseconds, nanoseconds);
    increase(row.bytes, bytes);
  }
}

void DeviceCounters::count_error(Route route, Direction direction) noexcept {
  for (Block* const block : {&own_, published_}) {
    if (block != nullptr) increase(counter_layout::row_of(*block, route, direction).errors, 1);
  }
}

std::vector<Counters> DeviceCounters::snapshot() {
  return counter_layout::used_rows(own_, device_);
}

DeviceCounters& CounterTable::of(Device device) {
  const auto make = [&] { return std::make_unique<DeviceCounters>(device); };
  return *devices_.at(counter_layout::block_of(device)).get(make);
}

std::vector<Counters> CounterTable::snapshot() const {
  std::vector<Counters> all;
  for (const auto& place : devices_) {
    if (const auto* const device = place.peek()) {
      std::ranges::copy((*device)->snapshot(), std::back_inserter(all));
    }
  }
  std::ranges::sort(
      all, {}, [](const Counters& row) { return std::tie(row.route, row.device, row.direction); });
  return all;
}

}  // namespace headrace::transfer
