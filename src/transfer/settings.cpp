#include "transfer/settings.hpp"

#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/size.hpp"

namespace headrace::transfer {
namespace {

// DMA is slow from smaller slots, which stay in a core's own cache. Larger ones fall out of the
// shared cache of most CPUs.
constexpr std::size_t best_task_size = 2 * base::mib;
constexpr std::size_t smallest_task_size = 128 * base::kib;
constexpr unsigned most_default_threads = 16;
constexpr std::size_t most_network_threads = 32;
constexpr std::size_t most_queued_slots = 256;

/// A thread needs 3.3 times a task's size, or 3.5 with alignment and the queue's flags. Only half
/// of the limit is for the threads, of which the caller is one.
constexpr std::size_t limit_per_task_byte(unsigned threads) {
  return std::size_t{7} * (threads + 1);
}

Error refusal(std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "make an engine",
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

}  // namespace

std::size_t staging_limit_for(std::size_t task_size, unsigned threads) noexcept {
  return task_size * limit_per_task_byte(threads);
}

Budget divide_budget(const EngineOptions& options, unsigned usable_cpus) {
  if (options.threads > EngineOptions::max_threads) {
    throw refusal(fmt::format("{} threads are too many", options.threads),
                  fmt::format("Use at most {}", EngineOptions::max_threads));
  }
  const auto needed = [](unsigned count) { return staging_limit_for(smallest_task_size, count); };
  unsigned threads = options.threads;
  if (threads == 0) {
    threads = std::clamp(usable_cpus, 1U, most_default_threads);
    while (threads > 1 && options.staging_limit < needed(threads)) --threads;
  }
  if (options.staging_limit < needed(threads)) {
    throw refusal(fmt::format("a staging limit of {} bytes is too small for {} thread{}",
                              options.staging_limit, threads, threads == 1 ? "" : "s"),
                  fmt::format("Allow at least {} bytes", needed(threads)));
  }
  const std::size_t task_size =
      std::bit_floor(std::min({best_task_size, options.staging_limit / limit_per_task_byte(threads),
                               Budget::device_limit / (threads + 1)}));
  // A network worker has two slots and their kernel arguments, and so has the caller.
  const std::size_t network_shares = options.staging_limit / 2 / (task_size / 4 * 9);
  // With a worker on each of 16 CPUs, a caller's kernel launches took half as long again.
  const unsigned unspared_cpus = options.threads == 0 ? usable_cpus - (usable_cpus / 8) : threads;
  return {
      .threads = threads,
      .threads_beside_caller = std::clamp(unspared_cpus, 1U, threads),
      .network_threads = static_cast<unsigned>(std::min(most_network_threads, network_shares - 1)),
      .task_size = task_size,
      .queued_slots = std::min(most_queued_slots, options.staging_limit / 2 / task_size)};
}

}  // namespace headrace::transfer
