// Loads on all ranks: what they all want is read once and shared, and the rest is each rank's own.

#include <algorithm>
#include <numeric>
#include <optional>
#include <unordered_map>
#include <utility>

#include <headrace/ranks.hpp>

#include "arrays/read_ahead.hpp"
#include "base/clock.hpp"
#include "base/size.hpp"
#include "cluster/division.hpp"
#include "cluster/exchange.hpp"
#include "tensors/load/layout.hpp"
#include "tensors/save/new_files.hpp"
#include "transfer/request/placement.hpp"

namespace headrace {
namespace cluster {
namespace {

using Reads = std::vector<TensorRead>;

constexpr std::uint64_t largest_batch = 64 * base::mib;

Range range_of(Interval part) {
  return {static_cast<std::int64_t>(part.first), static_cast<std::int64_t>(part.end())};
}

/// Reads some tensors in batches, a few ahead of the one that is waited for.
class BatchReader {
 public:
  BatchReader(const Model& model, std::span<const TensorRead> reads, std::uint64_t batch_size,
              const RankLoadOptions& options)
      : model_{&model},
        rest_{reads},
        batch_size_{batch_size},
        options_{.stream = options.stream,
                 .route = options.route,
                 .cache = options.cache,
                 .verify = options.verify,
                 .casting = options.casting} {}

  /// Returns when the first `bytes` are in place and checked, or all if there are fewer.
  void await(std::uint64_t bytes, Report& report) {
    for (top_up(); ready_ < bytes && !started_.empty(); top_up()) {
      const auto [size, part] = started_.take();
      tensors::add_report(report, part);
      report.cached_bytes += part.cached_bytes;
      report.verified_bytes += part.verified_bytes;
      ready_ += size;
    }
  }

 private:
  /// Each has the size of its memory, which a cast makes differ from its report's.
  using Batches = arrays::ReadAhead<std::uint64_t>;

  void top_up() {
    const auto start = [&] {
      std::size_t count = 0;
      std::uint64_t size = 0;
      while (count < rest_.size() && size < batch_size_) size += rest_[count++].memory.size();
      Batches::Read batch{size, model_->load_async(rest_.first(count), options_)};
      rest_ = rest_.subspan(count);
      return batch;
    };
    while (!rest_.empty() && started_.try_start(start)) {
    }
  }

  const Model* model_;
  std::span<const TensorRead> rest_;
  std::uint64_t batch_size_;
  TransferOptions options_;
  Batches started_{3};
  std::uint64_t ready_ = 0;
};

/// One call of `load`, on one rank.
class Load {
 public:
  Load(Ranks& ranks, const Model& model, const RankLoadOptions& options)
      : agreement_{ranks, "load"}, model_{&model}, options_{&options} {}

  Report run(std::span<const TensorRead> reads) && {
    agreement_.try_local([&] { accept(reads); });
    const Reads common = take_common();
    std::vector<Runs> runs(agreement_.ranks().size());
    Reads shared;
    agreement_.try_local([&] { shared = divide(common, runs); });
    agreement_.barrier();

    BatchReader own{*model_, own_, UINT64_MAX, *options_};
    BatchReader for_all{*model_, shared, batch_size_, *options_};
    exchange(agreement_, runs, report_.target, [&](std::uint64_t bytes) {
      own.await(0, report_);
      for_all.await(bytes, report_);
    });
    agreement_.try_local([&] { own.await(UINT64_MAX, report_); });
    agreement_.barrier();
    report_.seconds = base::seconds_since(start_);
    return std::move(report_);
  }

 private:
  /// Makes the checks of a transfer, since other ranks' bytes arrive by none.
  void accept(std::span<const TensorRead> reads) {
    tensors::require_apart(tensors::catalog_of(*model_), reads);
    for (TensorRead read : reads) {
      const std::uint64_t size =
          tensors::ReadLayout{model_->at(read.name), {}, read}.memory_bytes();
      if (size == 0) continue;
      read.memory = read.memory.first(size);
      placement_.add(read.memory.data(), size, Direction::read);
      own_.push_back(std::move(read));
    }
    report_.target = placement_.target();
    follow(options_->stream, placement_.user());
  }

  /// Equal on two ranks if they want the same bytes, checked alike.
  [[nodiscard]] std::string key_of(const TensorRead& read) const {
    const TensorInfo& tensor = model_->at(read.name);
    Message key;
    key.add(tensor.name).add(tensor.shape).add(to_string(tensor.dtype)).add(tensor.offset);
    key.add(to_string(read.dtype.value_or(tensor.dtype))).add(is_divisible(read) ? 1U : 0U);
    key.add(options_->verify ? 1U : 0U).add(static_cast<unsigned>(options_->casting));
    const auto add_bound = [&](std::optional<std::int64_t> bound) {
      key.add(bound ? 1U : 0U).add(static_cast<std::uint64_t>(bound.value_or(0)));
    };
    for (const auto& item : read.slice) {
      key.add(item.index());
      if (const auto* const index = std::get_if<std::int64_t>(&item)) add_bound(*index);
      if (const auto* const range = std::get_if<Range>(&item)) {
        for (const auto bound : {range->start, range->stop, std::optional{range->step}})
          add_bound(bound);
      }
    }
    return key.bytes();
  }

  /// Rank 0 lists its reads, in the order of the files, and each rank says which of them it has.
  Reads take_common() {
    if (agreement_.ranks().size() == 1) return {};
    const auto lists = agreement_.all_gather([&](Message& list) {
      std::ranges::sort(own_, {}, [&](const TensorRead& read) {
        const TensorInfo& tensor = model_->at(read.name);
        return std::pair{tensor.file, tensor.offset};
      });
      if (!agreement_.is_leader()) return;
      for (const TensorRead& read : own_) list.add(key_of(read));
    });
    std::vector<TensorRead*> matches;
    const auto answers = agreement_.all_gather([&](Message& answer) {
      std::unordered_map<std::string, TensorRead*> by_key;
      for (TensorRead& read : own_) {
        // The ranks exchange only memory without gaps, so all read a tensor that one wants strided.
        if (read.strides.empty()) by_key.emplace(key_of(read), &read);
      }
      std::string marks;
      for (Fields keys{lists.front()}; keys.has_more();) {
        const auto match = by_key.extract(std::string{keys.text()});
        matches.push_back(match ? match.mapped() : nullptr);
        marks += match ? '+' : '-';
      }
      answer.add(marks);
    });
    Reads common;
    agreement_.try_local([&] {
      for (const std::string& answer : answers) {
        const std::string_view marks = Fields{answer}.text();
        for (std::size_t i = 0; i < matches.size(); ++i) {
          if (marks.at(i) != '+') matches[i] = nullptr;
        }
      }
      for (TensorRead* const match : matches) {
        if (match != nullptr) common.push_back(std::exchange(*match, {}));
      }
      std::erase_if(own_, [](const TensorRead& read) { return read.memory.empty(); });
    });
    return common;
  }

  /// A checksum covers a whole tensor unless that is in blocks, and a member of an archive may be
  /// one deflate stream.
  [[nodiscard]] bool is_divisible(const TensorRead& read) const {
    const TensorInfo& tensor = model_->at(read.name);
    const bool is_checked_whole =
        tensor.has_checksum && options_->verify && model_->format() != Format::hrz;
    return read.slice.empty() && !tensor.shape.empty() && bits_of(tensor.dtype) % 8 == 0 &&
           !is_checked_whole && model_->format() != Format::npz;
  }

  /// Cuts large tensors into runs of rows, which can be read by different ranks and shared early.
  [[nodiscard]] Reads cut_up(const Reads& reads) const {
    Reads parts;
    for (const TensorRead& read : reads) {
      if (read.memory.size() <= batch_size_ || !is_divisible(read)) {
        parts.push_back(read);
        continue;
      }
      const std::uint64_t rows = model_->at(read.name).shape.front();
      const std::uint64_t row_size = read.memory.size() / rows;
      const std::uint64_t step = base::divide_up(batch_size_, row_size);
      for (std::uint64_t first = 0; first < rows; first += step) {
        const Interval part{first, std::min(step, rows - first)};
        parts.push_back({read.name,
                         read.memory.subspan(first * row_size, part.count * row_size),
                         {range_of(part)},
                         read.dtype});
      }
    }
    return parts;
  }

  /// Fills in what each rank sends, and gives the reads of this one.
  Reads divide(const Reads& common, std::vector<Runs>& runs) {
    std::uint64_t total = 0;
    for (const TensorRead& read : common) total += read.memory.size();
    batch_size_ = step_for(total / runs.size(), largest_batch);
    const Reads parts = cut_up(common);
    std::vector<std::uint64_t> sizes;
    for (const TensorRead& part : parts) sizes.push_back(part.memory.size());
    const std::vector<std::size_t> readers = choose_readers(sizes, runs.size());

    Reads shared;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      runs[readers[i]].push_back({parts[i].memory.data(), sizes[i]});
      if (readers[i] == agreement_.ranks().rank()) {
        shared.push_back(parts[i]);
      } else {
        report_.routes[ranks_route] += sizes[i];
        report_.bytes += sizes[i];
        report_.stored_bytes += sizes[i];
      }
    }
    return shared;
  }

  base::Clock::time_point start_ = base::Clock::now();
  Agreement agreement_;
  const Model* model_;
  const RankLoadOptions* options_;
  transfer::Placement placement_;
  Reads own_;  // None is empty, and the memory of each is exactly of its size.
  std::uint64_t batch_size_ = 0;
  Report report_;
};

}  // namespace
}  // namespace cluster

Slice slice_for(const Ranks& ranks, const TensorInfo& tensor, int axis) {
  const std::size_t number = cluster::axis_of(tensor.name, tensor.shape, axis);
  Slice slice(number + 1, Range{});
  // A packed type is cut between bytes, as PyTorch's pairs of float4 are.
  const bool is_last = number + 1 == tensor.shape.size();
  const std::uint64_t unit = is_last ? 8 / std::gcd(8U, bits_of(tensor.dtype)) : 1;
  const cluster::Interval units =
      cluster::part_of(base::divide_up(tensor.shape[number], unit), ranks.rank(), ranks.size());
  slice.back() = cluster::range_of({units.first * unit, units.count * unit});
  return slice;
}

Report load(Ranks& ranks, const Model& model, std::span<const TensorRead> reads,
            const RankLoadOptions& options) {
  return cluster::Load{ranks, model, options}.run(reads);
}

}  // namespace headrace
