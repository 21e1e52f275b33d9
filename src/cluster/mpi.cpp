#include <mpi.h>

#include <array>
#include <limits>
#include <thread>
#include <utility>

#include <fmt/core.h>

#include <headrace/mpi.hpp>

#include "base/clock.hpp"

namespace headrace {
namespace {

Error failure(ErrorCode code, std::string cause, std::string hint = {}) {
  return Error{{.code = code,
                .operation = "reach the other ranks",
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

void check(int result) {
  if (result == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  throw failure(ErrorCode::io, fmt::format("MPI says {}", text.data()));
}

bool is_running() noexcept {
  int has_started = 0;
  int has_ended = 0;
  MPI_Initialized(&has_started);
  MPI_Finalized(&has_ended);
  return has_started != 0 && has_ended == 0;
}

/// MPI's own wait spins, which would take a CPU from the reads and the arithmetic of a late rank.
void await(MPI_Request& request) {
  for (const auto start = base::Clock::now();;) {
    int is_done = 0;
    check(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE));
    if (is_done != 0) return;
    std::this_thread::sleep_for(base::polling_pause(start));
  }
}

class MpiRanks final : public Ranks {
 public:
  explicit MpiRanks(MPI_Comm original) {
    check(MPI_Comm_rank(original, &rank_));
    check(MPI_Comm_size(original, &size_));
    check(MPI_Comm_dup(original, &communicator_));
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
  }

  ~MpiRanks() override {
    if (is_running()) MPI_Comm_free(&communicator_);
  }

  [[nodiscard]] std::size_t rank() const override { return static_cast<std::size_t>(rank_); }
  [[nodiscard]] std::size_t size() const override { return static_cast<std::size_t>(size_); }
  [[nodiscard]] Device device() const override { return Device::host(); }

  std::vector<std::string> all_gather(std::string_view message) override {
    const std::uint64_t own_size = message.size();
    std::vector<std::uint64_t> sizes(size());
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Iallgather(&own_size, 1, MPI_UINT64_T, sizes.data(), 1, MPI_UINT64_T, communicator_,
                         &request));
    await(request);

    std::string joined;
    for (std::size_t r = 0; r < size(); ++r) {
      r == rank() ? joined.append(message) : joined.append(sizes[r], '\0');
    }
    share(std::as_writable_bytes(std::span{joined}), sizes);
    std::vector<std::string> messages;
    std::size_t start = 0;
    for (const std::uint64_t length : sizes) {
      messages.push_back(joined.substr(std::exchange(start, start + length), length));
    }
    return messages;
  }

  void share(std::span<std::byte> memory, std::span<const std::uint64_t> sizes) override {
    if (memory.size() > std::numeric_limits<int>::max()) {
      throw failure(ErrorCode::unsupported,
                    fmt::format("MPI cannot share {} bytes at once", memory.size()));
    }
    std::vector<int> counts;
    std::vector<int> starts;
    for (const std::uint64_t length : sizes) {
      starts.push_back(starts.empty() ? 0 : starts.back() + counts.back());
      counts.push_back(static_cast<int>(length));
    }
    check(MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, memory.data(), counts.data(),
                         starts.data(), MPI_BYTE, communicator_));
  }

 private:
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace

std::unique_ptr<Ranks> mpi_ranks(int communicator) {
  if (!is_running()) {
    throw failure(ErrorCode::invalid_argument, "MPI is not running", "Call MPI_Init_thread first");
  }
  return std::make_unique<MpiRanks>(MPI_Comm_f2c(communicator));
}

}  // namespace headrace
