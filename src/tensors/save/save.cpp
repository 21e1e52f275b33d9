#include <thread>
#include <utility>

#include <fmt/core.h>

#include <headrace/save.hpp>

#include "platform/limits.hpp"
#include "storage/local/path.hpp"
#include "tensors/save/background_saves.hpp"
#include "transfer/access.hpp"

namespace headrace {
namespace {

using tensors::BackgroundSaves;
using tensors::SavePlan;
using tensors::SaveState;

Report run_here(SavePlan plan, const SaveOptions& options, const Engine& engine,
                base::Clock::time_point start) {
  BackgroundSaves::instance().wait_for(plan.path(), options);
  Report report = plan.run(options, engine);
  report.seconds = base::seconds_since(start);
  BackgroundSaves::instance().throw_unheard_failures();
  return report;
}

/// What snapshots hold already counts as available, or the limit would sink with each.
std::uint64_t default_snapshot_limit(const Engine& engine) {
  const auto& system = detail::Access::runtime(engine).settings.system;
  return (platform::available_memory(system).value_or(0) +
          BackgroundSaves::instance().pool().size()) /
         2;
}

}  // namespace

Report save(const std::filesystem::path& path, std::span<const TensorWrite> writes,
            const SaveOptions& options, const Engine& engine) {
  const auto start = base::Clock::now();
  return run_here({path, writes, options}, options, engine, start);
}

PendingSave save_async(const std::filesystem::path& path, std::span<const TensorWrite> writes,
                       const SaveOptions& options, const Engine& engine) {
  const auto start = base::Clock::now();
  const auto pending = [](std::shared_ptr<SaveState> state) {
    return PendingSave{std::make_shared<PendingSave::State>(PendingSave::State{std::move(state)})};
  };
  const std::filesystem::path local = storage::path_to_write(path);
  // The working folder may change meanwhile.
  SavePlan plan{local.empty() ? local : std::filesystem::absolute(local), writes, options};
  const tensors::SnapshotNeeds needs = tensors::needs_of(plan);
  const std::uint64_t limit =
      options.snapshot_limit ? *options.snapshot_limit : default_snapshot_limit(engine);
  if (needs.size > limit) {
    Report report = run_here(std::move(plan), options, engine, start);
    report.notes.push_back(
        fmt::format("the call waited for the disk: a snapshot of {} would pass the limit of {}",
                    base::format_size(needs.size), base::format_size(limit)));
    return pending(tensors::finished(std::move(report)));
  }

  BackgroundSaves& saves = BackgroundSaves::instance();
  while (true) {
    if (auto snapshot = saves.pool().try_lease(needs, limit)) {
      tensors::take_snapshot(plan, snapshot->buffer(), options.stream, engine.options().threads);
      auto state = saves.start(std::move(plan), std::move(*snapshot), options, engine, start);
      saves.throw_unheard_failures(state.get());
      return pending(std::move(state));
    }
    if (options.on_progress) options.on_progress({});
    std::this_thread::sleep_for(tensors::progress_period);
  }
}

void free_snapshot_memory() { BackgroundSaves::instance().pool().trim(); }

}  // namespace headrace
