#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <headrace/engine.hpp>
#include <headrace/file.hpp>
#include <headrace/transfer.hpp>

#include "base/per_process.hpp"
#include "storage/local/local_file.hpp"
#include "transfer/runtime.hpp"

// What lies behind the public handles, for the code that implements them.
namespace headrace {

class Engine::State {
 public:
  explicit State(transfer::EngineSettings fixed) : settings{std::move(fixed)} {}

  const transfer::EngineSettings settings;
  base::PerProcess<transfer::Runtime> runtime;
};

struct File::State {
  std::filesystem::path path;
  Engine engine;
  std::shared_ptr<storage::Source> source;
};

struct Transfer::State {
  Engine engine;
  std::vector<std::shared_ptr<transfer::Job>> jobs{};  ///< One for each device.
  pid_t process = base::process_id();
  std::vector<std::shared_ptr<storage::DroppedWrites>> files_written{};

  /// Throws in a forked child, where the job has no threads and its locks may be held for ever.
  [[nodiscard]] const State& own() const;

  /// Waits for the transfer. If it is a write whose error nobody has seen, its files keep the error
  /// and throw it when they are closed. If they are all closed already, this gives the error.
  [[nodiscard]] std::exception_ptr drop() noexcept;

  [[nodiscard]] transfer::Outcome& outcome() const noexcept { return jobs.front()->outcome(); }
};

namespace detail {

struct Access {
  /// An engine that takes its facts about the machine from `system`.
  [[nodiscard]] static Engine make_engine(EngineOptions options,
                                          const platform::SystemFiles& system);

  [[nodiscard]] static transfer::Runtime& runtime(const Engine& engine) {
    return engine.state_->runtime.get(engine.state_->settings);
  }

  /// The state of a `Transfer` or a `PendingSave`.
  [[nodiscard]] static const auto& state(const auto& handle) noexcept { return handle.state_; }

  [[nodiscard]] static const Engine& engine(const File& file) noexcept {
    return file.state_->engine;
  }

  [[nodiscard]] static const std::shared_ptr<storage::Source>& source(const File& file) noexcept {
    return file.state_->source;
  }

  /// Whether the transfer belongs to this process, and reads from a URL.
  [[nodiscard]] static bool needs_server(const Transfer& handle) noexcept {
    return handle.state_->process == base::process_id() &&
           std::ranges::any_of(handle.state_->jobs, &transfer::Job::needs_server);
  }

  /// Runs the requests side by side, as one transfer. There must be at least one.
  [[nodiscard]] static Transfer start(const Engine& engine, std::span<transfer::Request> requests,
                                      const TransferOptions& options, transfer::Caller caller);

  [[nodiscard]] static Transfer start(const Engine& engine, transfer::Request request,
                                      const TransferOptions& options, transfer::Caller caller) {
    return start(engine, {&request, 1}, options, caller);
  }
};

}  // namespace detail
}  // namespace headrace
