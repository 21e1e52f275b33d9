#include "cluster/exchange.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

#include <headrace/buffer.hpp>

#include "base/size.hpp"
#include "cluster/division.hpp"
#include "cuda/allocation.hpp"
#include "cuda/ordering.hpp"

namespace headrace::cluster {
namespace {

/// The most bytes that all ranks together send in a round.
constexpr std::uint64_t most_per_round = 64 * base::mib;

/// A place in one rank's runs.
class Cursor {
 public:
  explicit Cursor(std::span<const Run> runs) : runs_{runs} {}

  /// Pairs the next bytes of the runs with those of `staged`.
  template <typename Move>
  void advance(std::span<std::byte> staged, const Move& move) {
    while (!staged.empty()) {
      const Run& run = runs_.front();
      const std::uint64_t size = std::min(staged.size(), run.size - done_);
      if (run.memory != nullptr) move(std::span{run.memory + done_, size}, staged.first(size));
      staged = staged.subspan(size);
      done_ += size;
      if (done_ < run.size) continue;
      runs_ = runs_.subspan(1);
      done_ = 0;
    }
  }

 private:
  std::span<const Run> runs_;
  std::uint64_t done_ = 0;
};

/// Memory for one round, and the stream that packs and unpacks it.
class RoundBuffer {
 public:
  RoundBuffer(std::uint64_t size, Device transport, Device gpu)
      : stream_{gpu.is_host() ? transport : gpu},
        memory_{transport.is_host() && !gpu.is_host()
                    ? Buffer{size, gpu, {.kind = MemoryKind::pinned}}
                    : Buffer{size, transport}} {}
  RoundBuffer(const RoundBuffer&) = delete;
  RoundBuffer& operator=(const RoundBuffer&) = delete;
  ~RoundBuffer() {
    if (!stream_.device().is_host()) cuda::quiesce(stream_);
  }

  [[nodiscard]] std::span<std::byte> memory() noexcept { return memory_; }
  void synchronize() const { stream_.synchronize(); }

  /// Waits for the copies, and so also for the buffer's last unpacking.
  void pack(Cursor& cursor, std::span<std::byte> part) const {
    cursor.advance(part,
                   [&](auto run, auto staged) { headrace::copy(staged, run, stream_.view()); });
    synchronize();
  }

  void unpack(Cursor& cursor, std::span<std::byte> part) const {
    cursor.advance(part,
                   [&](auto run, auto staged) { headrace::copy(run, staged, stream_.view()); });
  }

 private:
  Stream stream_;
  Buffer memory_;
};

std::uint64_t size_of(const Runs& runs) {
  return std::transform_reduce(runs.begin(), runs.end(), std::uint64_t{0}, std::plus{},
                               [](const Run& run) { return run.size; });
}

}  // namespace

void exchange(Agreement& agreement, std::span<const Runs> by_rank, Device gpu,
              const std::function<void(std::uint64_t)>& prepare) {
  Ranks& ranks = agreement.ranks();
  const std::size_t self = ranks.rank();
  std::vector<Cursor> cursors(by_rank.begin(), by_rank.end());
  std::vector<std::uint64_t> totals(by_rank.size());
  std::ranges::transform(by_rank, totals.begin(), size_of);
  const std::uint64_t longest = std::ranges::max(totals);
  const std::uint64_t step = step_for(longest, base::divide_up(most_per_round, ranks.size()));

  std::array<std::optional<RoundBuffer>, 2> buffers;
  std::vector<std::uint64_t> sizes(ranks.size());
  std::vector<std::uint64_t> starts(ranks.size());
  for (std::uint64_t done = 0; done < longest; done += step) {
    std::ranges::transform(totals, sizes.begin(), [&](std::uint64_t total) {
      return std::min(step, total - std::min(total, done));
    });
    std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), std::uint64_t{0});
    const std::uint64_t size = starts.back() + sizes.back();  // No later round is larger.
    std::optional<RoundBuffer>& buffer = buffers[done / step % 2];
    const auto part = [&](std::size_t r) { return buffer->memory().subspan(starts[r], sizes[r]); };
    agreement.try_local([&] {
      if (!buffer) buffer.emplace(size, ranks.device(), gpu);
      prepare(std::min(totals[self], done + step));
      buffer->pack(cursors[self], part(self));
    });
    agreement.barrier();
    ranks.share(buffer->memory().first(size), sizes);
    agreement.try_local([&] {
      for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
        if (rank != self) buffer->unpack(cursors[rank], part(rank));
      }
    });
  }
  for (const std::optional<RoundBuffer>& buffer : buffers) {
    if (buffer) agreement.try_local([&] { buffer->synchronize(); });
  }
  agreement.barrier();
}

void follow(std::optional<StreamView> stream, Device gpu) {
  const bool has_stream = stream && !stream->device().is_host();
  if (has_stream && cuda::is_capturing(*stream)) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "work with the other ranks",
                 .cause = "the stream is capturing a graph",
                 .hint = "Make the call before or after the capture"}};
  }
  (has_stream ? *stream : cuda::default_stream(gpu)).synchronize();
}

}  // namespace headrace::cluster
