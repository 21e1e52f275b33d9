#include "tensors/load/originals.hpp"

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <optional>
#include <tuple>
#include <utility>

namespace headrace::tensors {
namespace {

using Bound = std::optional<std::int64_t>;

/// A slice that can be compared: the kind of each item, and its numbers.
using SliceKey = std::vector<std::tuple<std::size_t, Bound, Bound, std::int64_t>>;

/// The indices of reads that want the same.
using Group = std::vector<std::size_t>;

SliceKey key_of(const Slice& slice) {
  SliceKey key;
  for (const auto& item : slice) {
    Range range;
    if (const auto* const given = std::get_if<Range>(&item)) range = *given;
    if (const auto* const index = std::get_if<std::int64_t>(&item)) range.start = *index;
    key.emplace_back(item.index(), range.start, range.stop, range.step);
  }
  return key;
}

/// In the order of the files, so that a share is a run of them and is read in large requests.
std::vector<Group> repeats_among(std::span<const TensorRead> reads,
                                 std::span<const std::size_t> numbers,
                                 std::span<const TensorInfo> tensors) {
  // Most loads want each tensor once, and should not pay for the keys.
  std::vector<bool> is_wanted(tensors.size());
  std::vector<bool> is_repeated(tensors.size());
  for (const std::size_t number : numbers) {
    is_repeated[number] = is_wanted[number];
    is_wanted[number] = true;
  }
  std::map<std::tuple<std::size_t, std::uint64_t, std::size_t, DType, SliceKey>, Group> by_key;
  for (std::size_t i = 0; i < reads.size(); ++i) {
    if (!is_repeated[numbers[i]]) continue;
    const TensorInfo& tensor = tensors[numbers[i]];
    const DType dtype = reads[i].dtype.value_or(tensor.dtype);
    by_key[{tensor.file, tensor.offset, numbers[i], dtype, key_of(reads[i].slice)}].push_back(i);
  }
  std::vector<Group> groups;
  for (auto& [key, group] : by_key) {
    if (group.size() > 1) groups.push_back(std::move(group));
  }
  return groups;
}

/// The first read on each GPU, or else the first of all.
Group candidates_in(const Group& group, std::span<const Device> devices) {
  Group candidates;
  for (const std::size_t read : group) {
    const auto is_beside = [&](std::size_t other) { return devices[other] == devices[read]; };
    if (devices[read].is_host() || std::ranges::any_of(candidates, is_beside)) continue;
    candidates.push_back(read);
  }
  if (candidates.empty()) candidates.push_back(group.front());
  return candidates;
}

}  // namespace

std::vector<std::size_t> originals_of(std::span<const TensorRead> reads,
                                      std::span<const std::size_t> numbers,
                                      std::span<const Device> devices,
                                      std::span<const TensorInfo> tensors) {
  std::vector<std::size_t> originals(reads.size());
  std::iota(originals.begin(), originals.end(), 0);
  if (reads.size() < 2) return originals;
  const std::vector<Group> groups = repeats_among(reads, numbers, tensors);
  const auto bytes_in = [&](const Group& group) {
    return static_cast<double>(reads[group.front()].memory.size());
  };

  std::map<Device, double> due_bytes;
  for (const Group& group : groups) {
    const Group candidates = candidates_in(group, devices);
    for (const std::size_t read : candidates) {
      due_bytes[devices[read]] += bytes_in(group) / static_cast<double>(candidates.size());
    }
  }
  const auto due_of = [&](std::size_t read) { return due_bytes[devices[read]]; };
  for (const Group& group : groups) {
    const Group candidates = candidates_in(group, devices);
    auto chosen = std::ranges::find_if(
        candidates, [&](std::size_t read) { return due_of(read) >= bytes_in(group) / 2; });
    if (chosen == candidates.end()) chosen = std::ranges::max_element(candidates, {}, due_of);
    due_bytes[devices[*chosen]] -= bytes_in(group);
    for (const std::size_t read : group) originals[read] = *chosen;
  }
  return originals;
}

}  // namespace headrace::tensors
