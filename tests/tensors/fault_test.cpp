// Compressed saves and loads under random faults, held against the bytes that were saved.

#include <algorithm>
#include <deque>
#include <thread>

#include "support/models.hpp"
#include "support/random_faults.hpp"

namespace headrace::model_fault_test {
namespace {

constexpr std::size_t row = 4 * kib;
constexpr std::size_t guard = 32;
constexpr std::array names{"a", "b", "c", "d"};

/// The tensors of one save, which have rows of bfloat16.
using Tensors = std::array<Bytes, names.size()>;

/// A load of some rows of one tensor, into memory with poison on both sides.
struct Load {
  TensorRead read{};
  Bytes expected{};
  Buffer memory{};
  std::size_t start = 0;
  bool is_cancelled = false;
  std::optional<Transfer> transfer{};
};

Bytes as_float32(const Bytes& bfloat16) {
  Bytes wide(2 * bfloat16.size());
  for (std::size_t i = 0; i < bfloat16.size(); i += 2)
    put(part(bfloat16, i, 2), &wide[(2 * i) + 2]);
  return wide;
}

class Trial {
 public:
  Trial(std::uint64_t seed, std::filesystem::path path, Tally& tally)
      : dice_{seed}, path_{std::move(path)}, tally_{&tally}, saved_{make_tensors()} {
    const std::vector<std::span<const std::byte>> memory{saved_.begin(), saved_.end()};
    save(path_, writes_of(memory), {.compress = true}, engine_);
    renew_engine();
  }

  /// With a new engine, the faults also meet its first allocations.
  void renew_engine() {
    engine_ = Engine{{.threads = 1 + static_cast<unsigned>(dice_.below(4)),
                      .staging_limit = dice_.among({18 * mib, 256 * mib})}};
  }

  /// A save that succeeds leaves its tensors, and one that fails those or the previous ones.
  void save_anew() {
    const Tensors tensors = make_tensors();
    std::vector<Buffer> buffers;
    for (const Bytes& bytes : tensors) buffers.push_back(upload(bytes, some_device()));
    const auto writes = writes_of({buffers.begin(), buffers.end()});
    const bool is_cancelled = dice_.one_in(5);
    const bool has_succeeded = [&] {
      const RandomFaults faults{dice_};
      return tally_->attempt(faults, is_cancelled, [&] { save_somehow(writes, is_cancelled); });
    }();
    const Tensors found = stored_tensors();
    if (has_succeeded || found != saved_) saved_ = tensors;
    EXPECT_TRUE(found == saved_) << (has_succeeded ? "a save was lost" : "a save left a mixture");
    for (const auto& entry : std::filesystem::directory_iterator{path_}) {
      EXPECT_NE(entry.path().extension(), ".tmp");
    }
  }

  /// A load that succeeds gives its rows. Any load stays within its memory.
  void load_some() {
    const Model model{path_, engine_};
    if (dice_.one_in(3)) std::ranges::for_each(model.files(), make_cold);
    std::deque<Load> loads;
    while (loads.size() < 3) loads.push_back(plan_load());
    std::vector<bool> has_succeeded;
    {
      const RandomFaults faults{dice_};
      for (Load& load : loads) tally_->attempt(faults, false, [&] { start(load, model); });
      for (Load& load : loads) has_succeeded.push_back(finish(load, faults));
    }
    for (std::size_t i = 0; i < loads.size(); ++i) {
      const Load& load = loads[i];
      const Bytes found = download(load.memory);
      Bytes expected(found.size(), std::byte{poison});
      put(has_succeeded[i] ? load.expected : part(found, load.start, load.expected.size()),
          &expected[load.start]);
      EXPECT_TRUE(same_bytes(found, expected));
    }
  }

 private:
  Device some_device() { return dice_.one_in(4) ? Device::host() : gpu_or_host(); }

  /// A tensor of 12 MiB makes several batches of small tasks.
  Tensors make_tensors() {
    Tensors tensors;
    for (Bytes& bytes : tensors) {
      const std::size_t size = row * (dice_.one_in(16) ? 3072 : 1 + dice_.below(200));
      bytes = (dice_.one_in(4) ? random_bytes : weights)(size, dice_.below(UINT32_MAX));
      for (std::size_t i = 1; i < size; i += 2) bytes[i] &= std::byte{0xbf};  // So none is a NaN.
    }
    return tensors;
  }

  static std::vector<TensorWrite> writes_of(const std::vector<std::span<const std::byte>>& memory) {
    std::vector<TensorWrite> writes;
    for (const std::span bytes : memory) {
      writes.push_back(
          {names.at(writes.size()), DType::bfloat16, {bytes.size() / row, row / 2}, bytes});
    }
    return writes;
  }

  void save_somehow(const std::vector<TensorWrite>& writes, bool is_cancelled) {
    SaveOptions options{.cache = dice_.among({Cache::automatic, Cache::keep}),
                        .compress = !dice_.one_in(6)};
    if (dice_.one_in(2)) options.max_shard_size = mib;
    if (dice_.one_in(3)) {
      const PendingSave pending = save_async(path_, writes, options, engine_);
      std::this_thread::sleep_for(dice_.size(20'000) * 1us);
      if (is_cancelled) pending.cancel();
      pending.wait();
      return;
    }
    options.on_progress = [&, calls_left = dice_.below(6)](Progress) mutable {
      if (is_cancelled && calls_left-- == 0) throw Error{{.code = ErrorCode::cancelled}};
    };
    if (dice_.one_in(4)) {
      auto next = writes.begin();
      const auto each = [&] {
        return next == writes.end() ? std::nullopt : std::optional{*next++};
      };
      save_each(path_, each, options, engine_);
    } else {
      save(path_, writes, options, engine_);
    }
  }

  [[nodiscard]] Tensors stored_tensors() const {
    const Model model{path_, engine_};
    Tensors tensors;
    for (std::size_t i = 0; i < names.size(); ++i) {
      tensors.at(i).resize(model.at(names.at(i)).bytes);
      model.load(std::vector<TensorRead>{{names.at(i), tensors.at(i)}});
    }
    return tensors;
  }

  Load plan_load() {
    const std::size_t number = dice_.below(names.size());
    const Bytes& bytes = saved_.at(number);
    const auto rows = static_cast<std::int64_t>(bytes.size() / row);
    Range range{0, rows};
    if (dice_.one_in(2)) range = {dice_.below(bytes.size() / row), rows, dice_.among({1, 3})};
    Load load{.read = {.name = names.at(number), .slice = {range}},
              .start = dice_.among({guard, guard, guard - 1}),
              .is_cancelled = dice_.one_in(6)};
    for (std::int64_t i = range.start.value(); i < rows; i += range.step) {
      const std::span taken = part(bytes, static_cast<std::size_t>(i) * row, row);
      load.expected.insert(load.expected.end(), taken.begin(), taken.end());
    }
    if (dice_.one_in(4)) {
      load.read.dtype = DType::float32;
      load.expected = as_float32(load.expected);
    }
    load.memory = poisoned(load.expected.size() + (2 * guard), some_device());
    load.read.memory = load.memory.span().subspan(load.start, load.expected.size());
    return load;
  }

  void start(Load& load, const Model& model) {
    load.transfer = model.load_async(
        {&load.read, 1}, {.cache = dice_.among({Cache::automatic, Cache::keep, Cache::bypass})});
  }

  /// Whether it is known to have succeeded. Some loads are dropped without a wait.
  bool finish(Load& load, const RandomFaults& faults) {
    const std::optional<Transfer> transfer = std::exchange(load.transfer, std::nullopt);
    if (!transfer) return false;
    if (load.is_cancelled) transfer->cancel();
    if (dice_.one_in(8)) return false;
    EXPECT_TRUE(transfer->wait_for(60s));
    return tally_->attempt(faults, load.is_cancelled, [&] { transfer->wait(); });
  }

  Dice dice_;
  std::filesystem::path path_;
  Tally* tally_;
  Tensors saved_;
  Engine engine_;
};

using CompressedFaults = EngineTest;

TEST_F(CompressedFaults, NeverMakeAWrongByteOrAHangOrLoseASave) {
  for_each_seed(4, [&](std::uint64_t seed, Tally& tally) {
    Trial trial{seed, folder() / "model", tally};
    for (int round = 0; round < 2 && !HasFailure(); ++round) {
      trial.load_some();
      trial.load_some();
      trial.save_anew();
      trial.renew_engine();
    }
    free_snapshot_memory();
  });
}

}  // namespace
}  // namespace headrace::model_fault_test
