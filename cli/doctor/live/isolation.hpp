#pragma once

#include <chrono>
#include <functional>
#include <string_view>

#include "doctor/facts/observations.hpp"
#include "doctor/live/signal_hold.hpp"

namespace headrace::diagnose {

/// Hands one observation to the parent at once. Threads may share it.
using Tell = std::function<void(std::string_view key, std::string_view value)>;

/// Runs `work` in a forked child, since drivers hang and crash on the very machines that need a
/// doctor. What it tells before its end is kept, and a bad end is `child.failure`. The child and
/// its own children are killed at `time_limit`, or when `hold` has a signal. The caller must have
/// one thread, and must not have started CUDA.
void run_isolated(const std::function<void(const Tell&)>& work, std::chrono::seconds time_limit,
                  const SignalHold& hold, Observations& observed);

}  // namespace headrace::diagnose
