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
#include "transfer/services.hpp"

namespace headrace::transfer {

/// Applies the routing rules to one transfer: gathers the facts that they need, each at most once,
/// and notes why a faster way was passed over. Threads may share one.
class Router {
 public:
  using Segments = std::span<const storage::Segment>;

  /// Throws `unsupported` if a forced route cannot work.
  Router(const Request& request, std::span<const Chunk> chunks, const TransferOptions& options,
         Caller caller, Services& services, Outcome& outcome);

  [[nodiscard]] Route forced() const noexcept { return forced_; }

  /// Whether the transfer is sure to pass the page cache by.
  [[nodiscard]] bool is_direct() const noexcept;

  /// Whether it is one run of a local file and of host memory, which needs no staging or bounce.
  [[nodiscard]] bool moves_in_place() const noexcept;

  /// Whether this is a read that will find the segments in the page cache.
  [[nodiscard]] bool is_cached(std::uint32_t source, Segments segments) const;

  /// How to read what is not cached.
  [[nodiscard]] storage::ReadMode cold_read_mode();

  /// The way through cuFile for a chunk that is not cached, if it should take one.
  [[nodiscard]] std::optional<CuFilePath> cufile_path(std::uint32_t source);

  /// For a chunk that is not cached and is queued on a stream, which cuFile cannot serve.
  void pass_over_cufile();

  /// Sends the rest of the file by other routes. Throws `error` if the route was forced.
  void give_up_cufile(std::uint32_t source, const Error& error);

  /// Whether runs of the file should be pinned in place.
  [[nodiscard]] bool pins() const noexcept { return pins_.load(); }

  /// Sends the rest by other routes. Throws `error` if the route was forced.
  void give_up_pinning(const Error& error);

 private:
  struct CuFileState {
    bool is_decided = false;
    std::optional<CuFilePath> path;
  };

  void check_forced(std::span<const Chunk> chunks);
  [[nodiscard]] bool should_pin(std::span<const Chunk> chunks) const;
  [[nodiscard]] bool always_fills_cache() const noexcept;

  const Request* request_;
  Services* services_;
  Outcome* outcome_;
  Route forced_;
  Cache cache_;
  bool is_durable_;
  std::atomic<bool> pins_{false};

  std::mutex mutex_;
  std::optional<storage::ReadMode> cold_read_mode_;

  std::mutex cufile_mutex_;  // Held while cuFile opens, so not for threads that streams wait on.
  std::vector<CuFileState> cufile_;  // By source. Empty if cuFile is out of the question.
};

}  // namespace headrace::transfer
