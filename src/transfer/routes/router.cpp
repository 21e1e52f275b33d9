#include "transfer/routes/router.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "base/text.hpp"
#include "cuda/context.hpp"
#include "platform/limits.hpp"
#include "storage/local/page_cache.hpp"
#include "transfer/runtime.hpp"

namespace headrace::transfer {
namespace {

void note_no_gds(Outcome& outcome, std::string_view reason) {
  outcome.note(fmt::format("GPUDirect Storage was not used: {}", reason));
}

bool has_pinned_pages(const Request& request) {
  const Device target = request.placement().target();
  if (target.is_host() || request.direction() == Direction::write) return false;
  for (std::size_t index = 0; index < request.extents().size(); ++index) {
    const Piece extent = request.extents()[index];
    if (extent.length == 0) continue;
    const std::uint64_t length = ((extent.count - 1) * extent.file_stride) + extent.length;
    storage::LocalFile* const file = request.sources()[extent.source].local();
    if (file == nullptr || !file->pinned_pages().covers({extent.offset, length}, target)) {
      return false;
    }
  }
  return true;
}

/// Whether some source decodes or puts together its bytes, which therefore lie in no file as such.
bool has_derived_bytes(const SourceSet& sources) {
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const storage::SourceTraits traits = sources[i].traits();
    if (sources[i].local() == nullptr && !traits.is_memory && !traits.needs_server) return true;
  }
  return false;
}

RouteFacts facts_of(const Request& request, std::span<const Task> tasks,
                    const TransferOptions& options, Caller caller, const EngineSettings& engine) {
  RouteFacts facts{.forced = options.route.value_or(engine.options.route),
                   .cache = options.cache.value_or(engine.options.cache),
                   .direction = request.direction(),
                   .is_durable = options.durable,
                   .is_on_host = request.placement().target().is_host(),
                   .is_converted = request.needs_worker_scratch(),
                   .overlaps_kernels = options.enqueue || caller == Caller::computes,
                   .threads = engine.budget.threads,
                   .bytes = request.extents().bytes(),
                   .is_remote = request.sources().has_remote(),
                   .is_compressed = has_derived_bytes(request.sources()),
                   .is_pinned_memory = !tasks.empty() && request.sources()[0].traits().is_pinned,
                   .has_pinned_pages = !options.enqueue && has_pinned_pages(request),
                   .is_dense_in_file = std::ranges::all_of(tasks, &Task::is_dense_in_file)};
  for (const Task& task : tasks) facts.rows += task.rows;
  return facts;
}

}  // namespace

Router::Router(const Request& request, std::span<const Task> tasks, const TransferOptions& options,
               Caller caller, Runtime& runtime, Outcome& outcome)
    : request_{&request},
      runtime_{&runtime},
      outcome_{&outcome},
      facts_{facts_of(request, tasks, options, caller, runtime.settings)} {
  if (tasks.empty()) return;
  if (!facts_.is_on_host && choose_route(facts_).route == Route::pinned) {
    pins_.store(is_pinned_already() || can_pin(tasks));
  }
  check_forced();
}

Route Router::route_for(std::uint32_t source, RouteFacts facts) {
  facts.can_pin = pins();
  const auto [route, obstacle] = choose_route(facts);
  if (obstacle != nullptr) note_no_gds(*outcome_, obstacle);
  if (route != Route::gds || has_gds(source)) return route;
  facts.has_gds = false;
  return choose_route(facts).route;
}

void Router::check_forced() {
  const auto refuse = [&](std::string_view obstacle) {
    return request_->error(
        ErrorCode::unsupported,
        fmt::format("the route {} was forced, but {}", to_string(forced()), obstacle),
        "Leave the route on auto");
  };
  if (const char* obstacle = obstacle_to_forced(facts_)) throw refuse(obstacle);
  if (!is_cufile(forced())) return;
  for (std::size_t source = 0; source < request_->sources().size(); ++source) {
    const auto answer = runtime_->gds.open(
        request_->sources()[source], request_->placement().target(), facts_.direction, forced(), 0);
    if (!answer.path) throw refuse(answer.refusal);
    cufile_.push_back({.is_asked = true, .path = answer.path});
  }
}

/// Small pages pin too slowly to pay, but a forced route takes them all the same.
bool Router::can_pin(std::span<const Task> tasks) const {
  if (!cuda::ReadOnlyRegistration::is_supported(request_->placement().target())) return false;
  if (forced() == Route::pinned) return true;
  return std::ranges::all_of(file_runs(tasks), [&](const FileRun& run) {
    namespace cache = storage::page_cache;
    const storage::LocalFile* const local = request_->sources()[run.source].local();
    return local != nullptr && run.range.length >= 8 * base::mib &&
           cache::holds(*local->open(), run.range) &&
           cache::is_on_huge_pages(*local->open(), run.range.offset + (run.range.length / 2));
  });
}

bool Router::has_gds(std::uint32_t source) {
  const std::scoped_lock lock{cufile_mutex_};
  if (cufile_.empty()) cufile_.resize(request_->sources().size());
  CuFileState& state = cufile_[source];
  if (!state.is_asked) {
    const auto answer =
        runtime_->gds.open(request_->sources()[source], request_->placement().target(),
                           facts_.direction, Route::automatic, facts_.bytes / cufile_.size());
    state = {.is_asked = true, .path = answer.path};
    if (!answer.path) note_no_gds(*outcome_, answer.refusal);
  }
  return state.path && !state.is_given_up;
}

void Router::give_up_pinning(const Error& error) {
  if (forced() == Route::pinned) throw error;
  pins_.store(false);
  outcome_->note(fmt::format("the route pinned was given up: {}", error.details().cause));
}

void Router::give_up_cufile(std::uint32_t source, const Error& error) {
  // A write must not hide an error of the drive by trying again on another route.
  const bool is_drive_error =
      facts_.direction == Direction::write && error.details().system_error != 0;
  if (is_cufile(forced()) || is_drive_error) throw error;
  outcome_->note(fmt::format("GPUDirect Storage was given up for {}: {}",
                             base::quote(request_->sources()[source].name()),
                             error.details().cause));
  const std::scoped_lock lock{cufile_mutex_};
  cufile_[source].is_given_up = true;
}

bool Router::moves_in_place() const noexcept {
  const ExtentList& extents = request_->extents();
  if (!facts_.is_on_host || request_->needs_host_scratch() || extents.size() != 1) {
    return false;
  }
  const Piece run = extents[0];
  if (run.count != 1 || request_->sources()[run.source].local() == nullptr) return false;
  const bool may_be_direct =
      is_direct() || (facts_.direction == Direction::read && !always_fills_cache());
  return !may_be_direct ||
         (run.offset | run.length | base::address_of(run.memory)) % storage::block_size == 0;
}

bool Router::is_cached(std::uint32_t source, std::span<const storage::Segment> segments) const {
  return facts_.direction == Direction::read && !is_direct() &&
         request_->sources()[source].is_cached(segments);
}

/// For a read that is not direct. Finding out how much memory is available would take longer than
/// a small read does.
bool Router::always_fills_cache() const noexcept {
  return facts_.cache == Cache::keep || facts_.bytes < 16 * base::mib;
}

storage::ReadMode Router::cold_read_mode() {
  using storage::ReadMode;
  if (is_direct()) return ReadMode::direct;
  if (always_fills_cache()) return ReadMode::fill_cache;

  const std::uint64_t bytes = request_->extents().bytes();
  const std::scoped_lock lock{mutex_};
  if (cold_read_mode_) return *cold_read_mode_;
  auto note = storage::page_cache::note_if_too_large(runtime_->settings.system, bytes,
                                                     request_->placement().target().is_host());
  if (!note) return cold_read_mode_.emplace(ReadMode::fill_cache);
  outcome_->note(std::move(*note));
  return cold_read_mode_.emplace(ReadMode::direct);
}

}  // namespace headrace::transfer
