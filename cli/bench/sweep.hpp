#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include <headrace/options.hpp>

// Which workloads `bench` runs. All pure.
namespace headrace::cli::bench {

enum class Operation { read, write, random_read, random_write };

/// Cold data starts on the disk, or must end there. Warm data is in the page cache.
enum class CacheState { cold, warm };

[[nodiscard]] constexpr bool writes(Operation operation) noexcept {
  return operation == Operation::write || operation == Operation::random_write;
}

[[nodiscard]] constexpr bool is_random(Operation operation) noexcept {
  return operation == Operation::random_read || operation == Operation::random_write;
}

// The names that fio and gdsio use, in the order of the enumerators.
inline constexpr std::array operation_names{"read", "write", "randread", "randwrite"};
inline constexpr std::array state_names{"cold", "warm"};

[[nodiscard]] constexpr const char* name_of(Operation operation) noexcept {
  return operation_names[static_cast<std::size_t>(operation)];
}

[[nodiscard]] constexpr const char* name_of(CacheState state) noexcept {
  return state_names[static_cast<std::size_t>(state)];
}

struct Workload {
  Operation operation{};
  CacheState state{};
  std::uint64_t request_size = 0;
  unsigned threads = 0;  ///< For each file.
  Route route{};

  friend bool operator==(const Workload&, const Workload&) = default;
};

/// The values to combine. An empty list takes its default.
struct Sweep {
  std::vector<Operation> operations{};
  std::vector<CacheState> states{};
  std::vector<std::uint64_t> request_sizes{};
  std::vector<unsigned> threads{};
  std::vector<Route> routes{};

  /// The most workloads in one sweep.
  static constexpr std::size_t limit = 2000;
};

/// What the defaults depend on.
struct SweepContext {
  std::uint64_t file_size = 0;
  unsigned cpus = 1;
  bool may_write = true;
  bool has_disk = true;
};

/// Each combination once, except those that contradict themselves, such as a warm read by GDS.
/// The route varies fastest. Throws `invalid_argument` if there are none, or too many.
[[nodiscard]] std::vector<Workload> expand(const Sweep& sweep, const SweepContext& context);

}  // namespace headrace::cli::bench
