// Multiplies on all ranks. Each computes its own rows, and they read `b` together.

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <future>
#include <optional>
#include <utility>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/ranks.hpp>

#include "base/clock.hpp"
#include "base/size.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "cluster/division.hpp"
#include "cluster/exchange.hpp"
#include "compute/matmul/stored_matrix.hpp"
#include "storage/io_context.hpp"
#include "storage/local/blocks.hpp"
#include "storage/local/path.hpp"
#include "tensors/formats/npy.hpp"
#include "tensors/save/new_files.hpp"
#include "transfer/access.hpp"

namespace headrace {
namespace cluster {
namespace {

namespace fs = std::filesystem;
using compute::matmul::Patch;
using compute::matmul::refusal;
using compute::matmul::StoredMatrix;

std::uint64_t size_of(DType type) { return bits_of(type) / 8; }

/// Adds bytes from all over the file, which tell most matrices of one shape apart.
void add_samples(Message& message, const StoredMatrix& matrix) {
  constexpr std::uint64_t most_samples = 8;
  const std::uint64_t step = base::divide_up(matrix.bytes, most_samples);
  storage::IoContext io{2 * storage::block_size};
  for (std::uint64_t start = 0; start < matrix.bytes; start += step) {
    std::string sample(std::min({step, matrix.bytes - start, std::uint64_t{256}}), '\0');
    const storage::Segment segment{matrix.offset + start,
                                   reinterpret_cast<std::byte*>(sample.data()), sample.size()};
    matrix.source->read({&segment, 1}, storage::ReadMode::cached, io);
    message.add(sample);
  }
}

void sync_file(const File& file) { detail::Access::source(file)->sync(); }

/// NFS widens a write to its whole page, and so would undo what a rank on another machine wrote at
/// the border, unless the writer has locked a part of the file. The lock ends with the descriptor.
void lock_range(const File& file, storage::Range range) {
  const auto open = detail::Access::source(file)->local()->open();
  if (range.length == 0) return;
  struct flock part{};
  part.l_type = F_WRLCK;
  part.l_whence = SEEK_SET;
  part.l_start = static_cast<off_t>(range.offset);
  part.l_len = static_cast<off_t>(range.length);
  // Lustre may be mounted without locks, and keeps its caches coherent by itself.
  if (::fcntl(open->buffered().get(), F_OFD_SETLK, &part) != 0 && errno == ENOLCK) {
    throw base::system_error(errno, "lock", file.path().native());
  }
}

/// A stored matrix with two axes. A vector counts as one row or one column.
struct Matrix2D {
  StoredMatrix matrix;
  std::uint64_t rows = 0;
  std::uint64_t columns = 0;

  [[nodiscard]] Patch patch(Interval some_rows, Interval some_columns) const {
    if (rows == 1) return {{0, 1}, some_columns};
    if (columns == 1) return {{0, 1}, some_rows};
    return matrix.is_fortran_order ? Patch{some_columns, some_rows}
                                   : Patch{some_rows, some_columns};
  }
};

/// Work on another thread, which the destructor joins.
class BackgroundWork {
 public:
  explicit BackgroundWork(std::function<void()> work)
      : task_{std::move(work)},
        result_{task_.get_future()},
        thread_{base::start_thread("hr-multiply", [this] { task_(); })} {}
  BackgroundWork(const BackgroundWork&) = delete;
  BackgroundWork& operator=(const BackgroundWork&) = delete;
  ~BackgroundWork() { thread_.join(); }

  void finish(const std::function<void()>& while_waiting) {
    do {
      while_waiting();
    } while (result_.wait_for(tensors::progress_period) != std::future_status::ready);
    result_.get();
  }

 private:
  std::packaged_task<void()> task_;
  std::future<void> result_;
  std::thread thread_;
};

/// One call of `matmul`, on one rank. A step multiplies a band (some rows of `a`) by a panel (some
/// columns of `b`) into a tile of the result.
class RankMatmul {
 public:
  RankMatmul(Ranks& ranks, const MatmulOptions& options, const Engine& engine)
      : agreement_{ranks, "multiply"}, options_{&options}, engine_{&engine} {}

  MatmulReport run(const fs::path& a, const fs::path& b, const fs::path& out) && {
    TensorInfo product;
    adopt_limit(agreement_.all_gather([&](Message& message) {
      product = open_inputs(a, b, out);
      Message inputs;
      for (const StoredMatrix* input : {&a_.matrix, &b_.matrix}) {
        inputs.add(to_string(input->dtype))
            .add(input->shape)
            .add(input->is_fortran_order ? 1U : 0U);
        add_samples(inputs, *input);
      }
      const std::uint64_t usual = report_.target.is_host() ? base::gib : 4 * base::gib;
      message.add(inputs.bytes()).add(options_->memory_limit.value_or(usual));
    }));
    const bool has_arithmetic = a_.rows > 0 && a_.columns > 0 && b_.columns > 0;
    if (has_arithmetic) agreement_.try_local([&] { allocate(); });
    open_result(product, out);
    if (has_arithmetic) run_steps();
    join_checksums();
    agreement_.barrier_after([&] { sync_file(*result_file_); });
    agreement_.barrier_after([&] {
      if (agreement_.is_leader()) result_file_->commit();
    });

    report_.seconds = base::seconds_since(start_);
    const double moving = std::max(report_.read_seconds, report_.write_seconds);
    report_.limit = report_.arithmetic_seconds >= std::max(moving, sharing_seconds_)
                        ? MatmulLimit::arithmetic
                    : moving >= sharing_seconds_ ? MatmulLimit::storage
                                                 : MatmulLimit::link;
    return std::move(report_);
  }

 private:
  TensorInfo open_inputs(const fs::path& a, const fs::path& b, const fs::path& out) {
    if (!options_->devices.empty()) {
      throw refusal("each rank computes on one device", "Give `device`, and not `devices`");
    }
    TensorInfo product = describe_product(a, b);
    compute::matmul::widen_for_npy(product, report_);
    const StoredMatrix left = compute::matmul::open_input(a, "");
    const StoredMatrix right = compute::matmul::open_input(b, "");
    a_ = {left, left.shape.size() == 2 ? left.shape[0] : 1, left.shape.back()};
    b_ = {right, a_.columns, right.shape.size() == 2 ? right.shape[1] : 1};
    compute::matmul::require_usable_output(out, left, right);
    own_rows_ = part_of(a_.rows, agreement_.ranks().rank(), agreement_.ranks().size());
    report_.target = options_->device.value_or(Device::host());
    report_.shape = product.shape;
    report_.dtype = product.dtype;
    report_.operations = 2 * own_rows_.count * a_.columns * b_.columns;
    if (options_->stream) follow(options_->stream, Device::host());
    return product;
  }

  /// All ranks must cut the matrices alike, so they use the smallest of their memory limits.
  void adopt_limit(std::span<const std::string> messages) {
    for (std::size_t rank = 0; rank < messages.size(); ++rank) {
      Fields fields{messages[rank]};
      if (fields.text() != Fields{messages.front()}.text()) {
        throw refusal(fmt::format("rank {} has other inputs than rank 0", rank),
                      "Give all ranks the same files");
      }
      limit_ = std::min(limit_, fields.number());
    }
  }

  void allocate() {
    const ProductSizes sizes{.rows = part_of(a_.rows, 0, agreement_.ranks().size()).count,
                             .columns = b_.columns,
                             .depth = a_.columns,
                             .a_size = size_of(a_.matrix.dtype),
                             .b_size = size_of(b_.matrix.dtype),
                             .result_size = size_of(report_.dtype)};
    if (limit_ < least_memory(sizes)) {
      throw refusal(
          fmt::format("a memory limit of {} bytes is too small", limit_),
          fmt::format("Allow at least {} bytes, and far more for speed", least_memory(sizes)));
    }
    cuts_ = cut_product(sizes, limit_);
    panels_per_band_ = base::divide_up(sizes.columns, cuts_.panel_columns);
    steps_ = base::divide_up(sizes.rows, cuts_.band_rows) * panels_per_band_;
    band_ = Buffer{cuts_.band_rows * sizes.depth * sizes.a_size, report_.target};
    for (std::size_t i = 0; i < 2; ++i) {
      panels_[i] = Buffer{cuts_.panel_columns * sizes.depth * sizes.b_size, Device::host()};
      tiles_[i] = Buffer{cuts_.band_rows * cuts_.panel_columns * sizes.result_size, report_.target};
    }
  }

  /// All ranks write one `.npy` file under a hidden name. Rank 0 makes it, and commits or removes
  /// it.
  void open_result(const TensorInfo& product, const fs::path& out) {
    const auto names = agreement_.all_gather([&](Message& message) {
      if (!agreement_.is_leader()) return;
      const File& file = result_file_.emplace(out, Mode::replace, *engine_);
      std::ignore = compute::matmul::start_npy(file, product);
      sync_file(file);  // Or other machines might not see its size.
      message.add(detail::Access::source(file)->local()->temporary_name().filename().native());
    });
    agreement_.barrier_after([&] {
      const fs::path hidden =
          fs::absolute(storage::local_path(out)).parent_path() / Fields{names.front()}.text();
      if (std::error_code ignored; !fs::exists(hidden, ignored)) {
        throw refusal(
            fmt::format("{} is not in the folder that rank 0 sees", base::quote(out.native())),
            "Give all ranks one output, on a file system that they share");
      }
      if (!result_file_) result_file_.emplace(hidden, Mode::update, *engine_);
      result_ = {{.dtype = product.dtype, .shape = product.shape, .bytes = product.bytes},
                 a_.rows,
                 b_.columns};
      result_.matrix.source = detail::Access::source(*result_file_);
      result_.matrix.offset = tensors::npy::header_for(product, out.native()).size();
      const std::uint64_t row_size = b_.columns * size_of(product.dtype);
      lock_range(*result_file_, {result_.matrix.offset + (own_rows_.first * row_size),
                                 own_rows_.count * row_size});
    });
  }

  /// The last ranks may have fewer rows, or none.
  [[nodiscard]] Interval rows_of(std::uint64_t step) const {
    const std::uint64_t first =
        std::min(own_rows_.count, step / panels_per_band_ * cuts_.band_rows);
    return {own_rows_.first + first, std::min(cuts_.band_rows, own_rows_.count - first)};
  }

  [[nodiscard]] Interval columns_of(std::uint64_t step) const {
    const std::uint64_t first = step % panels_per_band_ * cuts_.panel_columns;
    return {first, std::min(cuts_.panel_columns, b_.columns - first)};
  }

  /// While one step multiplies, the last one's tile is written and the next one's panel is shared.
  /// Only this thread talks to the other ranks, and only it counts transfers.
  void run_steps() {
    fetch_panel(0);
    for (std::uint64_t step = 0; step < steps_; ++step) {
      MatmulReport done;
      std::optional<BackgroundWork> arithmetic;  // Is joined first, even if a collective throws.
      agreement_.try_local([&] {
        if (step % panels_per_band_ == 0)
          read(a_, rows_of(step), {0, a_.columns}, band_.data(), true);
        arithmetic.emplace([&, step] { done = multiply(step); });
        if (step > 0) write_tile(step - 1);
      });
      if (step + 1 < steps_) fetch_panel(step + 1);
      agreement_.try_local([&] {
        arithmetic->finish([&] { show_progress(step); });
        report_.arithmetic_seconds += done.seconds;
        report_.memory_bytes = std::max(report_.memory_bytes,
                                        done.memory_bytes + band_.size() + (2 * tiles_[0].size()));
        transfer::add_report(report_, {.notes = done.notes});
      });
    }
    agreement_.try_local([&] {
      write_tile(steps_ - 1);
      show_progress(steps_);
    });
  }

  /// Each rank has read a part of each input, so only their sums together can be checked.
  void join_checksums() {
    for (const StoredMatrix* input : {&a_.matrix, &b_.matrix}) {
      using Sum = tensors::RunningChecksum::Sum;
      const auto& checksum = input->checksum;
      const auto sums = agreement_.all_gather([&](Message& message) {
        const Sum own = checksum ? checksum->sum() : Sum{};
        message.add(own.remainder).add(own.bytes);
      });
      if (!checksum) continue;
      agreement_.try_local([&] {
        for (std::size_t rank = 0; rank < sums.size(); ++rank) {
          if (rank == agreement_.ranks().rank()) continue;
          Fields fields{sums[rank]};
          checksum->add({static_cast<std::uint32_t>(fields.number()), fields.number()});
        }
        report_.verified_bytes += checksum->verified_bytes();
      });
    }
  }

  void show_progress(std::uint64_t step) const {
    if (!options_->on_progress) return;
    options_->on_progress(static_cast<double>(step) / static_cast<double>(steps_));
  }

  /// Each rank reads a share of the panel's rows (columns, in Fortran order), and gets the rest
  /// from the others.
  void fetch_panel(std::uint64_t step) {
    Ranks& ranks = agreement_.ranks();
    const Interval columns = columns_of(step);
    const bool by_columns = b_.matrix.is_fortran_order;
    const std::uint64_t lines = by_columns ? columns.count : b_.rows;
    const std::uint64_t line_size =
        (by_columns ? b_.rows : columns.count) * size_of(b_.matrix.dtype);
    std::byte* const panel = panels_[step % 2].data();
    const Interval own = part_of(lines, ranks.rank(), ranks.size());
    agreement_.try_local([&] {
      std::byte* const place = panel + (own.first * line_size);
      const bool is_first = step < panels_per_band_;
      if (!by_columns) return read(b_, own, columns, place, is_first);
      read(b_, {0, b_.rows}, {columns.first + own.first, own.count}, place, is_first);
    });
    if (ranks.size() == 1) return;

    const auto start = base::Clock::now();
    std::vector<Runs> runs;
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      const Interval part = part_of(lines, rank, ranks.size());
      runs.push_back({{panel + (part.first * line_size), part.count * line_size}});
    }
    exchange(agreement_, runs, Device::host(), [](std::uint64_t) {});
    const std::uint64_t received = (lines - own.count) * line_size;
    if (received > 0)
      count({.bytes = received, .routes = {{ranks_route, received}}}, report_.read_bytes);
    sharing_seconds_ += base::seconds_since(start);
  }

  MatmulReport multiply(std::uint64_t step) {
    const std::uint64_t rows = rows_of(step).count;
    const std::uint64_t columns = columns_of(step).count;
    if (rows == 0) return {};
    return headrace::matmul(
        ConstMatrix{band_, a_.matrix.dtype, {rows, a_.columns}, a_.matrix.is_fortran_order},
        ConstMatrix{
            panels_[step % 2], b_.matrix.dtype, {b_.rows, columns}, b_.matrix.is_fortran_order},
        Matrix{tiles_[step % 2], report_.dtype, {rows, columns}},
        {.device = report_.target, .memory_limit = limit_ / 4, .tf32 = options_->tf32}, *engine_);
  }

  /// Only the first read of an element counts towards the checksum.
  void read(const Matrix2D& input, Interval rows, Interval columns, std::byte* memory,
            bool is_first) {
    if (rows.count == 0 || columns.count == 0) return;
    const Report report = input.matrix
                              .start_read(input.patch(rows, columns), memory, input.matrix.dtype,
                                          {.verify = is_first && options_->verify}, *engine_)
                              .wait();
    count(report, report_.read_bytes);
    report_.read_seconds += report.seconds;
  }

  void write_tile(std::uint64_t step) {
    if (rows_of(step).count == 0) return;
    const Patch patch = result_.patch(rows_of(step), columns_of(step));
    const Report report =
        result_.matrix.start_write(patch, tiles_[step % 2].data(), {}, *engine_).wait();
    count(report, report_.written_bytes);
    report_.write_seconds += report.seconds;
  }

  void count(Report part, std::uint64_t& bytes) {
    part.target = report_.target;
    transfer::add_report(report_, part);
    report_.cached_bytes += part.cached_bytes;
    bytes += part.bytes;
  }

  base::Clock::time_point start_ = base::Clock::now();
  Agreement agreement_;
  const MatmulOptions* options_;
  const Engine* engine_;
  Matrix2D a_;
  Matrix2D b_;
  std::optional<File> result_file_;
  Matrix2D result_;
  Interval own_rows_;
  std::uint64_t limit_ = UINT64_MAX;
  ProductCuts cuts_;
  std::uint64_t panels_per_band_ = 0;
  std::uint64_t steps_ = 0;
  Buffer band_;
  std::array<Buffer, 2> panels_;
  std::array<Buffer, 2> tiles_;
  double sharing_seconds_ = 0;
  MatmulReport report_;
};

}  // namespace
}  // namespace cluster

MatmulReport matmul(Ranks& ranks, const std::filesystem::path& a, const std::filesystem::path& b,
                    const std::filesystem::path& out, const MatmulOptions& options,
                    const Engine& engine) {
  return cluster::RankMatmul{ranks, options, engine}.run(a, b, out);
}

}  // namespace headrace
