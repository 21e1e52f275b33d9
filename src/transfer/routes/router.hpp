#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include <headrace/error.hpp>
#include <headrace/options.hpp>

#include "transfer/gds/gate.hpp"
#include "transfer/job/outcome.hpp"
#include "transfer/plan/plan.hpp"
#include "transfer/request/request.hpp"
#include "transfer/routes/choice.hpp"

namespace headrace::transfer {

class Runtime;

/// Finds the facts that `choose_route` needs for one job, each at most once, and notes in the
/// report why a faster route was passed over. It is thread-safe.
class Router {
 public:
  /// Throws `unsupported` if a forced route cannot work.
  Router(const Request& request, std::span<const Task> tasks, const TransferOptions& options,
         Caller caller, Runtime& runtime, Outcome& outcome);

  /// Those of the whole job. A mover adds a task's own to a copy, and asks for its route.
  [[nodiscard]] const RouteFacts& facts() const noexcept { return facts_; }
  [[nodiscard]] Route route_for(std::uint32_t source, RouteFacts facts);

  /// Whether the route is `pinned`. That holds for all tasks or none, and they go in long runs.
  [[nodiscard]] bool pins() const noexcept { return pins_.load(); }

  /// Whether it is, and the job has nothing to pin itself.
  [[nodiscard]] bool is_pinned_already() const noexcept {
    return facts_.is_pinned_memory || reads_pinned_pages(facts_);
  }

  /// For a source whose route is `gds` or `cufile_compat`.
  [[nodiscard]] const CuFilePath& cufile_path(std::uint32_t source) const {
    return cufile_[source].path.value();
  }

  /// These send the rest of the job, or of one file, by another route. They throw `error` instead
  /// if the route was forced.
  void give_up_pinning(const Error& error);
  void give_up_cufile(std::uint32_t source, const Error& error);

  [[nodiscard]] Route forced() const noexcept { return facts_.forced; }
  [[nodiscard]] bool is_direct() const noexcept { return transfer::is_direct(facts_); }

  /// Whether the job is one run of a local file and of host memory, which needs no buffer between.
  [[nodiscard]] bool moves_in_place() const noexcept;

  /// Whether this is a read that will find the segments in the page cache.
  [[nodiscard]] bool is_cached(std::uint32_t source,
                               std::span<const storage::Segment> segments) const;

  /// How to read what is not cached.
  [[nodiscard]] storage::ReadMode cold_read_mode();

 private:
  struct CuFileState {
    bool is_asked = false;
    bool is_given_up = false;
    std::optional<CuFilePath> path{};  // Set once, when the gate is asked.
  };

  void check_forced();
  [[nodiscard]] bool can_pin(std::span<const Task> tasks) const;
  [[nodiscard]] bool has_gds(std::uint32_t source);
  [[nodiscard]] bool always_fills_cache() const noexcept;

  const Request* request_;
  Runtime* runtime_;
  Outcome* outcome_;
  RouteFacts facts_;
  std::atomic<bool> pins_{false};

  std::mutex mutex_;
  std::optional<storage::ReadMode> cold_read_mode_;

  std::mutex cufile_mutex_;  // Held while cuFile opens, so no thread of a queued task may take it.
  std::vector<CuFileState> cufile_;  // One for each source, from the first that is asked about.
};

}  // namespace headrace::transfer
