#include "arrays/placements.hpp"

#include <algorithm>
#include <utility>

#include "base/size.hpp"
#include "cuda/allocation.hpp"
#include "tensors/load/layout.hpp"
#include "transfer/access.hpp"
#include "transfer/plan/plan.hpp"

namespace headrace::arrays {

void Placements::add_source(std::shared_ptr<storage::Source> source, bool is_big_endian) {
  const tensors::ReadLayout layout{
      array_->info(), {.is_big_endian = is_big_endian}, {.dtype = dtype_}};
  conversion_ = layout.conversion();
  sources_.push_back(std::move(source));
  next_offset_ = 0;
}

void Placements::add_delivery(std::span<std::byte> target, std::uint64_t stored_bytes) {
  pieces_.push_back({.offset = next_offset_,
                     .memory = target.data(),
                     .length = stored_bytes,
                     .source = static_cast<std::uint32_t>(sources_.size() - 1),
                     .tag = static_cast<std::uint32_t>(deliveries_.size())});
  deliveries_.push_back({.memory = target.data(),
                         .origin = target.data(),
                         .dtype = dtype_,
                         .conversion = conversion_});
  targets_.push_back(target);
  next_offset_ += stored_bytes;
}

void Placements::add(std::span<std::byte> memory) {
  add_delivery(memory, memory.size() / size_of(conversion_.to) * size_of(conversion_.from));
}

void Placements::add(const RowRun& run, const Selection& selection, const Tile& tile,
                     std::uint64_t row_bytes) {
  // The order has its fastest axis first, and counts in numbers, of which an element may have many.
  const std::uint64_t number_size = size_of(conversion_.to);
  std::uint64_t stride = row_bytes / number_size;
  for (const Indices& axis : selection.within_row) stride /= axis.count;
  cuda::Order order;
  std::uint64_t numbers = 1;
  const auto add_axis = [&](std::uint64_t count, std::uint64_t axis_stride) {
    numbers *= count;
    if (count == 1) return;
    cuda::Order::Axis& last = order.axes[std::max(order.rank, 1U) - 1];
    if (last.size * static_cast<std::uint64_t>(last.stride) == axis_stride) {
      last.size *= count;
    } else {
      order.axes[order.rank++] = {count, static_cast<long long>(axis_stride)};
    }
  };
  add_axis(stride, 1);
  std::byte* origin = run.memory;
  for (std::size_t axis = tile.size(); axis-- > 0; stride *= selection.within_row[axis].count) {
    origin += tile[axis].position * stride * number_size;
    add_axis(tile[axis].indices.count, stride);
  }
  add_axis(run.rows.count, stride);

  if (order.rank == 0 || (order.rank == 1 && order.axes[0].stride == 1)) {
    return add({origin, numbers * number_size});
  }
  // The gaps belong to other tiles, so the request is told of the first byte alone.
  add_delivery({origin, 1}, numbers * size_of(conversion_.from));
  deliveries_.back().order = std::make_unique<cuda::Order>(order);
}

/// Tasks run in the order of their sources' numbers. If the tasks of a large block followed each
/// other, all threads would wait while one decodes it. So the sources of a wave take turns, each
/// under a new number for each of its tasks. This gives the sources by those numbers.
std::vector<std::shared_ptr<storage::Source>> Placements::interleave(const Engine& engine,
                                                                     bool is_on_host) {
  const transfer::Budget& budget = detail::Access::runtime(engine).settings.budget;
  const std::uint64_t total = transfer::count_bytes(pieces_);
  const std::size_t largest = is_on_host || budget.is_long(total)
                                  ? budget.task_size
                                  : std::min(budget.task_size, base::mib);
  const std::uint64_t task_size = transfer::task_size_for(total, budget.threads, largest);
  const std::size_t wave = parts_per_wave(*array_, budget.threads);

  std::vector<std::shared_ptr<storage::Source>> numbered;
  std::vector<transfer::Piece> cut;
  std::size_t wave_start = 0;
  for (const transfer::Piece& piece : pieces_) {
    if (piece.offset == 0 && piece.source % wave == 0) wave_start = numbered.size();
    for (std::uint64_t done = 0; done < piece.length; done += cut.back().length) {
      const std::uint64_t offset = piece.offset + done;
      const std::uint64_t length = std::min(piece.length - done, task_size - (offset % task_size));
      const std::size_t number = wave_start + (offset / task_size * wave) + (piece.source % wave);
      cut.emplace_back(piece.within(0, done, length)).source = static_cast<std::uint32_t>(number);
      numbered.resize(std::max(numbered.size(), number + 1), sources_.front());
      numbered[number] = sources_[piece.source];
    }
  }
  pieces_ = std::move(cut);
  return numbered;
}

transfer::Request Placements::request(const Engine& engine, Casting casting) && {
  if (sources_.size() > 1) {
    sources_ = interleave(engine, cuda::device_of(targets_.front()).is_host());
  }
  // The step takes from its catalog only the names for its errors.
  const auto catalog = std::make_shared<tensors::Catalog>();
  catalog->tensors.push_back(array_->info());
  catalog->paths.emplace_back(sources_.front()->name());
  auto step = std::make_shared<tensors::LoadStep>(catalog, std::move(deliveries_), false, casting);
  for (transfer::Piece& piece : pieces_) piece.granule = step->granule_of(piece.tag);
  transfer::Request request{Direction::read, sources_, detail::Access::runtime(engine).ledger};
  request.set_extents(std::move(pieces_), targets_, std::move(step));
  return request;
}

}  // namespace headrace::arrays
