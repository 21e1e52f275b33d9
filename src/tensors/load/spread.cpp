#include "tensors/load/spread.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "base/mapping.hpp"
#include "cuda/allocation.hpp"
#include "cuda/ordering.hpp"
#include "tensors/load/originals.hpp"
#include "tensors/load/plan.hpp"
#include "transfer/access.hpp"

namespace headrace::tensors {
namespace {

using Plans = std::map<Device, LoadPlan>;

/// It remembers the last allocation, since a caching allocator puts many tensors in one.
class DeviceFinder {
 public:
  Device device_of(const std::byte* memory) {
    const std::uintptr_t address = base::address_of(memory);
    if (address - last_.start >= last_.size) last_ = cuda::allocation_to_use(memory);
    if (last_.location.kind == MemoryKind::pageable) {
      // GPU memory is reserved in whole huge pages, so none lies in this one.
      last_.start = base::align_down(address, base::huge_page_size);
      last_.size = base::huge_page_size;
    }
    return last_.device();
  }

 private:
  cuda::Allocation last_{};
};

/// Empty memory is nowhere, so it joins other memory and makes no job of its own.
std::vector<Device> devices_of(std::span<const TensorRead> reads) {
  const auto has_memory = [](const TensorRead& read) { return !read.memory.empty(); };
  const auto first = std::ranges::find_if(reads, has_memory);
  DeviceFinder finder;
  Device device = first == reads.end() ? Device::host() : finder.device_of(first->memory.data());
  std::vector<Device> devices;
  devices.reserve(reads.size());
  for (const TensorRead& read : reads) {
    if (has_memory(read)) device = finder.device_of(read.memory.data());
    devices.push_back(device);
  }
  return devices;
}

/// There is always one.
Plans plan(const std::shared_ptr<const Catalog>& catalog, std::span<const TensorRead> reads) {
  const auto start = base::Clock::now();
  std::vector<std::size_t> numbers;
  numbers.reserve(reads.size());
  for (const TensorRead& read : reads) numbers.push_back(number_of(*catalog, read.name));
  const std::vector<Device> devices = devices_of(reads);
  const std::vector<std::size_t> originals =
      originals_of(reads, numbers, devices, catalog->tensors);

  Plans plans;
  std::vector<std::uint32_t> tags(reads.size());
  for (std::size_t i = 0; i < reads.size(); ++i) {
    if (originals[i] != i) continue;
    tags[i] = plans.try_emplace(devices[i], catalog, start).first->second.add(numbers[i], reads[i]);
  }
  for (std::size_t i = 0; i < reads.size(); ++i) {
    const std::size_t original = originals[i];
    if (original != i) plans.at(devices[original]).add_copy(tags[original], reads[i].memory);
  }
  if (plans.empty()) plans.try_emplace(Device::host(), catalog, start);
  return plans;
}

/// A request checks only the memory that it reads to, and no copy.
void require_apart(const Plans& plans) {
  std::vector<transfer::Stripe> stripes;
  for (const auto& [device, plan] : plans) {
    for (const std::span<std::byte> memory : plan.memories()) {
      if (memory.empty()) continue;
      stripes.push_back({0, base::address_of(memory.data()), memory.size(), 1, memory.size()});
    }
  }
  const auto overlap = transfer::find_overlap(std::move(stripes));
  if (!overlap) return;
  throw Error{
      {.code = ErrorCode::invalid_argument,
       .operation = "load",
       .cause = fmt::format("two ranges would both fill the memory at {:#x}", overlap->position),
       .hint = "Give each its own place"}};
}

}  // namespace

Transfer start_load(const std::shared_ptr<const Catalog>& catalog,
                    std::span<const TensorRead> reads, const Engine& engine,
                    const TransferOptions& options, transfer::Caller caller) {
  Plans plans = plan(catalog, reads);
  if (LoadPlan& first = plans.begin()->second; plans.size() == 1 && !first.has_copies()) {
    return std::move(first).start(engine, options, caller);
  }
  require_apart(plans);
  std::vector<transfer::Request> requests;
  std::set<Device> users;
  for (auto& [device, plan] : plans) {
    users.insert(plan.users_of_copies().begin(), plan.users_of_copies().end());
    requests.push_back(std::move(plan).request(engine, options.verify, options.casting));
    users.insert(requests.back().placement().user());
  }
  // A job follows one stream, so the call waits for the others.
  if (options.stream) users.erase(options.stream->device());
  for (const Device user : users) cuda::default_stream(user).synchronize();
  return detail::Access::start(engine, requests, options, caller);
}

}  // namespace headrace::tensors
