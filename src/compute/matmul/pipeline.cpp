#include "compute/matmul/pipeline.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "arrays/read_ahead.hpp"
#include "base/clock.hpp"
#include "base/size.hpp"
#include "base/thread.hpp"
#include "compute/matmul/schedule.hpp"
#include "compute/matmul/stored_matrix.hpp"
#include "tensors/save/new_files.hpp"

namespace headrace::compute::matmul {
namespace {

using base::Clock;

/// How often progress is reported, and a stage that waits for a transfer checks for a failure.
constexpr std::chrono::milliseconds period{50};
/// A second read keeps the workers busy as the first ends. More would compete for the workers,
/// and delay the read that is needed next.
constexpr std::size_t most_reads = 2;
/// A write of this size is synced at once, during the arithmetic, and not in the commit.
constexpr std::uint64_t durable_bytes = 16 * base::mib;
constexpr std::uint64_t all_steps = UINT64_MAX;

enum class Stage { loaded, started, multiplied, stored };

/// How many steps each stage has finished, and the first failure of any. Threads may share one.
/// After a failure, every wait throws it.
class Milestones {
 public:
  void reach(Stage stage, std::uint64_t steps) {
    const std::scoped_lock lock{mutex_};
    steps_[static_cast<std::size_t>(stage)] = steps;
    changed_.notify_all();
  }

  void fail(std::exception_ptr error) noexcept {
    const std::scoped_lock lock{mutex_};
    if (!error_) error_ = std::move(error);
    changed_.notify_all();
  }

  void check() {
    const std::scoped_lock lock{mutex_};
    if (error_) std::rethrow_exception(error_);
  }

  [[nodiscard]] bool wait_for(Stage stage, std::uint64_t steps, std::chrono::nanoseconds timeout) {
    std::unique_lock lock{mutex_};
    const auto is_decided = [&] {
      return error_ || steps_[static_cast<std::size_t>(stage)] >= steps;
    };
    const bool is_reached =
        timeout.count() == 0 ? is_decided() : changed_.wait_for(lock, timeout, is_decided);
    if (error_) std::rethrow_exception(error_);
    return is_reached;
  }

  void wait(Stage stage, std::uint64_t steps) {
    while (!wait_for(stage, steps, std::chrono::hours{1})) {
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<std::uint64_t, 4> steps_{};
  std::exception_ptr error_;
};

/// Sums up transfers, which are added in the order of their starts.
class Meter {
 public:
  void add(const Report& report, Clock::time_point start, const StoredMatrix& matrix) {
    const std::chrono::duration<double> took{report.seconds};
    const auto end = std::max(busy_until_, start + duration_cast<Clock::duration>(took));
    flow_.seconds += std::chrono::duration<double>{end - std::max(start, busy_until_)}.count();
    busy_until_ = end;
    flow_.bytes += report.bytes;
    flow_.file_bytes += matrix.is_file() ? report.bytes : 0;
    total_.cached_bytes += matrix.is_file() ? report.cached_bytes : 0;
    tensors::add_report(total_, report);
  }

  [[nodiscard]] const Flow& flow() const noexcept { return flow_; }
  [[nodiscard]] const Report& total() const noexcept { return total_; }

 private:
  Flow flow_;
  Report total_;
  Clock::time_point busy_until_;
};

/// One device's work. Each stage has a thread, which follows its own copy of the schedule and waits
/// only for what a step depends on.
class Pipeline {
 public:
  Pipeline(DeviceWork& work, const Engine& engine)
      : work_{&work},
        processor_{&work.processor.value()},  // NOLINT(bugprone-unchecked-optional-access)
        engine_{&engine},
        workspace_{lay_out(work.problem, work.tiling).bytes(), processor_->device()},
        idle_{processor_->device()},
        factor_copies_{GpuCopy{work.factors[0], processor_->device(), processor_->types().factor},
                       GpuCopy{work.factors[1], processor_->device(), processor_->types().factor}},
        result_copy_{work.result, processor_->device(), processor_->types().result} {}
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  /// Stops the stages, and returns when nothing touches the memory any more.
  ~Pipeline() {
    milestones_.fail(
        std::make_exception_ptr(refusal("it was abandoned", "", ErrorCode::cancelled)));
    for (std::thread& thread : threads_) thread.join();
    processor_->quiesce();
  }

  void start() {
    constexpr std::array stages{&Pipeline::read, &Pipeline::multiply, &Pipeline::watch,
                                &Pipeline::write};
    threads_.reserve(stages.size());
    for (const auto stage : stages) {
      threads_.push_back(base::start_thread("headrace-matmul", [this, stage] {
        try {
          (this->*stage)();
        } catch (...) {
          milestones_.fail(std::current_exception());
        }
      }));
    }
  }

  /// Whether all work is done within `timeout`. Throws the first failure of a stage.
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds timeout) {
    return milestones_.wait_for(Stage::multiplied, all_steps, timeout) &&
           milestones_.wait_for(Stage::stored, all_steps, timeout);
  }

  /// The share of the arithmetic that is done. Throws the first failure of a stage.
  [[nodiscard]] double progress() {
    milestones_.check();
    const auto& [left, right] = work_->problem.factors;
    return static_cast<double>(operations_.load()) /
           static_cast<double>(2 * left.edge * right.edge * work_->problem.depth);
  }

  /// For a pipeline that is done.
  [[nodiscard]] DeviceReport report() const {
    DeviceReport all{.transfers = read_.total(),
                     .stages = {read_.flow(), arithmetic_seconds_, written_.flow()}};
    tensors::add_report(all.transfers, written_.total());
    for (const GpuCopy* copy : {factor_copies_.data(), &factor_copies_[1], &result_copy_}) {
      if (const auto& note = copy->note()) tensors::add_report(all.transfers, {.notes = {*note}});
    }
    return all;
  }

 private:
  struct PanelRead {
    const StoredMatrix* matrix;
    Clock::time_point start;
    std::uint64_t loaded_steps;  ///< Includes its own step if it is that step's last read.
  };
  using Reads = arrays::ReadAhead<PanelRead>;

  [[nodiscard]] Schedule schedule() const { return {work_->problem, work_->tiling}; }

  std::byte* address_of(const View& view, const StoredMatrix& matrix) {
    return (view.is_in_place ? matrix.memory.data() : workspace_.data()) + view.offset;
  }

  void await(const Transfer& transfer) try {
    while (!transfer.wait_for(period)) milestones_.check();
  } catch (...) {
    transfer.cancel();
    throw;
  }

  void read() {
    Reads reads{most_reads};
    for (Schedule steps = schedule(); const auto step = steps.next();) {
      for (const Step::Load& load : step->loads) {
        start_read(load, step->number + (&load == &step->loads.back() ? 1 : 0), reads);
      }
    }
    while (!reads.empty()) finish_oldest(reads);
  }

  void start_read(const Step::Load& load, std::uint64_t loaded_steps, Reads& reads) {
    // The arithmetic that still uses the panel's slot may itself be waiting for an earlier read.
    while (!reads.empty() && !milestones_.wait_for(Stage::multiplied, load.after_multiplied, {})) {
      finish_oldest(reads);
    }
    milestones_.wait(Stage::multiplied, load.after_multiplied);
    const StoredMatrix& matrix = work_->factors[load.factor];
    std::byte* const panel = workspace_.data() + load.offset;
    if (const GpuCopy& copy = factor_copies_[load.factor]; copy.is_possible()) {
      while (!reads.empty()) finish_oldest(reads);
      const auto start = Clock::now();
      read_.add(copy.move(Direction::read, load.patch, panel), start, matrix);
      return milestones_.reach(Stage::loaded, loaded_steps);
    }
    const TransferOptions options{.stream = idle_,
                                  .cache = work_->read_cache,
                                  .verify = load.is_first && work_->verifies[load.factor]};
    const auto start = [&] {
      return Reads::Read{
          {&matrix, Clock::now(), loaded_steps},
          matrix.start_read(load.patch, panel, processor_->types().factor, options, *engine_)};
    };
    while (!reads.try_start(start)) finish_oldest(reads);
  }

  void finish_oldest(Reads& reads) {
    await(reads.oldest());
    const auto [panel, transferred] = reads.take();
    read_.add(transferred, panel.start, *panel.matrix);
    milestones_.reach(Stage::loaded, panel.loaded_steps);
  }

  void multiply() {
    for (Schedule steps = schedule(); const auto step = steps.next();) {
      const std::uint64_t count = step->number + 1;
      if (!step->loads.empty()) milestones_.wait(Stage::loaded, count);
      milestones_.wait(Stage::stored, step->after_stored);
      milestones_.wait(Stage::multiplied, count - std::min(count, Processor::most_pending));
      processor_->start(step->number, gemm_of(*step), conversion_of(*step));
      milestones_.reach(Stage::started, count);
    }
  }

  Gemm gemm_of(const Step& step) {
    const auto factor = [&](std::size_t side) {
      // In C order, the right factor lies by depth and the left one does not.
      return Gemm::Factor{
          .data = address_of(step.factors[side], work_->factors[side]),
          .stride = step.factors[side].stride,
          .is_transposed = work_->problem.factors[side].lies_by_depth == (side == 0)};
    };
    return {.rows = step.box.edges[0].count,
            .columns = step.box.edges[1].count,
            .depth = step.box.depth.count,
            .left = factor(0),
            .right = factor(1),
            .sums = address_of(step.sums, work_->result),
            .sums_stride = step.sums.stride,
            .adds = step.adds};
  }

  std::optional<Conversion> conversion_of(const Step& step) {
    if (!step.output || !work_->problem.converts_sums) return std::nullopt;
    const auto& [patch, sums, result] = *step.output;
    return Conversion{.sums = address_of(sums, work_->result),
                      .result = address_of(result, work_->result),
                      .lines = patch.lines.count,
                      .length = patch.run.count,
                      .result_stride = result.stride};
  }

  void write() {
    for (Schedule steps = schedule(); const auto step = steps.next();) {
      if (!step->output || step->output->result.is_in_place) continue;
      milestones_.wait(Stage::multiplied, step->number + 1);
      const Patch& patch = step->output->patch;
      const auto start = Clock::now();
      std::byte* const tile = workspace_.data() + step->output->result.offset;
      if (result_copy_.is_possible()) {
        written_.add(result_copy_.move(Direction::write, patch, tile), start, work_->result);
      } else {
        const Transfer transfer =
            work_->result.start_write(patch, tile, options_to_write(patch), *engine_);
        await(transfer);
        written_.add(transfer.wait(), start, work_->result);
      }
      milestones_.reach(Stage::stored, step->number + 1);
    }
    milestones_.reach(Stage::stored, all_steps);
  }

  [[nodiscard]] TransferOptions options_to_write(const Patch& patch) const {
    const std::uint64_t bytes = patch.lines.count * patch.run.count * work_->problem.result_size;
    TransferOptions options{.stream = idle_, .durable = bytes >= durable_bytes};
    const EngineOptions& defaults = engine_->options();
    // Each row has partial blocks at its ends, whose buffered writes would hold up the direct ones.
    const bool is_strided = patch.run.count < work_->result.line_length();
    if (is_strided && defaults.cache == Cache::automatic && defaults.route == Route::automatic) {
      options.cache = Cache::keep;
    }
    if (defaults.route == Route::pinned)
      options.route = Route::automatic;  // That route only reads.
    return options;
  }

  /// Finds out when the processor has finished each step.
  void watch() {
    for (Schedule steps = schedule(); const auto step = steps.next();) {
      milestones_.wait(Stage::started, step->number + 1);
      for (const auto start = Clock::now(); !processor_->is_done(step->number);) {
        std::this_thread::sleep_for(base::polling_pause(start));
      }
      arithmetic_seconds_ += processor_->seconds_of(step->number);
      operations_ += step->box.operations();
      milestones_.reach(Stage::multiplied, step->number + 1);
    }
    milestones_.reach(Stage::multiplied, all_steps);
  }

  const DeviceWork* work_;
  Processor* processor_;
  const Engine* engine_;
  Buffer workspace_;
  Stream idle_;  // For transfers to follow, in place of the default stream and the caller's work.
  const std::array<GpuCopy, 2> factor_copies_;
  const GpuCopy result_copy_;
  Milestones milestones_;
  Meter read_;
  Meter written_;
  double arithmetic_seconds_ = 0;
  std::atomic<std::uint64_t> operations_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace

std::vector<DeviceReport> run_pipelines(std::span<DeviceWork> works, const Engine& engine,
                                        const std::function<void(double)>& on_progress) {
  std::deque<Pipeline> pipelines;
  for (DeviceWork& work : works) pipelines.emplace_back(work, engine).start();
  std::vector<DeviceReport> reports;
  for (Pipeline& pipeline : pipelines) {
    while (!pipeline.wait_for(period)) {
      double done = 0;
      for (Pipeline& each : pipelines) done += each.progress();
      if (on_progress) on_progress(done / static_cast<double>(pipelines.size()));
    }
    reports.push_back(pipeline.report());
  }
  if (on_progress) on_progress(1);
  return reports;
}

}  // namespace headrace::compute::matmul
