#include "tensors/load/plan.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "base/mapping.hpp"
#include "cuda/allocation.hpp"
#include "cuda/ordering.hpp"
#include "storage/inflated_source.hpp"
#include "tensors/formats/hrz/container.hpp"
#include "tensors/load/decode_step.hpp"
#include "tensors/load/layout.hpp"
#include "tensors/load/part_reads.hpp"
#include "transfer/access.hpp"
#include "transfer/plan/plan.hpp"

namespace headrace::tensors {
namespace {

/// The indices of reads that want the same.
using ReadGroup = std::vector<std::size_t>;

/// The groups come in the order of the files, so that each GPU's share is read in large requests.
/// A strided read is in none, since only memory without gaps is copied on.
std::vector<ReadGroup> repeats_among(std::span<const TensorRead> reads,
                                     std::span<const std::size_t> numbers,
                                     std::span<const TensorInfo> tensors) {
  // Most loads want each tensor once, and should not pay for the keys.
  std::vector<bool> is_wanted(tensors.size());
  std::vector<bool> is_repeated(tensors.size());
  for (const std::size_t number : numbers) {
    is_repeated[number] = is_wanted[number];
    is_wanted[number] = true;
  }
  std::map<std::tuple<std::size_t, std::uint64_t, std::size_t, DType, Slice>, ReadGroup> by_key;
  for (std::size_t i = 0; i < reads.size(); ++i) {
    if (!is_repeated[numbers[i]] || !reads[i].strides.empty()) continue;
    const TensorInfo& tensor = tensors[numbers[i]];
    const DType dtype = reads[i].dtype.value_or(tensor.dtype);
    by_key[{tensor.file, tensor.offset, numbers[i], dtype, reads[i].slice}].push_back(i);
  }
  std::vector<ReadGroup> groups;
  for (auto& [key, group] : by_key) {
    if (group.size() > 1) groups.push_back(std::move(group));
  }
  return groups;
}

/// The first read on each GPU, or else the first of all.
ReadGroup candidates_in(const ReadGroup& group, std::span<const Device> devices) {
  ReadGroup candidates;
  for (const std::size_t read : group) {
    const auto is_beside = [&](std::size_t other) { return devices[other] == devices[read]; };
    if (devices[read].is_host() || std::ranges::any_of(candidates, is_beside)) continue;
    candidates.push_back(read);
  }
  if (candidates.empty()) candidates.push_back(group.front());
  return candidates;
}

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

/// A task must hold a block, stored or plain, wherever that starts in a block of storage.
void require_room_for_blocks(const transfer::Budget& budget, const transfer::Request& request) {
  constexpr std::size_t task_size = std::bit_ceil(codec::block_size + storage::block_size);
  if (budget.task_size >= task_size) return;
  constexpr auto most_threads = unsigned{(transfer::Budget::device_limit / task_size) - 1};
  const unsigned threads = std::min(budget.threads, most_threads);
  throw request.error(
      ErrorCode::unsupported, "the engine's staging buffers are too small for compressed blocks",
      fmt::format("Give the engine at most {} threads, and a staging limit of {} MiB or more",
                  threads,
                  base::divide_up(transfer::staging_limit_for(task_size, threads), base::mib)));
}

}  // namespace

std::vector<std::size_t> originals_of(std::span<const TensorRead> reads,
                                      std::span<const std::size_t> numbers,
                                      std::span<const Device> devices,
                                      std::span<const TensorInfo> tensors) {
  std::vector<std::size_t> originals(reads.size());
  std::iota(originals.begin(), originals.end(), 0);
  if (reads.size() < 2) return originals;
  const std::vector<ReadGroup> groups = repeats_among(reads, numbers, tensors);
  const auto bytes_in = [&](const ReadGroup& group) {
    return static_cast<double>(reads[group.front()].memory.size());
  };

  std::map<Device, double> due_bytes;
  for (const ReadGroup& group : groups) {
    const ReadGroup candidates = candidates_in(group, devices);
    for (const std::size_t read : candidates) {
      due_bytes[devices[read]] += bytes_in(group) / static_cast<double>(candidates.size());
    }
  }
  const auto due_of = [&](std::size_t read) { return due_bytes[devices[read]]; };
  for (const ReadGroup& group : groups) {
    const ReadGroup candidates = candidates_in(group, devices);
    auto chosen = std::ranges::find_if(
        candidates, [&](std::size_t read) { return due_of(read) >= bytes_in(group) / 2; });
    if (chosen == candidates.end()) chosen = std::ranges::max_element(candidates, {}, due_of);
    due_bytes[devices[*chosen]] -= bytes_in(group);
    for (const std::size_t read : group) originals[read] = *chosen;
  }
  return originals;
}

LoadPlan::LoadPlan(std::shared_ptr<const Catalog> catalog, base::Clock::time_point start)
    : start_{start}, catalog_{std::move(catalog)}, source_numbers_(catalog_->sources.size()) {}

std::uint32_t LoadPlan::add(std::size_t number, const TensorRead& read) {
  const TensorInfo& tensor = catalog_->tensors[number];
  const Encoding& encoding = catalog_->encodings[number];
  hrz::require_decodable(tensor, encoding, catalog_->paths[tensor.file].native());
  const ReadLayout layout{tensor, encoding, read};
  std::span<std::byte> target = room_for(tensor, layout.memory_bytes(), read.memory);
  const auto tag = static_cast<std::uint32_t>(deliveries_.size());
  const auto order = layout.order();
  deliveries_.push_back(Delivery{.tensor = number,
                                 .memory = read.memory.data(),
                                 .origin = read.memory.data() + layout.origin(),
                                 .dtype = read.dtype.value_or(tensor.dtype),
                                 .conversion = layout.conversion(),
                                 .order = order ? std::make_unique<cuda::Order>(*order) : nullptr,
                                 .is_whole = layout.stored_bytes() == tensor.bytes,
                                 .is_decoded = !encoding.blocks.empty()});
  if (!read.strides.empty() && !target.empty()) {
    // The gaps may belong to other reads, so the request is told of the first byte alone.
    transfer::Placement{}.add(target.data(), target.size(), Direction::read);
    target = target.first(1);
  }
  targets_.push_back(target);
  if (layout.stored_bytes() == 0) return tag;

  transfer::Piece whole{.offset = encoding.deflated ? encoding.deflated->skipped : tensor.offset,
                        .memory = read.memory.data(),
                        .source = source_of(tensor.file),
                        .tag = tag};
  if (!encoding.blocks.empty()) {
    whole.offset = 0;
    std::vector<transfer::Piece> extents;
    layout.append_extents(whole, extents);
    blocks_.add(tag, encoding.blocks, tensor.bytes, std::move(extents));
    return tag;
  }
  if (encoding.deflated) whole.source = static_cast<std::uint32_t>(sources_.size());
  layout.append_extents(whole, pieces_);
  if (!encoding.strides.empty() && pieces_.size() > max_extents) throw scattered_view_error(tensor);
  if (encoding.deflated) add_inflater(tensor, *encoding.deflated);
  return tag;
}

void LoadPlan::add_copy(std::uint32_t tag, std::span<std::byte> memory) {
  const std::span<std::byte> original = targets_[tag];
  if (original.empty()) return;
  transfer::Placement placement;
  placement.add(memory.data(), original.size(), Direction::read);
  users_of_copies_.insert(placement.user());
  std::unique_ptr<Copies>& copies = deliveries_[tag].copies;
  if (!copies) copies = std::make_unique<Copies>();
  copies->original = original;
  copies->destinations.push_back({.memory = memory.data(), .device = placement.target()});
}

transfer::Request LoadPlan::request(const Engine& engine, bool verifies, Casting casting) && {
  if (verifies && catalog_->mixed_saves) throw Error{*catalog_->mixed_saves};
  transfer::Runtime& runtime = detail::Access::runtime(engine);
  transfer::Request request{Direction::read, sources_, runtime.ledger, start_};
  // The request has just noted the files' versions, so no change can fall between the two checks.
  for (std::size_t file = 0; file < source_numbers_.size(); ++file) require_unchanged(file);
  auto step = std::make_shared<LoadStep>(catalog_, std::move(deliveries_), verifies, casting);
  if (blocks_.empty()) {
    for (transfer::Piece& piece : pieces_) piece.granule = step->granule_of(piece.tag);
    request.set_extents(std::move(pieces_), targets_, step);
  } else {
    if (!pieces_.empty()) throw std::logic_error{"a load mixes blocks with plain tensors"};
    const transfer::Budget& budget = runtime.settings.budget;
    require_room_for_blocks(budget, request);
    const std::size_t task_size =
        transfer::task_size_for(blocks_.stored_bytes(), budget.threads, budget.task_size);
    std::vector<transfer::Piece> runs = blocks_.cut_into_runs(task_size - storage::block_size);
    request.set_extents(
        std::move(runs), targets_,
        std::make_shared<DecodeStep>(std::move(blocks_), step, verifies, runtime.scratch));
  }
  step->route_copies(request.placement().target(), runtime.copiers);
  return request;
}

std::uint32_t LoadPlan::source_of(std::size_t file) {
  if (!source_numbers_[file]) {
    source_numbers_[file] = static_cast<std::uint32_t>(sources_.size());
    sources_.push_back(catalog_->sources[file]);
  }
  return *source_numbers_[file];
}

void LoadPlan::add_inflater(const TensorInfo& tensor, const Deflated& deflated) {
  auto source = std::make_shared<storage::InflatedSource>(
      catalog_->sources[tensor.file], storage::Range{tensor.offset, deflated.compressed_size},
      deflated.skipped + tensor.bytes, "the array " + quote_name(tensor.name));
  const transfer::Piece& last = pieces_.back();
  source->stop_at(last.rows(last.count - 1, 1).offset + last.length);
  sources_.push_back(std::move(source));
}

void LoadPlan::require_unchanged(std::size_t file) const {
  if (!source_numbers_[file] || catalog_->sources[file]->version() == catalog_->versions[file])
    return;
  throw Error{{.code = ErrorCode::file_changed,
               .operation = "load",
               .path = catalog_->paths[file],
               .cause = "the file has changed since its header was read",
               .hint = "Open the model again"}};
}

Transfer start_load(const std::shared_ptr<const Catalog>& catalog,
                    std::span<const TensorRead> reads, const Engine& engine,
                    const TransferOptions& options, transfer::Caller caller) {
  if (catalog->stored) {
    return start_load(catalog->stored, reads_of_parts(*catalog, reads), engine, options, caller);
  }
  const auto start = base::Clock::now();
  std::vector<std::size_t> numbers;
  numbers.reserve(reads.size());
  for (const TensorRead& read : reads) numbers.push_back(number_of(*catalog, read.name));
  const std::vector<Device> devices = devices_of(reads);
  const auto originals = originals_of(reads, numbers, devices, catalog->tensors);

  // A request that reorders one tensor passes all through a kernel, so stored views get their own.
  const auto key_of = [&](std::size_t read) {
    return std::pair{devices[read], !catalog->encodings[numbers[read]].strides.empty()};
  };
  std::map<std::pair<Device, bool>, LoadPlan> plans;
  std::vector<std::uint32_t> tags(reads.size());
  std::vector<std::size_t> copies;
  for (std::size_t i = 0; i < reads.size(); ++i) {
    if (originals[i] == i) {
      tags[i] =
          plans.try_emplace(key_of(i), catalog, start).first->second.add(numbers[i], reads[i]);
    } else {
      copies.push_back(i);
    }
  }
  if (plans.empty()) plans.try_emplace({Device::host(), false}, catalog, start);

  // A request checks its own memory for overlaps, but knows of no copies, gaps or other requests.
  const bool is_one_request = plans.size() == 1 && copies.empty();
  const auto is_strided = [](const TensorRead& read) { return !read.strides.empty(); };
  if (!is_one_request || std::ranges::any_of(reads, is_strided)) require_apart(*catalog, reads);
  for (const std::size_t i : copies) {
    plans.at(key_of(originals[i])).add_copy(tags[originals[i]], reads[i].memory);
  }

  std::vector<transfer::Request> requests;
  std::set<Device> users;
  for (auto& [key, plan] : plans) {
    users.insert(plan.users_of_copies().begin(), plan.users_of_copies().end());
    requests.push_back(std::move(plan).request(engine, options.verify, options.casting));
    users.insert(requests.back().placement().user());
  }
  if (!is_one_request) {
    // A job follows one stream, so the call waits for the others.
    if (options.stream) users.erase(options.stream->device());
    for (const Device user : users) cuda::default_stream(user).synchronize();
  }
  return detail::Access::start(engine, requests, options, caller);
}

}  // namespace headrace::tensors
