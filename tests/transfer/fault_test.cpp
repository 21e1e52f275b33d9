// Random mixes of transfers under random faults, held against a model.

#include <deque>

#include "support/random_faults.hpp"
#include "support/test.hpp"

namespace headrace::fault_test {
namespace {

constexpr std::size_t lanes = 4;
constexpr std::size_t lane_size = (5 * mib / 2) + 1001;  // So that neighbours share a block.
constexpr std::size_t memory_size = 2 * lane_size;

struct Row {
  std::uint64_t offset;
  std::uint64_t position;
  std::uint64_t length;
};

/// One transfer at a time, on its own part of the file and its own memory.
struct Lane {
  std::uint64_t start;
  Buffer memory;
  Stream stream;
  Bytes in_memory{};  // The model.
  std::vector<Row> rows{};
  bool is_write = false;
  bool is_cancelled = false;
  std::optional<Transfer> transfer{};
};

class Trial {
 public:
  Trial(std::uint64_t seed, const Folder& folder, Device device)
      : dice_{seed},
        engine_{{.threads = 1 + static_cast<unsigned>(dice_.below(4)),
                 .staging_limit = dice_.among({8 * mib, 256 * mib})}},
        in_file_{random_bytes(lanes * lane_size, seed)},
        file_{folder.write("file", in_file_), Mode::update, engine_} {
    for (std::size_t i = 0; i < lanes; ++i) {
      Bytes bytes = random_bytes(memory_size, seed + 1 + i);
      Buffer memory = upload(bytes, dice_.one_in(3) ? Device::host() : device);
      lanes_.push_back({i * lane_size, std::move(memory), Stream{device}, std::move(bytes)});
    }
  }

  void run_round() {
    if (dice_.one_in(3)) make_cold(file_.path());
    const bool is_harsh = dice_.one_in(2);
    {
      const Weather weather{dice_.below(UINT32_MAX), is_harsh};
      if (is_harsh && fake_driver() != nullptr && dice_.one_in(2)) {
        fake_driver()->fail_once(
            dice_.among({"cuMemcpyAsync", "cuEventRecord", "cuEventQuery", "cuLaunchKernel",
                         "cuStreamWaitValue32", "cuStreamWriteValue32", "cuMemHostRegister"}),
            static_cast<long>(dice_.below(6)), CUDA_ERROR_UNKNOWN);
      }
      for (Lane& lane : lanes_) start(lane);
      for (const Lane& lane : lanes_) {
        if (lane.is_cancelled) lane.transfer->cancel();
      }
      for (const Lane& lane : lanes_) ASSERT_TRUE(lane.transfer->wait_for(60s));
      if (fake_driver() != nullptr) fake_driver()->heal();
      has_failed_a_sync_ = has_failed_a_sync_ || weather.has_failed_a_sync();
    }
    const Bytes found = contents_of(file_.path());
    for (Lane& lane : lanes_) check(lane, found, is_harsh);
    ASSERT_TRUE(same_bytes(found, in_file_));
  }

  [[nodiscard]] int successes() const { return successes_; }
  [[nodiscard]] int failures() const { return failures_; }

 private:
  void start(Lane& lane) {
    lane.is_write = dice_.one_in(2);
    lane.is_cancelled = dice_.one_in(8);
    lane.rows.clear();
    TransferOptions options{.stream = lane.stream,
                            .enqueue = dice_.one_in(3),
                            .cache = dice_.among({Cache::automatic, Cache::keep, Cache::bypass}),
                            .durable = dice_.one_in(8)};
    if (!lane.memory.location().device.is_host())
      options.route = dice_.among({Route::automatic, Route::packed});
    switch (dice_.below(3)) {
      case 0: return start_range(lane, options);
      case 1: return start_rows(lane, options);
      default: return start_strided(lane, options);
    }
  }

  void start_range(Lane& lane, TransferOptions options) {
    const std::uint64_t length =
        dice_.one_in(2) ? lane_size - dice_.below(5000) : dice_.size(lane_size);
    const Row row = lane.rows.emplace_back(
        Row{lane.start + dice_.below(lane_size - length + 1), dice_.below(5000), length});
    if (options.route && !lane.is_write && options.cache != Cache::bypass && dice_.one_in(2))
      options.route = Route::pinned;
    options.checksum = dice_.one_in(4);
    const auto memory = lane.memory.span().subspan(row.position, length);
    lane.transfer = lane.is_write ? file_.write_async(memory, row.offset, options)
                                  : file_.read_async(memory, row.offset, options);
  }

  void start_rows(Lane& lane, const TransferOptions& options) {
    const std::uint64_t count = dice_.size(600);
    const std::uint64_t room = lane_size / count;
    const std::uint64_t turn = dice_.below(count);
    std::vector<std::uint64_t> offsets;
    std::vector<std::uint64_t> lengths;
    for (std::uint64_t i = 0, position = 0; i < count; position += lengths[i++]) {
      lengths.push_back(dice_.size(room) - 1);
      offsets.push_back(lane.start + ((turn + count - i) % count * room) +
                        dice_.below(room - lengths[i]));
      lane.rows.push_back({offsets[i], position, lengths[i]});
    }
    lane.transfer = lane.is_write ? file_.scatter_async(lane.memory, offsets, lengths, options)
                                  : file_.gather_async(lane.memory, offsets, lengths, options);
  }

  void start_strided(Lane& lane, const TransferOptions& options) {
    const std::uint64_t count = dice_.size(600);
    const std::uint64_t file_stride = dice_.size(lane_size / count);
    const std::uint64_t length = 1 + dice_.below(file_stride);
    const std::uint64_t memory_stride = length + dice_.below(length);
    for (std::uint64_t i = 0; i < count; ++i)
      lane.rows.push_back({lane.start + (i * file_stride), i * memory_stride, length});
    std::byte* const memory = lane.memory.data();
    lane.transfer =
        lane.is_write
            ? engine_.write_async({{ConstExtent{&file_, lane.start, length, memory, count,
                                                file_stride, memory_stride}}},
                                  options)
            : engine_.read_async(
                  {{Extent{&file_, lane.start, length, memory, count, file_stride, memory_stride}}},
                  options);
  }

  /// A transfer that succeeded moved exactly its rows. One that failed had a reason, and changed
  /// nothing but its rows.
  void check(Lane& lane, const Bytes& found_in_file, bool is_harsh) {
    const Bytes found_in_memory = download(lane.memory);
    std::optional<Report> report;
    try {
      report = lane.transfer->wait();
    } catch (const Error& error) {
      // Linux reports a lost page only once, so a file whose sync has failed refuses all later
      // ones.
      const bool has_cause =
          is_harsh || (has_failed_a_sync_ && error.details().operation == "sync");
      EXPECT_TRUE(error.code() == ErrorCode::cancelled ? lane.is_cancelled : has_cause)
          << error.what();
    }
    ++(report ? successes_ : failures_);
    std::uint64_t bytes = 0;
    for (const auto& [offset, position, length] : lane.rows) {
      const auto written =
          report ? part(lane.in_memory, position, length) : part(found_in_file, offset, length);
      const auto read =
          report ? part(in_file_, offset, length) : part(found_in_memory, position, length);
      put(lane.is_write ? written : read,
          lane.is_write ? &in_file_[offset] : &lane.in_memory[position]);
      bytes += length;
    }
    EXPECT_TRUE(same_bytes(found_in_memory, lane.in_memory));
    if (!report) return;
    EXPECT_EQ(report->bytes, bytes);
    if (report->crc32c) {
      EXPECT_EQ(report->crc32c, reference_crc(part(lane.in_memory, lane.rows[0].position, bytes)));
    }
  }

  Dice dice_;
  Engine engine_;
  Bytes in_file_;
  File file_;
  std::deque<Lane> lanes_;
  bool has_failed_a_sync_ = false;
  int successes_ = 0;
  int failures_ = 0;
};

using Faults = EngineTest;

TEST_F(Faults, NeverMakeAWrongByteOrAHang) {
  for_each_seed(20, [&](std::uint64_t seed, Tally& tally) {
    Trial trial{seed, folder(), gpu_or_host()};
    for (int round = 0; round < 6 && !HasFailure(); ++round) trial.run_round();
    tally.successes += trial.successes();
    tally.failures += trial.failures();
  });
}

}  // namespace
}  // namespace headrace::fault_test
