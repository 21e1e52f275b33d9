#include "transfer/routes/router.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "base/text.hpp"
#include "cuda/host_registration.hpp"
#include "platform/limits.hpp"
#include "storage/local/page_cache.hpp"
#include "transfer/routes/choice.hpp"

namespace headrace::transfer {
namespace {

bool is_cufile(Route route) { return route == Route::gds || route == Route::cufile_compat; }

bool is_dense_in_file(std::span<const Chunk> chunks) {
  return std::ranges::all_of(chunks, &Chunk::is_dense_in_file);
}

/// Why the forced `route` cannot serve this request, cuFile's own reasons aside. Null if it can.
const char* obstacle_to(Route route, Cache cache, const Request& request,
                        std::span<const Chunk> chunks) {
  const Device target = request.placement().target();
  if (route == Route::host) return target.is_host() ? nullptr : "the memory is on a GPU";
  if (target.is_host()) return "the memory is on the host";
  if ((is_cufile(route) || route == Route::pinned) && request.is_indirect()) {
    return "the bytes are converted on the way";
  }
  if (is_cufile(route) && cache == Cache::keep) return "it cannot keep data in the page cache";
  if (route != Route::pinned) return nullptr;
  if (request.direction() == Direction::write) return "it only reads";
  if (cache == Cache::bypass) return "it cannot bypass the page cache";
  if (request.sources().has_remote()) return "the file is not local";
  if (request.sources().has_sequential()) return "the file is compressed";
  if (!is_dense_in_file(chunks)) return "it needs long runs of the file, not scattered rows";
  if (!cuda::ReadOnlyRegistration::is_supported(target))
    return "this GPU cannot pin read-only pages";
  return nullptr;
}

}  // namespace

Router::Router(const Request& request, std::span<const Chunk> chunks,
               const TransferOptions& options, Caller caller, Services& services, Outcome& outcome)
    : request_{&request},
      services_{&services},
      outcome_{&outcome},
      forced_{options.route.value_or(services.settings.options.route)},
      cache_{options.cache.value_or(services.settings.options.cache)},
      is_durable_{options.durable} {
  if (chunks.empty()) return;
  if (forced_ != Route::automatic) {
    check_forced(chunks);
    pins_.store(forced_ == Route::pinned);
  } else if (!request.placement().target().is_host()) {
    const bool is_read = request.direction() == Direction::read;
    if (is_read ? cache_ != Cache::keep : writes_direct(cache_, is_durable_)) {
      cufile_.resize(request.sources().size());
    }
    // Unpinning waits for every stream, so the caller's kernels and the read would take turns.
    const bool is_alone = !options.enqueue && caller != Caller::computes;
    pins_.store(is_read && is_alone && !request.is_indirect() && should_pin(chunks));
  }
}

void Router::check_forced(std::span<const Chunk> chunks) {
  const auto refuse = [&](std::string_view obstacle) {
    return request_->error(
        ErrorCode::unsupported,
        fmt::format("the route {} was forced, but {}", to_string(forced_), obstacle),
        "Leave the route on auto");
  };
  if (const char* obstacle = obstacle_to(forced_, cache_, *request_, chunks))
    throw refuse(obstacle);
  if (!is_cufile(forced_)) return;
  for (std::size_t source = 0; source < request_->sources().size(); ++source) {
    const auto answer =
        services_->gds.open(request_->sources()[source], request_->placement().target(),
                            request_->direction(), forced_, 0);
    if (!answer.path) throw refuse(answer.refusal);
    cufile_.push_back({.is_decided = true, .path = answer.path});
  }
}

bool Router::should_pin(std::span<const Chunk> chunks) const {
  std::uint64_t rows = 0;
  for (const Chunk& chunk : chunks) rows += chunk.rows;
  if (cache_ == Cache::bypass ||
      !pinning_pays(services_->settings.budget, request_->extents().bytes(), rows) ||
      !is_dense_in_file(chunks) ||
      !cuda::ReadOnlyRegistration::is_supported(request_->placement().target())) {
    return false;
  }
  return std::ranges::all_of(file_runs(chunks), [&](const FileRun& run) {
    namespace cache = storage::page_cache;
    const storage::LocalFile* const local = request_->sources()[run.source].local();
    return local != nullptr && run.range.length >= 8 * base::mib &&
           cache::holds(local->file(), run.range) &&
           cache::is_on_huge_pages(local->file(), run.range.offset + (run.range.length / 2));
  });
}

void Router::give_up_pinning(const Error& error) {
  if (forced_ == Route::pinned) throw error;
  pins_.store(false);
  outcome_->note(fmt::format("the route pinned was given up: {}", error.details().cause));
}

bool Router::is_direct() const noexcept {
  return request_->direction() == Direction::read ? cache_ == Cache::bypass || is_cufile(forced_)
                                                  : writes_direct(cache_, is_durable_);
}

bool Router::moves_in_place() const noexcept {
  const ExtentList& extents = request_->extents();
  if (!request_->placement().target().is_host() || request_->needs_landing() ||
      extents.size() != 1) {
    return false;
  }
  const Piece run = extents[0];
  if (run.count != 1 || request_->sources()[run.source].local() == nullptr) return false;
  const bool may_be_direct =
      is_direct() || (request_->direction() == Direction::read && !always_fills_cache());
  return !may_be_direct ||
         (run.offset | run.length | base::address_of(run.memory)) % storage::block_size == 0;
}

bool Router::is_cached(std::uint32_t source, Segments segments) const {
  return request_->direction() == Direction::read && cache_ != Cache::bypass &&
         !is_cufile(forced_) && request_->sources()[source].is_cached(segments);
}

/// Of a read that is not direct. Finding out what memory is available would cost a small one more
/// than the read does.
bool Router::always_fills_cache() const noexcept {
  return cache_ == Cache::keep || request_->extents().bytes() < 16 * base::mib;
}

storage::ReadMode Router::cold_read_mode() {
  using storage::ReadMode;
  if (is_direct()) return ReadMode::direct;
  if (always_fills_cache()) return ReadMode::fill_cache;

  const std::uint64_t bytes = request_->extents().bytes();
  const std::scoped_lock lock{mutex_};
  if (cold_read_mode_) return *cold_read_mode_;
  const auto available = platform::available_memory(services_->settings.system);
  if (!available || fits_in_cache(bytes, request_->placement().target().is_host(), *available)) {
    return cold_read_mode_.emplace(ReadMode::fill_cache);
  }
  outcome_->note(
      fmt::format("the page cache was bypassed: {} would not fit, with {} of memory available",
                  base::format_size(bytes), base::format_size(*available)));
  return cold_read_mode_.emplace(ReadMode::direct);
}

std::optional<CuFilePath> Router::cufile_path(std::uint32_t source) {
  if (cufile_.empty()) return std::nullopt;
  if (request_->is_indirect()) {
    outcome_->note("GPUDirect Storage was not used: the bytes are converted on the way");
    return std::nullopt;
  }
  const std::scoped_lock lock{cufile_mutex_};
  CuFileState& state = cufile_[source];
  if (state.is_decided) return state.path;
  const auto answer = services_->gds.open(
      request_->sources()[source], request_->placement().target(), request_->direction(),
      Route::automatic, request_->extents().bytes() / cufile_.size());
  state = {.is_decided = true, .path = answer.path};
  if (!answer.path)
    outcome_->note(fmt::format("GPUDirect Storage was not used: {}", answer.refusal));
  return state.path;
}

void Router::pass_over_cufile() {
  if (!cufile_.empty()) outcome_->note("GPUDirect Storage was not used: the transfer was queued");
}

void Router::give_up_cufile(std::uint32_t source, const Error& error) {
  // What a write has met on the disk, it must not hide by trying again.
  const bool is_disks =
      request_->direction() == Direction::write && error.details().system_error != 0;
  if (is_cufile(forced_) || is_disks) throw error;
  outcome_->note(fmt::format("GPUDirect Storage was given up for {}: {}",
                             base::quote(request_->sources()[source].name()),
                             error.details().cause));
  const std::scoped_lock lock{cufile_mutex_};
  cufile_[source].path.reset();
}

}  // namespace headrace::transfer
