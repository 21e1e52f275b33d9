#include <deque>
#include <utility>

#include <fmt/core.h>

#include <headrace/batches.hpp>

#include "arrays/batch_plan.hpp"
#include "arrays/read_ahead.hpp"
#include "cuda/context.hpp"
#include "cuda/recycler.hpp"

namespace headrace {

class BatchStream::State {
 public:
  State(std::span<const StoredArray> arrays, const BatchOptions& options)
      : plan_{arrays, options},
        seed_{options.seed},
        device_{options.device},
        transfer_options_{.stream = options.stream,
                          .route = options.route,
                          .cache = options.cache,
                          .verify = options.verify,
                          .casting = options.casting} {
    if (!device_.is_host()) const cuda::ContextScope is_usable{device_};
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      recyclers_.push_back(std::make_shared<cuda::Recycler>(plan_.batches_in_flight() + 1));
    }
    seek({});
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    for (const auto& recycler : recyclers_) recycler->close();
  }

  [[nodiscard]] std::uint64_t size() const noexcept { return plan_.size(); }
  [[nodiscard]] BatchPosition position() const noexcept { return position_; }

  void seek(BatchPosition position) {
    if (position.batch > size()) {
      throw Error{{.code = ErrorCode::out_of_range,
                   .operation = fmt::format("go to batch {}", position.batch),
                   .cause = fmt::format("an epoch has only {}", size()),
                   .hint = "Resume with the arrays and options that the position came from"}};
    }
    epoch_ = std::make_unique<arrays::EpochReads>(plan_, seed_, position.epoch,
                                                  transfer_options_.verify);
    reads_ = std::make_unique<Reads>(plan_.groups_in_flight());
    ready_.clear();
    position_ = position;
    unread_ = position.batch;
  }

  std::optional<Batch> next() {
    if (ready_.empty()) {
      while (unread_ < size() && reads_->try_start([&] { return start_group(); })) {
        unread_ += plan_.group_from(unread_);
      }
      if (reads_->empty()) return std::nullopt;
      ready_ = reads_->take().first;
    }
    Batch batch = std::move(ready_.front());
    ready_.pop_front();
    ++position_.batch;
    return batch;
  }

 private:
  using Reads = arrays::ReadAhead<std::deque<Batch>>;

  // The memory may be that of a dropped batch which kernels still read. They were queued before
  // this call, so the transfer starts after them.
  Reads::Read start_group() {
    std::deque<Batch> group(plan_.group_from(unread_));
    const std::vector<std::uint64_t> rows = epoch_->rows_of(unread_, group.size());
    std::vector<std::vector<std::span<std::byte>>> memories(recyclers_.size());
    std::span rest{rows};
    for (std::size_t i = 0; i < group.size(); ++i) {
      const std::span own = rest.first(plan_.rows_in(unread_ + i));
      rest = rest.subspan(own.size());
      group[i].rows.assign(own.begin(), own.end());
      for (std::size_t array = 0; array < recyclers_.size(); ++array) {
        Buffer memory{
            plan_.info_of(array, own.size()).bytes, device_, {.allocator = recyclers_[array]}};
        memories[array].push_back(memory.span());
        group[i].memory.push_back(std::move(memory));
      }
    }
    Transfer transfer = epoch_->read_async(rows, memories, transfer_options_);
    return {std::move(group), std::move(transfer)};
  }

  arrays::BatchPlan plan_;
  std::uint64_t seed_;
  Device device_;
  TransferOptions transfer_options_;
  std::vector<std::shared_ptr<cuda::Recycler>> recyclers_;  // By array, since their sizes differ.
  BatchPosition position_;
  std::uint64_t unread_ = 0;
  std::unique_ptr<arrays::EpochReads> epoch_;
  std::deque<Batch> ready_;
  std::unique_ptr<Reads> reads_;
};

BatchStream::BatchStream(std::unique_ptr<State> state) noexcept : state_{std::move(state)} {}
BatchStream::BatchStream(BatchStream&& other) noexcept = default;
BatchStream& BatchStream::operator=(BatchStream&& other) noexcept = default;
BatchStream::~BatchStream() = default;

std::uint64_t BatchStream::size() const noexcept { return state_->size(); }

std::optional<Batch> BatchStream::next() { return state_->next(); }

BatchPosition BatchStream::position() const noexcept { return state_->position(); }

void BatchStream::seek(BatchPosition position) { state_->seek(position); }

BatchStream batches(std::span<const StoredArray> arrays, const BatchOptions& options) {
  return BatchStream{std::make_unique<BatchStream::State>(arrays, options)};
}

}  // namespace headrace
