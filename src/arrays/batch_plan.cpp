#include "arrays/batch_plan.hpp"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include <fmt/core.h>

#include "arrays/blocks/shuffle_windows.hpp"

namespace headrace::arrays {
namespace {

/// With fewer, the engine would be idle while the consumer takes the batches of one.
constexpr std::uint64_t usual_groups = 3;
/// Beyond this, a transfer's fixed costs no longer matter.
constexpr std::uint64_t largest_group = 32;

void require_for_batches(bool holds, std::string cause, std::string hint) {
  if (holds) return;
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = "make batches",
               .cause = std::move(cause),
               .hint = std::move(hint)}};
}

}  // namespace

BatchPlan::BatchPlan(std::span<const StoredArray> arrays, const BatchOptions& options,
                     std::uint64_t shuffle_window)
    : shuffles_{options.shuffle}, batch_rows_{options.size} {
  require_for_batches(!arrays.empty(), "there are no arrays", "Give one or more");
  require_for_batches(options.dtypes.empty() || options.dtypes.size() == arrays.size(),
                      "there are not as many types as arrays", "Give one for each, or none");
  const std::uint64_t rows = files_of(arrays.front())->rows();
  std::vector<SharedFiles> files;
  std::uint64_t row_bytes = 0;
  for (const StoredArray& array : arrays) {
    const std::uint64_t length = files.emplace_back(files_of(array))->rows();
    require_for_batches(length == rows,
                        fmt::format("the first array has {} rows, but another {}", rows, length),
                        "Give arrays of one length");
    const auto cast = options.dtypes.empty() ? std::nullopt : options.dtypes[arrays_.size()];
    arrays_.push_back({files.back(), cast, bytes_of(array.info(), {Range{0, 1}}, cast)});
    row_bytes += arrays_.back().row_bytes;
  }
  divide(rows, options);

  const std::uint64_t batch_bytes =
      std::max<std::uint64_t>(std::min(batch_rows_, rows) * row_bytes, 1);
  const std::uint64_t fitting = options.read_ahead / batch_bytes;
  group_size_ = std::clamp<std::uint64_t>(fitting / usual_groups, 1, largest_group);
  groups_in_flight_ = std::clamp<std::uint64_t>(fitting / group_size_, 2, usual_groups);

  if (shuffles_) windows_ = shuffle_windows_for(files, shuffle_window);
  for (Array& array : arrays_) {
    array.reuse = shuffles_ ? reuse_in_shuffle(*array.files, windows_, shuffle_window)
                            : reuse_in_order(*array.files);
  }
}

// Each rank's positions are consecutive, so that ranks share few blocks.
void BatchPlan::divide(std::uint64_t rows, const BatchOptions& options) {
  const auto [rank, ranks] = std::pair{options.rank, options.ranks};
  require_for_batches(batch_rows_ > 0, "the size of a batch is 0", "Give one or more rows");
  require_for_batches(rank < ranks, fmt::format("there is no rank {} among {}", rank, ranks),
                      "Count the ranks from 0");
  const std::uint64_t share = rows / ranks;
  if (options.drop_last) {
    size_ = share / batch_rows_;
    positions_ = size_ * batch_rows_;
    first_position_ = rank * positions_;
    return;
  }
  size_ = base::divide_up(base::divide_up(rows, ranks), batch_rows_);
  require_for_batches(
      share >= size_,
      fmt::format("{} rows cannot give {} ranks equally many batches of 1 to {} rows", rows, ranks,
                  batch_rows_),
      "Set `drop_last` to leave out the last rows");
  positions_ = share + (rank < rows % ranks ? 1 : 0);
  first_position_ = (rank * share) + std::min(rank, rows % ranks);
}

// A batch leaves at least one row for each that follows.
std::uint64_t BatchPlan::start_of(std::uint64_t batch) const noexcept {
  if (batch >= size_) return first_position_ + positions_;
  return first_position_ + std::min(batch * batch_rows_, positions_ - (size_ - batch));
}

TensorInfo BatchPlan::info_of(std::size_t array, std::uint64_t rows) const {
  const Array& stored = arrays_[array];
  TensorInfo info = stored.files->info();
  info.dtype = stored.cast.value_or(info.dtype);
  if (info.dtype != DType::opaque) info.numpy_type.clear();
  info.shape.front() = rows;
  info.bytes = rows * stored.row_bytes;
  return info;
}

EpochReads::EpochReads(const BatchPlan& plan, std::uint64_t seed, std::uint64_t epoch,
                       bool verifies)
    : plan_{&plan} {
  if (plan.shuffles_)
    order_.emplace(plan.arrays_.front().files->rows(), seed, epoch, plan.windows_);
  for (const BatchPlan::Array& array : plan.arrays_) {
    readers_.emplace_back(array.files, array.reuse, verifies);
  }
}

std::vector<std::uint64_t> EpochReads::rows_of(std::uint64_t first, std::uint64_t count) {
  std::vector<std::uint64_t> rows(plan_->start_of(first + count) - plan_->start_of(first));
  std::iota(rows.begin(), rows.end(), plan_->start_of(first));
  if (order_) order_->find_rows(rows);
  return rows;
}

Transfer EpochReads::read_async(const std::vector<std::uint64_t>& rows,
                                std::span<const std::vector<std::span<std::byte>>> memories,
                                const TransferOptions& options) const {
  const Engine& engine = plan_->arrays_.front().files->engine();
  std::vector<transfer::Request> requests;
  for (std::size_t i = 0; i < readers_.size(); ++i) {
    const BatchPlan::Array& array = plan_->arrays_[i];
    const Selection selection = select_rows(array.files->info(), rows);
    readers_[i].add_requests(selection, memories[i], array.cast, options, engine, requests);
  }
  return start_requests(std::move(requests), options, engine, transfer::Caller::computes);
}

}  // namespace headrace::arrays
