#pragma once

#include <cstring>
#include <limits>
#include <span>
#include <string>
#include <utility>

#include <headrace/error.hpp>

#include "base/size.hpp"
#include "cuda/allocation.hpp"
#include "storage/source.hpp"

namespace headrace::storage {

/// The caller's memory in the place of a file, to read or to write. The engine's workers and pinned
/// buffers then move pageable memory to and from a GPU at PCIe's throughput, which one thread in
/// the driver cannot. GPU memory works too, at one blocking copy for each segment. Unlike a file,
/// it cannot grow: a segment past its end is `out_of_range`.
class MemorySource final : public Source {
 public:
  MemorySource(std::span<std::byte> memory, std::string name)
      : memory_{memory}, name_{std::move(name)}, is_on_host_{cuda::device_of(memory).is_host()} {}

  [[nodiscard]] const std::string& name() const noexcept override { return name_; }
  [[nodiscard]] Identity identity() const noexcept override {
    constexpr auto no_volume = std::numeric_limits<std::uint64_t>::max();
    return {.volume = no_volume, .object = base::address_of(memory_.data())};
  }
  [[nodiscard]] Version version() const override { return {.size = memory_.size()}; }
  [[nodiscard]] SourceTraits traits() const noexcept override { return {.is_memory = true}; }
  /// Cached bytes may be read in small parts, each of which would be a blocking copy from a GPU.
  [[nodiscard]] bool is_cached(std::span<const Segment> /*segments*/) const override {
    return is_on_host_;
  }

  void read(std::span<const Segment> segments, ReadMode /*mode*/,
            IoContext& /*io*/) const override {
    for (const Segment& segment : segments)
      move({segment.memory, segment.length}, place_of(segment));
  }

  void write(std::span<const Segment> segments, WriteMode /*mode*/, IoContext& /*io*/) override {
    for (const Segment& segment : segments)
      move(place_of(segment), {segment.memory, segment.length});
  }

 private:
  [[nodiscard]] std::span<std::byte> place_of(const Segment& segment) const {
    if (segment.end() <= memory_.size()) return memory_.subspan(segment.offset, segment.length);
    throw Error{{.code = ErrorCode::out_of_range,
                 .operation = "copy " + name_,
                 .offset = segment.offset,
                 .cause = "the range leaves its memory"}};
  }

  void move(std::span<std::byte> to, std::span<const std::byte> from) const {
    if (!is_on_host_) return copy(to, from);
    std::memcpy(to.data(), from.data(), from.size());
  }

  std::span<std::byte> memory_;
  std::string name_;
  bool is_on_host_;
};

}  // namespace headrace::storage
