#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <string>
#include <utility>

#include <headrace/error.hpp>

#include "base/mapping.hpp"
#include "base/size.hpp"
#include "cuda/allocation.hpp"
#include "storage/source.hpp"

namespace headrace::storage {

/// The caller's memory in the place of a file, to read or to write. The engine's workers and pinned
/// buffers then move pageable memory to and from a GPU at PCIe's throughput, which one thread in
/// the driver cannot. Unlike a file, it cannot grow: a segment past its end is `out_of_range`.
class MemorySource final : public Source {
 public:
  /// How a transfer gets at the bytes.
  enum class Reach {
    cpu,     ///< They are on the host.
    driver,  ///< They are on a GPU, and each segment is a blocking copy.
    dma,     ///< The transfer's GPU reaches them in place.
  };

  MemorySource(std::span<std::byte> memory, std::string name)
      : start_{base::address_of(memory.data())},
        size_{memory.size()},
        name_{std::move(name)},
        reach_{cuda::device_of(memory).is_host() ? Reach::cpu : Reach::driver} {}

  /// The whole address space, in which an offset is an address. A task has one source, so only this
  /// lets small buffers share one. The caller vouches for each range.
  explicit MemorySource(Reach reach) : reach_{reach} {}

  [[nodiscard]] const std::string& name() const noexcept override { return name_; }
  [[nodiscard]] Identity identity() const noexcept override {
    constexpr auto no_volume = std::numeric_limits<std::uint64_t>::max();
    return {.volume = no_volume, .object = start_};
  }
  [[nodiscard]] Version version() const override { return {.size = size_}; }
  [[nodiscard]] SourceTraits traits() const noexcept override {
    return {.is_memory = true, .is_pinned = reach_ == Reach::dma};
  }
  /// Cached bytes may be read in small parts, each of which would be a blocking copy from a GPU.
  [[nodiscard]] bool is_cached(std::span<const Segment> /*segments*/) const override {
    return reach_ == Reach::cpu;
  }

  void read(std::span<const Segment> segments, ReadMode /*mode*/,
            IoContext& /*io*/) const override {
    for (const Segment& segment : segments)
      move({segment.memory, segment.length}, place_of({segment.offset, segment.length}));
  }

  /// Memory is often written while it is new, and faults on small pages cost more than the copy.
  void reserve(std::span<const Range> ranges, std::uint64_t /*end*/) override {
    if (reach_ != Reach::cpu) return;
    for (const Range& range : ranges) base::prefer_huge_pages(place_of(range));
  }

  void write(std::span<const Segment> segments, WriteMode /*mode*/, IoContext& /*io*/) override {
    for (const Segment& segment : segments)
      move(place_of({segment.offset, segment.length}), {segment.memory, segment.length});
  }

 private:
  [[nodiscard]] std::span<std::byte> place_of(Range range) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    auto* const first = reinterpret_cast<std::byte*>(start_ + range.offset);
    if (range.end() <= size_) return {first, range.length};
    throw Error{{.code = ErrorCode::out_of_range,
                 .operation = "copy " + name_,
                 .offset = range.offset,
                 .cause = "the range leaves its memory"}};
  }

  void move(std::span<std::byte> to, std::span<const std::byte> from) const {
    if (reach_ != Reach::cpu) return copy(to, from);
    std::memcpy(to.data(), from.data(), from.size());
  }

  std::uintptr_t start_ = 0;
  std::uint64_t size_ = std::numeric_limits<std::ptrdiff_t>::max();
  std::string name_ = "memory";
  Reach reach_;
};

}  // namespace headrace::storage
