#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <headrace/counters.hpp>
#include <headrace/error.hpp>
#include <headrace/file.hpp>
#include <headrace/options.hpp>

#include "base/clock.hpp"
#include "transfer/placement.hpp"
#include "transfer/plan/extent_list.hpp"
#include "transfer/source_set.hpp"

namespace headrace::transfer {

/// What a caller asked for, checked. The `set_` functions throw for what must be refused.
class Request {
 public:
  Request(Direction direction, std::span<const std::shared_ptr<storage::Source>> sources,
          WriteLedger& ledger, base::Clock::time_point start = base::Clock::now());

  /// One range of the first source. A read stops at the end of the file.
  void set_range(std::span<std::byte> memory, std::uint64_t offset);

  /// Ranges of the first source, packed in order. `offsets` is borrowed until `extents().keep()`.
  void set_ranges(std::span<std::byte> memory, std::span<const std::uint64_t> offsets,
                  const Lengths& lengths);

  /// None may be empty. A stride may be 0, as in the public extent.
  void set_extents(std::vector<Piece> pieces);

  [[nodiscard]] Direction direction() const noexcept { return direction_; }
  [[nodiscard]] base::Clock::time_point start() const noexcept { return start_; }
  [[nodiscard]] const Placement& placement() const noexcept { return placement_; }
  [[nodiscard]] const ExtentList& extents() const noexcept { return extents_; }
  [[nodiscard]] ExtentList& extents() noexcept { return extents_; }
  [[nodiscard]] SourceSet& sources() const noexcept { return *sources_; }

  /// An error about this request, which names its file if it has just one.
  [[nodiscard]] Error error(ErrorCode code, std::string cause, std::string hint) const;

 private:
  [[nodiscard]] Error error_at(std::uint32_t source, std::uint64_t offset, ErrorCode code,
                               std::string cause, std::string hint) const;
  void check_in_file(std::uint32_t source, std::uint64_t offset, std::uint64_t span) const;
  void check_file_overlap() const;
  void check_memory_overlap(std::span<const Piece> pieces) const;

  base::Clock::time_point start_;
  Direction direction_;
  std::unique_ptr<SourceSet> sources_;
  ExtentList extents_;
  Placement placement_;
};

[[nodiscard]] constexpr const char* verb(Direction direction) noexcept {
  return direction == Direction::read ? "read" : "write";
}

}  // namespace headrace::transfer
