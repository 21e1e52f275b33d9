#include <utility>
#include <vector>

#include <headrace/chunks.hpp>
#include <headrace/error.hpp>

#include "arrays/read_ahead.hpp"
#include "arrays/stored_rows.hpp"
#include "cuda/context.hpp"
#include "cuda/recycler.hpp"

namespace headrace {
namespace {

/// One of the devices that take the chunks in turn. Each has its own recycler, since memory that
/// one stream may still use must not pass to another.
struct ChunkTarget {
  Device device;
  std::optional<StreamView> stream;
  std::shared_ptr<cuda::Recycler> recycler = std::make_shared<cuda::Recycler>();
};

std::vector<ChunkTarget> targets_of(const ChunkOptions& options) {
  const auto require = [](bool holds, const char* cause) {
    if (holds) return;
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "read chunks",
                 .cause = cause,
                 .hint = "Give `device` with `stream`, or `devices` with a stream on each"}};
  };
  require(options.streams.empty() || options.streams.size() == options.devices.size(),
          "`streams` is not as long as `devices`");
  if (options.devices.empty()) return {ChunkTarget{options.device, options.stream}};
  require(options.device.is_host() && !options.stream, "`devices` comes with `device` or `stream`");
  std::vector<ChunkTarget> targets;
  for (std::size_t i = 0; i < options.devices.size(); ++i) {
    targets.push_back({options.devices[i], std::nullopt});
    if (options.streams.empty()) continue;
    require(options.streams[i].device() == options.devices[i], "a stream is on another device");
    targets.back().stream = options.streams[i];
  }
  return targets;
}

}  // namespace

class ChunkStream::State {
 public:
  State(arrays::StoredRows rows, const ChunkOptions& options)
      : rows_{std::move(rows)},
        targets_{targets_of(options)},
        transfer_options_{.route = options.route,
                          .cache = options.cache,
                          .verify = options.verify,
                          .casting = options.casting},
        unread_{rows_.cuts().after({})},
        reads_{(rows_.cuts().ahead() * targets_.size()) + 1} {
    for (const ChunkTarget& target : targets_) {
      if (!target.device.is_host()) const cuda::ContextScope is_usable{target.device};
    }
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    for (const ChunkTarget& target : targets_) target.recycler->close();
  }

  [[nodiscard]] const TensorInfo& array() const noexcept { return rows_.array(); }

  std::optional<Chunk> next() {
    while (unread_ && reads_.try_start([&] { return start_read(*unread_); })) {
      unread_ = rows_.cuts().after(unread_);
      ++reads_started_;
    }
    if (reads_.empty()) return std::nullopt;
    auto [chunk, report] = reads_.take();
    chunk.report = std::move(report);
    return std::move(chunk);
  }

 private:
  using Reads = arrays::ReadAhead<Chunk>;

  // The memory may be that of a dropped chunk which kernels still read. They were queued before
  // this call, so the transfer starts after them.
  Reads::Read start_read(arrays::RowRange rows) {
    const ChunkTarget& target = targets_[reads_started_ % targets_.size()];
    transfer_options_.stream = target.stream;
    Chunk chunk{
        .memory = Buffer{rows_.bytes_of(rows), target.device, {.allocator = target.recycler}},
        .first_row = rows.first,
        .shape = rows_.shape_of(rows)};
    Transfer transfer = rows_.read_async(rows, chunk.memory, transfer_options_);
    return {std::move(chunk), std::move(transfer)};
  }

  arrays::StoredRows rows_;
  std::vector<ChunkTarget> targets_;
  TransferOptions transfer_options_;
  std::size_t reads_started_ = 0;
  std::optional<arrays::RowRange> unread_;
  Reads reads_;
};

ChunkStream::Iterator& ChunkStream::Iterator::operator++() {
  chunk_.reset();  // First, so that the next read can have its memory.
  chunk_ = stream_->next();
  return *this;
}

ChunkStream::ChunkStream(std::unique_ptr<State> state) noexcept : state_{std::move(state)} {}
ChunkStream::ChunkStream(ChunkStream&& other) noexcept = default;
ChunkStream& ChunkStream::operator=(ChunkStream&& other) noexcept = default;
ChunkStream::~ChunkStream() = default;

const TensorInfo& ChunkStream::array() const noexcept { return state_->array(); }

std::optional<Chunk> ChunkStream::next() { return state_->next(); }

ChunkStream chunks(std::span<const std::filesystem::path> paths, const ChunkOptions& options,
                   const Engine& engine) {
  return ChunkStream{
      std::make_unique<ChunkStream::State>(arrays::StoredRows{paths, options, engine}, options)};
}

ChunkStream chunks(const StoredArray& array, const ChunkOptions& options) {
  arrays::StoredRows rows{array, options, arrays::files_of(array)->engine()};
  return ChunkStream{std::make_unique<ChunkStream::State>(std::move(rows), options)};
}

ChunkStream chunks(const std::filesystem::path& path, const ChunkOptions& options,
                   const Engine& engine) {
  return chunks(std::span{&path, 1}, options, engine);
}

}  // namespace headrace
