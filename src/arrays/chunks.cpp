#include <deque>
#include <utility>
#include <vector>

#include <headrace/chunks.hpp>
#include <headrace/error.hpp>

#include "arrays/recycler.hpp"
#include "arrays/stored_rows.hpp"
#include "cuda/context.hpp"

namespace headrace {
namespace {

/// Where every so many chunks go. Memory that one stream may still use must not pass to another.
struct Turn {
  Device device;
  std::optional<StreamView> stream;
  std::shared_ptr<compute::Recycler> recycler = std::make_shared<compute::Recycler>();
};

std::vector<Turn> turns_of(const ChunkOptions& options) {
  const auto require = [](bool holds, const char* cause) {
    if (holds) return;
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "walk the chunks",
                 .cause = cause,
                 .hint = "Give `device` with `stream`, or `devices` with a stream on each"}};
  };
  require(options.streams.empty() || options.streams.size() == options.devices.size(),
          "`streams` is not as long as `devices`");
  if (options.devices.empty()) return {Turn{options.device, options.stream}};
  require(options.device.is_host() && !options.stream, "`devices` comes with `device` or `stream`");
  std::vector<Turn> turns;
  for (std::size_t i = 0; i < options.devices.size(); ++i) {
    turns.push_back({options.devices[i], std::nullopt});
    if (options.streams.empty()) continue;
    require(options.streams[i].device() == options.devices[i], "a stream is on another device");
    turns.back().stream = options.streams[i];
  }
  return turns;
}

}  // namespace

class ChunkStream::State {
 public:
  State(std::span<const std::filesystem::path> paths, const ChunkOptions& options,
        const Engine& engine)
      : rows_{paths, options, engine},
        turns_{turns_of(options)},
        how_{.route = options.route,
             .cache = options.cache,
             .verify = options.verify,
             .casting = options.casting},
        unread_{rows_.cuts().after({})} {
    for (const Turn& turn : turns_) {
      if (!turn.device.is_host()) const cuda::ContextScope is_usable{turn.device};
    }
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    try {
      for (const Read& read : reads_) read.transfer.cancel();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a forked child has none to cancel.
    }
    for (const Turn& turn : turns_) turn.recycler->close();
  }

  [[nodiscard]] const TensorInfo& array() const noexcept { return rows_.array(); }

  std::optional<Chunk> next() {
    while (unread_ && reads_.size() <= rows_.cuts().ahead() * turns_.size()) start_read(*unread_);
    if (reads_.empty()) return std::nullopt;
    Read& read = reads_.front();
    read.chunk.report = read.transfer.wait();
    Chunk chunk = std::move(read.chunk);
    reads_.pop_front();
    return chunk;
  }

 private:
  struct Read {
    Chunk chunk;
    Transfer transfer;  // After the memory, so that it ends first.
  };

  // The memory may be that of a dropped chunk which kernels still read. They were queued before
  // this call, so the transfer starts after them.
  void start_read(compute::RowRange rows) {
    const Turn& turn = turns_[reads_started_ % turns_.size()];
    how_.stream = turn.stream;
    Chunk chunk{.memory = Buffer{rows_.bytes_of(rows), turn.device, {.allocator = turn.recycler}},
                .first_row = rows.first,
                .shape = rows_.shape_of(rows)};
    Transfer transfer = rows_.read_async(rows, chunk.memory, how_);
    reads_.push_back({std::move(chunk), std::move(transfer)});
    unread_ = rows_.cuts().after(rows);
    ++reads_started_;
  }

  compute::StoredRows rows_;
  std::vector<Turn> turns_;
  TransferOptions how_;
  std::size_t reads_started_ = 0;
  std::optional<compute::RowRange> unread_;
  std::deque<Read> reads_;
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
  return ChunkStream{std::make_unique<ChunkStream::State>(paths, options, engine)};
}

ChunkStream chunks(const std::filesystem::path& path, const ChunkOptions& options,
                   const Engine& engine) {
  return chunks(std::span{&path, 1}, options, engine);
}

}  // namespace headrace
