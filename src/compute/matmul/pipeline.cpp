#include "compute/matmul/pipeline.hpp"

#include <algorithm>
#include <deque>
#include <thread>
#include <vector>

#include "base/clock.hpp"
#include "base/size.hpp"
#include "base/thread.hpp"
#include "compute/matmul/milestones.hpp"
#include "compute/matmul/schedule.hpp"
#include "compute/matmul/shortcut.hpp"
#include "tensors/save/new_files.hpp"

namespace headrace::compute::matmul {
namespace {

using base::Clock;

/// Of progress, and of the looks that a waiting stage takes for a failure.
constexpr std::chrono::milliseconds period{50};
/// A second keeps the workers busy as the first ends. More would only share them out, and delay
/// the one that is needed next.
constexpr std::size_t most_reads = 2;
/// From here on, a write reaches the disk while the arithmetic goes on, and not in the commit.
constexpr std::uint64_t durable_bytes = 16 * base::mib;
constexpr std::uint64_t all_steps = UINT64_MAX;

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

/// Each stage has a thread, which walks a schedule of its own and waits only for what a step names.
/// The caller's thread finds out when the processor has finished a step.
class Pipeline {
 public:
  Pipeline(const Work& work, Processor& processor, const Engine& engine)
      : work_{&work},
        processor_{&processor},
        engine_{&engine},
        workspace_{lay_out(work.problem, work.tiling).bytes(), processor.device()},
        idle_{processor.device()},
        factor_shortcuts_{Shortcut{*work.factors[0], processor.device(), processor.types().factor},
                          Shortcut{*work.factors[1], processor.device(), processor.types().factor}},
        result_shortcut_{*work.result, processor.device(), processor.types().result} {}

  Tally run(const std::function<void(double)>& on_progress) {
    std::vector<std::thread> threads;
    attempt([&] {
      threads.reserve(3);
      for (const auto stage : {&Pipeline::read, &Pipeline::multiply, &Pipeline::write}) {
        threads.push_back(base::start_thread(
            "headrace-matmul", [this, stage] { attempt([&] { (this->*stage)(); }); }));
      }
      watch(on_progress);
    });
    for (std::thread& thread : threads) thread.join();
    processor_->quiesce();
    milestones_.check();

    Tally tally{.transfers = read_.total(),
                .stages = {read_.flow(), arithmetic_seconds_, written_.flow()}};
    tensors::add_report(tally.transfers, written_.total());
    for (const Shortcut* way :
         {factor_shortcuts_.data(), &factor_shortcuts_[1], &result_shortcut_}) {
      if (const auto& note = way->note()) tensors::add_report(tally.transfers, {.notes = {*note}});
    }
    return tally;
  }

 private:
  struct Read {
    const StoredMatrix* matrix;
    Clock::time_point start;
    Transfer transfer;
    std::uint64_t loaded_steps;  ///< Once it has ended.
  };

  void attempt(const std::function<void()>& body) noexcept try { body(); } catch (...) {
    milestones_.fail(std::current_exception());
  }

  [[nodiscard]] Schedule schedule() const { return {work_->problem, work_->tiling}; }

  std::byte* address_of(const View& view, const StoredMatrix& matrix) {
    return (view.is_in_place ? matrix.memory.data() : workspace_.data()) + view.offset;
  }

  Report finish(const Transfer& transfer) try {
    while (!transfer.wait_for(period)) milestones_.check();
    return transfer.wait();
  } catch (...) {
    transfer.cancel();
    throw;
  }

  void read() {
    std::deque<Read> reads;
    try {
      for (Schedule steps = schedule(); const auto step = steps.next();) {
        for (const Step::Load& load : step->loads) start_read(load, step->number, reads);
        if (reads.empty()) {
          milestones_.reach(Stage::loaded, step->number + 1);
        } else {
          reads.back().loaded_steps = step->number + 1;
        }
      }
      while (!reads.empty()) finish_oldest(reads);
    } catch (...) {
      for (const Read& read : reads) read.transfer.cancel();
      throw;
    }
  }

  void start_read(const Step::Load& load, std::uint64_t step, std::deque<Read>& reads) {
    // The arithmetic that holds the slot may be waiting for one of these.
    while (
        reads.size() == most_reads ||
        (!reads.empty() && !milestones_.wait_for(Stage::multiplied, load.after_multiplied, {}))) {
      finish_oldest(reads);
    }
    milestones_.wait(Stage::multiplied, load.after_multiplied);
    const StoredMatrix* const matrix = work_->factors[load.factor];
    if (const Shortcut& shortcut = factor_shortcuts_[load.factor]; shortcut.is_open()) {
      while (!reads.empty()) finish_oldest(reads);
      const auto start = Clock::now();
      return read_.add(shortcut.move(Direction::read, load.patch, workspace_.data() + load.offset),
                       start, *matrix);
    }
    const TransferOptions options{.stream = idle_,
                                  .cache = work_->read_cache,
                                  .verify = load.is_first && work_->verifies[load.factor]};
    reads.push_back({.matrix = matrix,
                     .start = Clock::now(),
                     .transfer = matrix->start_read(load.patch, workspace_.data() + load.offset,
                                                    processor_->types().factor, options, *engine_),
                     .loaded_steps = step});
  }

  void finish_oldest(std::deque<Read>& reads) {
    const Read& oldest = reads.front();
    read_.add(finish(oldest.transfer), oldest.start, *oldest.matrix);
    milestones_.reach(Stage::loaded, oldest.loaded_steps);
    reads.pop_front();
  }

  void multiply() {
    for (Schedule steps = schedule(); const auto step = steps.next();) {
      const std::uint64_t count = step->number + 1;
      milestones_.wait(Stage::loaded, count);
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
          .data = address_of(step.factors[side], *work_->factors[side]),
          .stride = step.factors[side].stride,
          .is_transposed = work_->problem.factors[side].lies_by_depth == (side == 0)};
    };
    return {.rows = step.box.edges[0].count,
            .columns = step.box.edges[1].count,
            .depth = step.box.depth.count,
            .left = factor(0),
            .right = factor(1),
            .sums = address_of(step.sums, *work_->result),
            .sums_stride = step.sums.stride,
            .adds = step.adds};
  }

  std::optional<Conversion> conversion_of(const Step& step) {
    if (!step.output || !work_->problem.converts_sums) return std::nullopt;
    const auto& [patch, sums, result] = *step.output;
    return Conversion{.sums = address_of(sums, *work_->result),
                      .result = address_of(result, *work_->result),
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
      const Report report =
          result_shortcut_.is_open()
              ? result_shortcut_.move(Direction::write, patch, tile)
              : finish(work_->result->start_write(patch, tile, options_to_write(patch), *engine_));
      written_.add(report, start, *work_->result);
      milestones_.reach(Stage::stored, step->number + 1);
    }
    milestones_.reach(Stage::stored, all_steps);
  }

  [[nodiscard]] TransferOptions options_to_write(const Patch& patch) const {
    const std::uint64_t bytes = patch.lines.count * patch.run.count * work_->problem.result_size;
    TransferOptions options{.stream = idle_, .durable = bytes >= durable_bytes};
    const EngineOptions& defaults = engine_->options();
    // Each row has partial blocks at its ends, whose buffered writes would hold up the direct ones.
    const bool is_strided = patch.run.count < work_->result->line_length();
    if (is_strided && defaults.cache == Cache::automatic && defaults.route == Route::automatic) {
      options.cache = Cache::keep;
    }
    if (defaults.route == Route::pinned) options.route = Route::automatic;  // It only reads.
    return options;
  }

  void watch(const std::function<void(double)>& on_progress) {
    const auto& [left, right] = work_->problem.factors;
    const auto total = static_cast<double>(2 * left.edge * right.edge * work_->problem.depth);
    std::uint64_t operations = 0;
    auto told_at = Clock::now();
    const auto tell = [&] {
      if (!on_progress || Clock::now() - told_at < period) return;
      told_at = Clock::now();
      on_progress(static_cast<double>(operations) / total);
    };
    for (Schedule steps = schedule(); const auto step = steps.next(); tell()) {
      while (!milestones_.wait_for(Stage::started, step->number + 1, period)) tell();
      for (const auto start = Clock::now(); !processor_->is_done(step->number); tell()) {
        std::this_thread::sleep_for(base::polling_pause(start));
      }
      arithmetic_seconds_ += processor_->seconds_of(step->number);
      operations += step->box.operations();
      milestones_.reach(Stage::multiplied, step->number + 1);
    }
    while (!milestones_.wait_for(Stage::stored, all_steps, period)) tell();
    if (on_progress) on_progress(1);
  }

  const Work* work_;
  Processor* processor_;
  const Engine* engine_;
  Buffer workspace_;
  Stream idle_;  // For transfers to follow, in place of the default stream and the caller's work.
  const std::array<Shortcut, 2> factor_shortcuts_;
  const Shortcut result_shortcut_;
  Milestones milestones_;
  Meter read_;
  Meter written_;
  double arithmetic_seconds_ = 0;
};

}  // namespace

Tally run_pipeline(const Work& work, Processor& processor, const Engine& engine,
                   const std::function<void(double)>& on_progress) {
  return Pipeline{work, processor, engine}.run(on_progress);
}

}  // namespace headrace::compute::matmul
