#include <utility>

#include <fmt/core.h>

#include <headrace/save.hpp>

#include "platform/limits.hpp"
#include "storage/local/path.hpp"
#include "tensors/save/background_saves.hpp"
#include "tensors/save/snapshot.hpp"
#include "tensors/save/spool.hpp"
#include "transfer/access.hpp"

namespace headrace {
namespace {

using tensors::BackgroundSaves;
using tensors::SavePlan;

Report run_here(SavePlan plan, const SaveOptions& options, const Engine& engine,
                base::Clock::time_point start, const tensors::NextBatch& next = {}) {
  BackgroundSaves::instance().wait_for(plan.path(), options);
  Report report = plan.run(options, engine, next);
  report.seconds = base::seconds_since(start);
  BackgroundSaves::instance().throw_unreported_failures();
  return report;
}

/// For a save that runs later, by when the working folder may have changed.
std::filesystem::path absolute_target(const std::filesystem::path& path) {
  const std::filesystem::path local = storage::local_path(path);
  return local.empty() ? local : std::filesystem::absolute(local);
}

/// Memory that snapshots already hold counts as available, or each snapshot would lower the limit.
std::uint64_t default_snapshot_limit(const Engine& engine) {
  const auto& system = detail::Access::runtime(engine).settings.system;
  return (platform::available_memory(system).value_or(0) + tensors::snapshot_memory()) / 2;
}

}  // namespace

Report save(const std::filesystem::path& path, std::span<const TensorWrite> writes,
            const SaveOptions& options, const Engine& engine) {
  const auto start = base::Clock::now();
  return run_here({path, writes, options}, options, engine, start);
}

Report save_each(const std::filesystem::path& path,
                 const std::function<std::optional<TensorWrite>()>& next,
                 const SaveOptions& options, const Engine& engine) {
  const auto start = base::Clock::now();
  const auto target = tensors::target_for_options(absolute_target(path), options);
  tensors::Spool spool{target, options, engine};
  while (const std::optional<TensorWrite> tensor = next()) spool.add(*tensor);
  return run_here({target, spool.tensors(), options}, options, engine, start,
                  [&] { return spool.next_batch(); });
}

PendingSave save_async(const std::filesystem::path& path, std::span<const TensorWrite> writes,
                       const SaveOptions& options, const Engine& engine) {
  const auto start = base::Clock::now();
  SavePlan plan{absolute_target(path), writes, options};
  const std::uint64_t size = tensors::snapshot_size(plan);
  const std::uint64_t limit =
      options.snapshot_limit ? *options.snapshot_limit : default_snapshot_limit(engine);
  const auto state = std::make_shared<PendingSave::State>();
  if (size > limit) {
    Report report = run_here(std::move(plan), options, engine, start);
    report.notes.push_back(
        fmt::format("the call waited for the disk: a snapshot of {} would pass the limit of {}",
                    base::format_size(size), base::format_size(limit)));
    state->bytes = state->total_bytes = report.bytes;
    state->finish(std::move(report));
  } else {
    Buffer snapshot = tensors::take_snapshot(plan, limit, options, engine);
    BackgroundSaves& saves = BackgroundSaves::instance();
    saves.start(state, std::move(plan), std::move(snapshot), options, engine, start);
    saves.throw_unreported_failures(state.get());
  }
  return PendingSave{state};
}

Report PendingSave::wait() const {
  while (!wait_for(std::chrono::hours{1})) continue;
  return state_->own().outcome.get();
}

bool PendingSave::wait_for(std::chrono::nanoseconds timeout) const {
  if (done()) return true;
  storage::LockedFolder::refuse_if_held_here(state_->path);
  return state_->own().outcome.wait_for(timeout);
}

bool PendingSave::done() const { return state_->own().outcome.wait_for({}); }

Progress PendingSave::progress() const noexcept {
  return {state_->bytes.load(), state_->total_bytes};
}

void PendingSave::cancel() const { state_->own().is_cancelled.store(true); }

}  // namespace headrace
