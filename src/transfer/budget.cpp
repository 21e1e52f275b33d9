#include "transfer/budget.hpp"

#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/size.hpp"

namespace headrace::transfer {
namespace {

// DMA is slow from smaller slots, which stay in a core's own cache. Larger ones fall out of the
// shared cache of most CPUs.
constexpr std::size_t best_chunk_size = 2 * base::mib;
constexpr std::size_t smallest_chunk_size = 128 * base::kib;
constexpr unsigned most_default_threads = 16;
constexpr std::size_t most_network_threads = 32;
constexpr std::size_t most_queued_slots = 256;

/// A share is 3.25 chunks. The rest of the 3.5 is for alignment and for the queue's flags.
constexpr std::size_t limit_per_chunk_byte(unsigned threads) {
  return std::size_t{7} * (threads + 1);
}

/// A worker's is then 5.25 chunks. With the caller's, alignment and the flags take 4.
constexpr std::size_t doubled_shares(unsigned threads, std::size_t chunk_size) {
  return (chunk_size / 4 * 21 * threads) + (4 * chunk_size);
}

Error refusal(std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "make an engine",
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

/// Each copy stops the link for 2.7 microseconds, so slots of twice the size gain 3%. Where they
/// outgrow the cache they lose a quarter instead. Few workers never fill the link anyway.
bool doubling_pays(unsigned threads, std::size_t chunk_size, std::uint64_t cache_size) {
  return threads >= 8 && chunk_size == best_chunk_size &&
         4 * chunk_size * threads <= cache_size / 2;
}

/// One thread pins as fast as 5.5 stage beside it. Seven are faster by staging it all, and so are
/// five if the limit cuts their share.
std::size_t side_size_for(unsigned threads, std::size_t chunk_size, std::size_t staging_limit) {
  const std::size_t helpers = threads - 1;
  const std::size_t in_step = Budget::pinned_run_size * 2 * helpers / ((2 * helpers) + 11);
  const std::size_t room = (staging_limit - (chunk_size * limit_per_chunk_byte(threads))) / 4;
  if (threads >= 7 || (threads >= 5 && room < in_step)) return 0;
  return base::align_down(std::min(in_step, room), chunk_size);
}

}  // namespace

Budget divide_budget(const EngineOptions& options, unsigned usable_cpus, std::uint64_t cache_size) {
  if (options.threads > EngineOptions::max_threads) {
    throw refusal(fmt::format("{} threads are too many", options.threads),
                  fmt::format("Use at most {}", EngineOptions::max_threads));
  }
  const auto needed = [](unsigned count) {
    return smallest_chunk_size * limit_per_chunk_byte(count);
  };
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
  const std::size_t chunk_size = std::bit_floor(
      std::min({best_chunk_size, options.staging_limit / limit_per_chunk_byte(threads),
                Budget::device_limit / (threads + 1)}));
  const bool doubles = doubling_pays(threads, chunk_size, cache_size);
  const std::size_t half = options.staging_limit / 2;
  const std::size_t queues_part =
      doubles ? std::min(half, options.staging_limit - doubled_shares(threads, chunk_size)) : half;
  const std::size_t queued_slots = std::min(most_queued_slots, queues_part / chunk_size);
  const std::size_t undiminished = std::min(most_queued_slots, half / chunk_size);
  // Each has two slots and their mailboxes, and so has the caller.
  const std::size_t network_shares = options.staging_limit / 2 / (chunk_size / 4 * 9);
  // With a worker on each of 16 CPUs, a caller's kernel launches took half as long again.
  const unsigned unspared_cpus = options.threads == 0 ? usable_cpus - (usable_cpus / 8) : threads;
  return {
      .threads = threads,
      .threads_beside_caller = std::clamp(unspared_cpus, 1U, threads),
      .network_threads = static_cast<unsigned>(std::min(most_network_threads, network_shares - 1)),
      .chunk_size = chunk_size,
      .slot_size = doubles ? 2 * chunk_size : chunk_size,
      .side_size = side_size_for(threads, chunk_size, options.staging_limit),
      .queued_slots = queued_slots,
      .lone_streams_slots = std::min(undiminished / 2, queued_slots / 5 * 4)};
}

}  // namespace headrace::transfer
