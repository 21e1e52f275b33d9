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
#include "transfer/plan/extents.hpp"
#include "transfer/plan/overlap.hpp"
#include "transfer/request/placement.hpp"
#include "transfer/request/source_set.hpp"
#include "transfer/request/steps.hpp"

namespace headrace::transfer {

/// What the caller does during the transfer. One that `computes` needs a CPU and the GPU meanwhile.
enum class Caller { waits, goes_on, computes };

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

  /// Extents that a step works on. They are dense in memory, and `targets` is the memory of each
  /// tag. If the step delivers, a piece's `memory` and `tag` are only the step's to interpret.
  void set_extents(std::vector<Piece> pieces, std::span<const std::span<std::byte>> targets,
                   std::shared_ptr<Step> step);

  void set_step(std::shared_ptr<Step> step) noexcept { step_ = std::move(step); }

  /// For a step that wraps this one.
  [[nodiscard]] std::shared_ptr<Step> take_step() noexcept { return std::move(step_); }

  [[nodiscard]] Direction direction() const noexcept { return direction_; }
  [[nodiscard]] base::Clock::time_point start() const noexcept { return start_; }
  [[nodiscard]] const Placement& placement() const noexcept { return placement_; }
  [[nodiscard]] const ExtentList& extents() const noexcept { return extents_; }
  [[nodiscard]] ExtentList& extents() noexcept { return extents_; }
  [[nodiscard]] SourceSet& sources() const noexcept { return *sources_; }
  [[nodiscard]] Step* step() const noexcept { return step_.get(); }

  /// The step, unless it is idle.
  [[nodiscard]] Step* task_step() const noexcept {
    return step_ && !step_->is_idle() ? step_.get() : nullptr;
  }

  /// Whether the bytes reach the caller's memory only through the step.
  [[nodiscard]] bool is_indirect() const noexcept { return step_ && step_->delivers(); }

  /// Whether a task for a GPU must pass through its worker's scratch, which only a slot can fill.
  [[nodiscard]] bool needs_worker_scratch() const noexcept {
    return is_indirect() && !step_->has_scratch();
  }

  /// Whether it is a write with a step. The caller may change its memory meanwhile, so the step
  /// and the file must both be given one copy of each task.
  [[nodiscard]] bool steps_on_copy() const noexcept {
    return direction_ == Direction::write && task_step() != nullptr;
  }

  /// Whether tasks of host memory pass through the engine's own.
  [[nodiscard]] bool needs_host_scratch() const noexcept {
    return is_indirect() || steps_on_copy();
  }

  /// An error about this request, which names its file if it has just one.
  [[nodiscard]] Error error(ErrorCode code, std::string cause, std::string hint) const;

 private:
  [[nodiscard]] Error error_at(std::uint32_t source, std::uint64_t offset, ErrorCode code,
                               std::string cause, std::string hint) const;
  void check_in_file(std::uint32_t source, std::uint64_t offset, std::uint64_t span) const;
  void settle_in_file(Piece& piece) const;  ///< Fills in a stride of 0, and checks the range.
  void check_file_overlap() const;
  void check_memory_overlap(std::vector<Stripe> stripes) const;

  base::Clock::time_point start_;
  Direction direction_;
  std::unique_ptr<SourceSet> sources_;
  ExtentList extents_;
  Placement placement_;
  std::shared_ptr<Step> step_;
};

[[nodiscard]] constexpr const char* verb(Direction direction) noexcept {
  return direction == Direction::read ? "read" : "write";
}

}  // namespace headrace::transfer
