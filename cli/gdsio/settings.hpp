#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <headrace/error.hpp>

#include "bench/sweep.hpp"
#include "bench/trial.hpp"

// What NVIDIA's gdsio can be told, by flags or by a job file.
namespace headrace::cli::gdsio {

using bench::Operation;
using bench::RequestSizes;

/// -x, in its order.
enum class TransferType {
  gds,
  host_only,
  through_host,
  managed,
  page_cache,
  stream,
  batch,
  stream_batch
};

/// -m, in its order.
enum class Memory { device, virtual_device, pinned, heap, anonymous };

[[nodiscard]] constexpr bool is_batched(TransferType type) noexcept {
  return type >= TransferType::batch;
}

[[nodiscard]] constexpr bool uses_cufile(TransferType type) noexcept {
  return type == TransferType::gds || type >= TransferType::stream;
}

struct Job {
  std::string path{};
  bool is_folder = false;  ///< With a file for each thread.
  std::optional<int> gpu{};
  std::optional<unsigned> numa_node{};
  std::optional<unsigned> threads{};  ///< With -x 6 and 7, the entries of a batch.
  std::optional<std::uint64_t> offset{};
  std::optional<std::uint64_t> length{};  ///< From its offset, unlike `RunSettings::size`.
};

struct RunSettings {
  static constexpr unsigned max_threads = 4096;

  std::vector<Job> jobs{};
  TransferType type = TransferType::gds;
  Memory memory = Memory::device;
  Operation operation = Operation::read;
  RequestSizes request_sizes{std::uint64_t{1} << 20};
  std::uint64_t offset = 0;
  std::optional<std::uint64_t> size{};  ///< Where the data ends in each file.
  unsigned seconds = 0;                 ///< 0 for one pass.
  std::uint64_t seed = 0;
  std::uint64_t alignment = 0;
  std::optional<unsigned> read_percent{};
  std::optional<unsigned> batch_size{};
  bool verifies = false;
  bool is_unaligned = false;
  bool fills_randomly = false;
  bool refills = false;
  bool skips_registration = false;
  bool enables_peers = false;
  bool is_buffered = false;
  bool prints_jobs = false;
  /// The labels of the types that use cuFile claim GPUDirect Storage, so a probe must prove it.
  /// With this, they run however cuFile can, under other labels.
  bool allows_compat = false;

  [[nodiscard]] unsigned threads_of(const Job& job) const {
    return job.threads.value_or(batch_size.value_or(1));
  }

  [[nodiscard]] bool uses_o_direct() const {
    return !is_buffered && type != TransferType::page_cache;
  }
};

/// gdsio exits with 1 for a size that it cannot read and a file that it cannot open, and with 255
/// for all other errors. This marks the former.
class BadSizeOrFile : public Error {
 public:
  explicit BadSizeOrFile(ErrorDetails details) : Error{std::move(details)} {}
};

/// Reads gdsio's flags as getopt does, so "-w4" and "-VJ" work. The first -d, -n and -w belong to
/// the first -f or -D, and so on. Throws `invalid_argument`, naming the flag.
[[nodiscard]] RunSettings parse_flags(std::vector<std::string> arguments);

/// Reads a job file or a pipe of up to 1 MiB: a [global] section, and one for each job. $NAME and
/// ${NAME} come from the environment. Throws `invalid_argument`, naming the line.
[[nodiscard]] RunSettings read_job_file(const std::string& path);

/// Runs consistent settings. Returns gdsio's result line, and with -J its statistics for each
/// job. A write creates or grows its files, and never shrinks one.
[[nodiscard]] std::string run(const RunSettings& settings);

}  // namespace headrace::cli::gdsio
