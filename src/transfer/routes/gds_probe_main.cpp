// The child process of `probe_gds`. Usage: headrace-gds-probe LIBCUFILE DEVICE read|write
// The file comes on the input descriptor of `run_child`, and the verdict goes to its output.

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>

#include "base/child_process.hpp"
#include "base/shared_library.hpp"
#include "cuda/context.hpp"
#include "cuda/cufile.hpp"
#include "storage/blocks.hpp"
#include "transfer/routes/gds_probe.hpp"

namespace headrace::transfer {
namespace {

struct Tally {
  std::uint64_t direct = 0;
  std::uint64_t through_host = 0;
  std::uint64_t direct_batches = 0;
  std::uint64_t other_batches = 0;
};

Tally take_tally() {
  // With room to spare, in case a newer library fills a larger struct.
  const auto statistics = std::make_unique<std::array<CUfileStatsLevel3_t, 4>>();
  cuda::check(cuda::cufile().statistics(statistics->data()), "read cuFile's statistics");
  const CUfileStatsLevel1_t& all = statistics->front().detailed.basic;
  Tally tally{.direct_batches = all.batch_nvfs_submit_ops.ok + all.batch_p2p_submit_ops.ok,
              .other_batches = all.batch_posix_enqueued_ops.ok + all.batch_mixed_io_submit_ops.ok};
  for (const CUfilePerGpuStats_t& gpu : statistics->front().per_gpu_stats) {
    tally.direct += gpu.n_nvfs_reads + gpu.n_p2p_reads + gpu.n_nvfs_writes + gpu.n_p2p_writes;
    tally.through_host += gpu.n_posix_reads + gpu.n_posix_writes;
  }
  return tally;
}

std::size_t size_to_try(CUfileOpcode_t way) {
  struct stat status{};
  if (way == CUFILE_WRITE || ::fstat(base::child_input, &status) != 0) return base::mib;
  const auto size = static_cast<std::uint64_t>(status.st_size);
  return std::min(base::mib, base::align_down(size, storage::block_size));
}

bool are_batches_direct(const cuda::CuFileHandle& file, CUfileOpcode_t way, Buffer& memory) try {
  const std::array ranges{cuda::CuFileRange{0, memory.data(), 0, storage::block_size}};
  file.move_batched(way, ranges);
  const Tally tally = take_tally();
  return tally.direct_batches > 0 && tally.other_batches == 0 && tally.through_host == 0;
} catch (const Error&) {
  return false;
}

/// Leaves without cleaning up: with statistics on, cuFile has crashed at exit.
[[noreturn]] void conclude(const std::string& verdict) {
  ::_exit(::write(base::child_output, verdict.data(), verdict.size()) < 0 ? 1 : 0);
}

[[noreturn]] void probe(const char* library, Device device, CUfileOpcode_t way) {
  const cuda::ContextScope scope{device};
  const base::SharedLibrary same_as_parents{library};
  const cuda::CuFileTable& api = cuda::cufile();
  if (api.statistics == nullptr || api.statistics_level == nullptr ||
      api.statistics_start == nullptr) {
    conclude("cuFile before 1.15 cannot show which way a transfer went");
  }
  const cuda::CuFileHandle file{device, base::Descriptor{base::child_input}, ""};
  cuda::check(api.statistics_level(3), "turn on cuFile's statistics");
  cuda::check(api.statistics_start(), "turn on cuFile's statistics");

  Buffer memory{size_to_try(way), device};
  fill(memory, 0);
  file.move(way, {0, memory.data(), 0, memory.size()});
  const Tally tally = take_tally();
  if (tally.through_host > 0)
    conclude("cuFile falls back to compat mode here, through host memory");
  if (tally.direct == 0) conclude("cuFile's statistics show no direct transfer");
  conclude(are_batches_direct(file, way, memory) ? probe_says_direct_with_batches
                                                 : probe_says_direct);
}

}  // namespace
}  // namespace headrace::transfer

int main(int argc, char** argv) try {
  if (argc != 4) return 2;
  headrace::transfer::probe(argv[1], headrace::Device::parse(argv[2]),
                            std::string_view{argv[3]} == "read" ? CUFILE_READ : CUFILE_WRITE);
} catch (const headrace::Error& error) {
  headrace::transfer::conclude(
      fmt::format("cannot {}: {}", error.details().operation, error.details().cause));
}
