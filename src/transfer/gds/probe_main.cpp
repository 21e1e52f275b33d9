// The child process of `probe_gds`. Usage: headrace-gds-probe LIBCUFILE DEVICE read|write
// The file comes on the input descriptor of `run_child`, and the verdict goes to its output.

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <vector>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>

#include "base/child_process.hpp"
#include "base/shared_library.hpp"
#include "cuda/context.hpp"
#include "cuda/cufile.hpp"
#include "storage/local/blocks.hpp"
#include "transfer/gds/probe.hpp"

namespace headrace::transfer {
namespace {

/// Leaves without cleaning up: with statistics on, cuFile has crashed at exit.
[[noreturn]] void conclude(const std::string& verdict) {
  ::_exit(::write(base::child_output, verdict.data(), verdict.size()) < 0 ? 1 : 0);
}

cuda::CuFileRequests count_requests(Device device) {
  int version = 0;
  cuda::check(cuda::cufile().version(&version), "ask for cuFile's version");
  std::vector<std::byte> statistics(cuda::cufile_statistics_size);
  cuda::check(cuda::cufile().statistics(reinterpret_cast<CUfileStatsLevel3_t*>(statistics.data())),
              "read cuFile's statistics");
  const auto requests = cuda::count_requests(statistics, version, cuda::uuids(device));
  if (!requests) {
    conclude(
        fmt::format("the statistics of cuFile {}.{} have an unknown layout, so they prove nothing",
                    version / 1000, version % 1000 / 10));
  }
  return *requests;
}

std::size_t size_to_try(CUfileOpcode_t way) {
  struct stat status{};
  if (way == CUFILE_WRITE || ::fstat(base::child_input, &status) != 0) return base::mib;
  const auto size = static_cast<std::uint64_t>(status.st_size);
  return std::min(base::mib, base::align_down(size, storage::block_size));
}

void move_once(const cuda::CuFileHandle& file, CUfileOpcode_t way, Buffer& memory) {
  fill(memory, 0);
  file.move(way, {0, memory.data(), 0, memory.size()});
}

bool moves_a_batch(const cuda::CuFileHandle& file, CUfileOpcode_t way, Buffer& memory) try {
  const std::array ranges{cuda::CuFileRange{0, memory.data(), 0, storage::block_size}};
  file.move_batched(way, ranges);
  return true;
} catch (const Error&) {
  return false;
}

[[noreturn]] void prove_by_statistics(Device device, CUfileOpcode_t way, Buffer& memory) {
  const cuda::CuFileHandle file{device, base::Descriptor{base::child_input}, ""};
  cuda::check(cuda::cufile().statistics_level(3), "turn on cuFile's statistics");
  cuda::check(cuda::cufile().statistics_start(), "turn on cuFile's statistics");
  move_once(file, way, memory);
  const cuda::CuFileRequests requests = count_requests(device);
  if (requests.through_host > 0) {
    conclude("cuFile falls back to compat mode here, through host memory");
  }
  if (requests.direct == 0) conclude("cuFile's statistics show no direct transfer");

  if (!moves_a_batch(file, way, memory)) conclude(probe_says_direct);
  const cuda::CuFileRequests later = count_requests(device);
  const bool is_direct =
      later.direct_batches > 0 && later.other_batches == 0 && later.through_host == 0;
  conclude(is_direct ? probe_says_direct_with_batches : probe_says_direct);
}

/// With compat mode forbidden, a transfer is direct or it fails. A batch proves nothing here, since
/// `move_batched` finishes a failed one by single calls.
[[noreturn]] void prove_by_success(Device device, CUfileOpcode_t way, Buffer& memory) try {
  const auto session = cuda::CuFileSession::open(device);
  // A setting that forces compat mode wins over the variable that forbids it.
  CUfileDrvProps_t properties{};
  cuda::check(cuda::cufile().properties(&properties), "read cuFile's settings");
  if ((properties.nvfs.dcontrolflags & (1U << CU_FILE_ALLOW_COMPAT_MODE)) != 0) {
    conclude("cuFile's settings force compat mode, through host memory");
  }
  const cuda::CuFileHandle file{device, base::Descriptor{base::child_input}, ""};
  move_once(file, way, memory);
  conclude(probe_says_direct);
} catch (const Error& error) {
  conclude(fmt::format("without its compat mode, cuFile fails here: {}", error.details().cause));
}

[[noreturn]] void probe(const char* library, Device device, CUfileOpcode_t way) {
  const base::SharedLibrary same_as_parents{library};
  const cuda::CuFileTable& api = cuda::cufile();
  const bool has_statistics = api.statistics != nullptr && api.statistics_level != nullptr &&
                              api.statistics_start != nullptr && api.version != nullptr;
  if (!has_statistics) ::setenv("CUFILE_ALLOW_COMPAT_MODE", "false", 1);

  const cuda::ContextScope scope{device};
  Buffer memory{size_to_try(way), device};
  if (has_statistics) prove_by_statistics(device, way, memory);
  prove_by_success(device, way, memory);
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
