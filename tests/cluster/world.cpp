#include "cluster/world.hpp"

#include <mpi.h>

#include <memory>
#include <thread>

#include <headrace/mpi.hpp>

#include "base/clock.hpp"

namespace headrace {

Ranks& world() {
  static const std::unique_ptr<Ranks> ranks = mpi_ranks(MPI_Comm_c2f(MPI_COMM_WORLD));
  return *ranks;
}

std::uint64_t sum_over_ranks(std::uint64_t own) {
  std::uint64_t sum = 0;
  for (const std::string& each : world().all_gather(std::to_string(own))) sum += std::stoull(each);
  return sum;
}

std::optional<ErrorCode> common_outcome(const std::function<void()>& action) {
  std::optional<ErrorCode> code;
  try {
    action();
  } catch (const Error& error) {
    code = error.code();
  }
  const std::string_view own = code ? to_string(*code) : "success";
  for (const std::string& each : world().all_gather(own)) EXPECT_EQ(each, own);
  return code;
}

std::uint64_t bytes_read(const Engine& engine) {
  std::uint64_t bytes = 0;
  for (const Counters& counters : engine.counters()) {
    if (counters.direction == Direction::read) bytes += counters.bytes;
  }
  return bytes;
}

bool eventually(const std::function<bool()>& condition) {
  const auto start = base::Clock::now();
  while (!condition() && base::seconds_since(start) < 20) {
    std::this_thread::sleep_for(base::polling_pause(start));
  }
  return condition();
}

void Detour::share(std::span<std::byte> memory, std::span<const std::uint64_t> sizes) {
  EXPECT_EQ(locate(memory.data()).kind == MemoryKind::device, !device_.is_host());
  on_share_();
  Bytes on_host = download(memory);
  world().share(on_host, sizes);
  copy(memory, on_host);
}

}  // namespace headrace

int main(int argc, char** argv) {
  using namespace headrace;
  testing::InitGoogleTest(&argc, argv);
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "MPI is not running",
                         [] { std::ignore = mpi_ranks(0); }));
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
