#include "compute/matmul/spread.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

#include "base/thread.hpp"
#include "compute/matmul/milestones.hpp"

namespace headrace::compute::matmul {
namespace {

constexpr std::chrono::milliseconds progress_period{50};

/// Makes a matrix start that much later. Its lines keep their stride.
void skip(StoredMatrix& matrix, std::uint64_t elements) {
  const std::uint64_t bytes = elements * (bits_of(matrix.dtype) / 8);
  matrix.offset += bytes;
  if (!matrix.memory.empty()) matrix.memory = matrix.memory.subspan(bytes);
}

}  // namespace

std::size_t side_to_cut(const Problem& problem) noexcept {
  return problem.factors[1].edge > problem.factors[0].edge ? 1 : 0;
}

std::vector<Interval> bands_of(std::uint64_t edge, std::size_t devices) {
  const std::uint64_t count = std::min<std::uint64_t>(edge, devices);
  std::vector<Interval> bands;
  for (std::uint64_t i = 0, first = 0; i < count; ++i, first = bands.back().end()) {
    bands.push_back({first, (edge / count) + (i < edge % count ? 1 : 0)});
  }
  return bands;
}

Share::Share(const Work& whole, Interval band, Device device, Types types, bool tf32)
    : work_{whole}, processor_{device, types, tf32} {
  Problem& problem = work_.problem;
  const std::size_t side = side_to_cut(problem);
  Problem::Factor& cut = problem.factors[side];
  if (band.count == cut.edge) return;

  factor_ = *whole.factors[side];
  skip(factor_, band.first * (cut.lies_by_depth ? 1 : problem.depth));
  results_before_ = band.first * (side == 0 ? problem.factors[1].edge : 1);
  work_.factors[side] = &factor_;
  cut.edge = band.count;
  // The schedule takes what is used in place for dense, which a part of each line is not.
  if (cut.lies_by_depth && problem.depth > 1) cut.is_in_place = false;
  if (side == 1 && problem.factors[0].edge > 1) problem.is_result_in_place = false;
}

void Share::aim_at(const StoredMatrix& result) {
  result_ = result;
  skip(result_, results_before_);
  work_.result = &result_;
}

std::vector<Tally> run_shares(std::span<const std::unique_ptr<Share>> shares, const Engine& engine,
                              const std::function<void(double)>& on_progress) {
  if (shares.size() == 1) {
    return {run_pipeline(shares[0]->work(), shares[0]->processor(), engine, on_progress)};
  }
  std::vector<Tally> tallies(shares.size());
  std::vector<std::atomic<double>> progress(shares.size());
  Milestones milestones;  // Its steps are whole shares.
  std::mutex mutex;
  std::uint64_t ended = 0;
  const auto run = [&](std::size_t i) {
    try {
      tallies[i] =
          run_pipeline(shares[i]->work(), shares[i]->processor(), engine, [&](double done) {
            progress[i] = done;
            milestones.check();
          });
      const std::scoped_lock lock{mutex};
      milestones.reach(Stage::stored, ++ended);
    } catch (...) {
      milestones.fail(std::current_exception());
    }
  };

  std::vector<std::thread> threads;
  threads.reserve(shares.size());
  try {
    for (std::size_t i = 0; i < shares.size(); ++i) {
      threads.push_back(base::start_thread("headrace-matmul", [&run, i] { run(i); }));
    }
    for (bool is_done = false; !is_done;) {
      is_done = milestones.wait_for(Stage::stored, shares.size(), progress_period);
      double sum = 0;
      for (const std::atomic<double>& done : progress) sum += done;
      if (on_progress) on_progress(sum / static_cast<double>(shares.size()));
    }
  } catch (...) {
    milestones.fail(std::current_exception());
  }
  for (std::thread& thread : threads) thread.join();
  milestones.check();
  return tallies;
}

}  // namespace headrace::compute::matmul
