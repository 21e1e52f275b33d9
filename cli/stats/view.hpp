#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/clock.hpp"
#include "stats/nvidia_fs.hpp"
#include "stats/processes.hpp"

namespace headrace::cli {

/// All counters at one moment.
struct Sample {
  base::Clock::time_point time;
  monitor::Census census;
  std::optional<monitor::NvidiaFs> nvidia_fs;

  [[nodiscard]] std::vector<std::string> notes() const;
};

/// The lines of the table. With an `earlier` sample, speeds and latencies are of the time between.
[[nodiscard]] std::vector<std::string> stats_table(const Sample& now,
                                                   const std::optional<Sample>& earlier);

/// Standard output. On a terminal each frame takes the place of the one before.
class Screen {
 public:
  explicit Screen(bool redraws) : redraws_{redraws} {}

  void show(std::span<const std::string> lines);

 private:
  bool redraws_;
  std::size_t lines_shown_ = 0;
};

}  // namespace headrace::cli
