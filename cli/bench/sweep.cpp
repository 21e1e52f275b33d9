#include "bench/sweep.hpp"

#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/size.hpp"
#include "storage/local/blocks.hpp"

namespace headrace::cli::bench {
namespace {

// A disk needs this many requests in flight however few CPUs there are.
constexpr unsigned most_default_threads = 16;

Error refusal(std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "run this benchmark",
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

template <typename Value>
std::vector<Value> given_or(const std::vector<Value>& given, std::vector<Value> otherwise) {
  return given.empty() ? std::move(otherwise) : given;
}

std::uint64_t default_request_size(Operation operation, std::uint64_t share) {
  if (is_random(operation)) return storage::block_size;
  return std::clamp<std::uint64_t>(std::bit_floor(share), storage::block_size, 16 * base::mib);
}

bool makes_sense(const Workload& workload) {
  if (workload.route == Route::pinned) {
    return workload.state == CacheState::warm && !writes(workload.operation);
  }
  return workload.state == CacheState::cold ||
         (workload.route != Route::gds && workload.route != Route::cufile_compat);
}

void add_new(const Workload& workload, std::vector<Workload>& workloads) {
  if (!makes_sense(workload) || std::ranges::count(workloads, workload) > 0) return;
  if (workloads.size() == Sweep::limit) {
    throw refusal(fmt::format("the lists combine to more than {} workloads", Sweep::limit),
                  "Give shorter lists");
  }
  workloads.push_back(workload);
}

}  // namespace

std::vector<Workload> expand(const Sweep& sweep, const SweepContext& context) {
  std::vector operations{Operation::read, Operation::random_read};
  if (context.may_write) operations.push_back(Operation::write);
  std::vector states{CacheState::cold, CacheState::warm};
  if (!context.has_disk) states = {CacheState::warm};

  std::vector<Workload> workloads;
  for (const Operation operation : given_or(sweep.operations, operations)) {
    for (const CacheState state : given_or(sweep.states, states)) {
      const unsigned usual = state == CacheState::cold
                                 ? most_default_threads
                                 : std::min(context.cpus, most_default_threads);
      const std::vector thread_counts = given_or(sweep.threads, {usual});
      const std::uint64_t share = context.file_size / std::ranges::max(thread_counts);
      for (const std::uint64_t size :
           given_or(sweep.request_sizes, {default_request_size(operation, share)})) {
        for (const unsigned threads : thread_counts) {
          for (const Route route : given_or(sweep.routes, {Route::automatic})) {
            add_new({operation, state, size, threads, route}, workloads);
          }
        }
      }
    }
  }
  if (!workloads.empty()) return workloads;
  throw refusal("the chosen routes apply to none of the chosen workloads",
                "The route pinned is for warm reads. gds and cufile-compat are for cold data, "
                "which needs a disk");
}

}  // namespace headrace::cli::bench
