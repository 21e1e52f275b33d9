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
#include "base/process_id.hpp"
#include "storage/local/local_file.hpp"
#include "transfer/core.hpp"
#include "transfer/job/joint.hpp"

// What lies behind the public handles, for the code that implements them.
namespace headrace {

class Engine::State {
 public:
  explicit State(transfer::Settings settings) : settings_{std::move(settings)} {}

  [[nodiscard]] const transfer::Settings& settings() const noexcept { return settings_; }
  [[nodiscard]] transfer::Core& core() { return core_.get(settings_); }

 private:
  transfer::Settings settings_;
  base::PerProcess<transfer::Core> core_;
};

struct File::State {
  std::filesystem::path path;
  Engine engine;
  std::shared_ptr<storage::Source> source;
};

struct Transfer::State {
  Engine engine;
  std::shared_ptr<transfer::Job> job{};
  std::shared_ptr<transfer::Joint> joint{};  ///< In place of `job`.
  pid_t process = base::process_id();
  std::vector<std::shared_ptr<storage::DroppedWrites>> files_written{};

  /// Throws in a forked child, where the job has no threads and its locks may be held for ever.
  [[nodiscard]] const State& own() const;

  /// Waits, and leaves a write's unheard error with its files. Gives the error if all are closed.
  [[nodiscard]] std::exception_ptr drop() noexcept;

  [[nodiscard]] transfer::Outcome& outcome() const noexcept {
    return job ? job->outcome() : joint->outcome();
  }
  [[nodiscard]] std::span<const std::shared_ptr<transfer::Job>> jobs() const noexcept {
    return job ? std::span{&job, 1} : std::span{joint->jobs()};
  }
};

namespace detail {

struct Access {
  /// An engine that takes its facts about the machine from `system`.
  [[nodiscard]] static Engine make_engine(EngineOptions options,
                                          const platform::SystemFiles& system);

  [[nodiscard]] static transfer::Core& core(const Engine& engine) { return engine.state_->core(); }

  /// Of a `Transfer` or a `PendingSave`.
  [[nodiscard]] static const auto& state(const auto& handle) noexcept { return handle.state_; }

  [[nodiscard]] static const Engine& engine(const File& file) noexcept {
    return file.state_->engine;
  }

  [[nodiscard]] static const std::shared_ptr<storage::Source>& source(const File& file) noexcept {
    return file.state_->source;
  }

  /// Whether it is this process's, and reads from a URL.
  [[nodiscard]] static bool needs_server(const Transfer& handle) noexcept {
    return handle.state_->process == base::process_id() &&
           std::ranges::any_of(handle.state_->jobs(), &transfer::Job::needs_server);
  }

  [[nodiscard]] static Transfer start(const Engine& engine, transfer::Request request,
                                      const TransferOptions& options, transfer::Caller caller) {
    // Allocated first: once the job runs, nothing may throw until a handle can wait for it.
    auto state = std::make_unique<Transfer::State>(Transfer::State{.engine = engine});
    if (request.direction() == Direction::write && caller != transfer::Caller::waits) {
      for (std::size_t i = 0; i < request.sources().size(); ++i) {
        const storage::LocalFile* const file = request.sources()[i].local();
        if (file != nullptr) state->files_written.push_back(file->dropped_writes());
      }
    }
    state->job = core(engine).start(std::move(request), options, caller);
    return Transfer{std::move(state)};
  }

  /// Runs the requests side by side.
  [[nodiscard]] static Transfer start(const Engine& engine, std::vector<transfer::Request> requests,
                                      const TransferOptions& options) {
    auto state = std::make_unique<Transfer::State>(Transfer::State{
        .engine = engine, .joint = std::make_shared<transfer::Joint>(core(engine))});
    state->joint->start(std::move(requests), options);
    return Transfer{std::move(state)};
  }
};

}  // namespace detail
}  // namespace headrace
