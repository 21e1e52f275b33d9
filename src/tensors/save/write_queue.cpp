#include "tensors/save/write_queue.hpp"

#include <stdexcept>
#include <utility>

#include "tensors/save/new_files.hpp"
#include "transfer/access.hpp"

namespace headrace::tensors {

void WriteQueue::make_room() {
  if (writes_.size() == batches_in_flight) finish_oldest();
}

void WriteQueue::start(transfer::Request request, std::uint64_t tensor_bytes,
                       std::function<void()> when_written) {
  make_room();
  // These are the direct writes of a durable transfer. The commit syncs them all at once.
  const bool keeps = options_.cache.value_or(engine_.options().cache) == Cache::keep;
  const TransferOptions how{.route = Route::automatic,
                            .cache = keeps ? Cache::keep : Cache::bypass};
  Transfer started =
      detail::Access::start(engine_, std::move(request), how, transfer::Caller::goes_on);
  writes_.push_back({tensor_bytes, std::move(when_written), std::move(started)});
}

Report WriteQueue::finish() {
  while (!writes_.empty()) finish_oldest();
  if (progress_.bytes != progress_.total_bytes) throw std::logic_error{"a save lacks some pieces"};
  report_progress();
  return std::move(report_);
}

void WriteQueue::report_progress() const {
  if (options_.on_progress) options_.on_progress(progress_);
}

void WriteQueue::finish_oldest() {
  const Write& oldest = writes_.front();
  do {
    report_progress();
  } while (!oldest.transfer.wait_for(progress_period));
  add_report(report_, oldest.transfer.wait());
  progress_.bytes += oldest.tensor_bytes;
  if (oldest.when_written) oldest.when_written();
  writes_.pop_front();
}

}  // namespace headrace::tensors
