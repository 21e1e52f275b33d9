#include <algorithm>
#include <fstream>
#include <map>

#include <fmt/core.h>

#include "cluster/world.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

/// Matrices of bytes, of uneven sizes.
struct Weights {
  explicit Weights(std::uint64_t seed = 1) {
    for (const Shape& shape : std::vector<Shape>{
             {1500, 2048}, {3, 5}, {0, 4}, {700, 1001}, {2, 300'000}, {257, 1024}, {1, 1}}) {
      const std::string name = fmt::format("w{}", shapes.size());
      shapes[name] = shape;
      size += (values[name] = random_bytes(shape[0] * shape[1], seed + shapes.size())).size();
    }
  }

  /// In shards, with checksums.
  void save_to(const fs::path& folder) const {
    std::vector<TensorWrite> writes;
    for (const auto& [name, shape] : shapes)
      writes.push_back({name, DType::uint8, shape, values.at(name)});
    save(folder, writes, {.max_shard_size = mib}, Engine{});
  }

  /// One file with no checksums, whose tensors can be cut up.
  [[nodiscard]] std::string as_file() const {
    std::string header;
    std::string data;
    for (const auto& [name, shape] : shapes) {
      header += fmt::format(R"({}"{}":{{"dtype":"U8","shape":[{},{}],"data_offsets":[{},{}]}})",
                            header.empty() ? '{' : ',', name, shape[0], shape[1], data.size(),
                            data.size() + values.at(name).size());
      data += as_text(values.at(name));
    }
    return safetensors_file(header + "}", data);
  }

  /// This rank's rows or columns.
  [[nodiscard]] Bytes own_part(const std::string& name, std::size_t axis) const {
    const Shape& shape = shapes.at(name);
    const std::uint64_t each = (shape[axis] + world().size() - 1) / world().size();
    Bytes bytes;
    for (std::size_t i = 0; const std::byte value : values.at(name)) {
      if ((axis == 0 ? i / shape[1] : i % shape[1]) / each == world().rank())
        bytes.push_back(value);
      ++i;
    }
    return bytes;
  }

  std::map<std::string, Shape> shapes;
  std::map<std::string, Bytes> values;
  std::uint64_t size = 0;
};

/// What a rank asks for, and memory for it.
struct Wishes {
  void add(const Model& model, TensorRead read, Device device) {
    const std::uint64_t size = bytes_of(model.at(read.name), read.slice, read.dtype);
    read.memory = memory.emplace_back(poisoned(size, device));
    reads.push_back(std::move(read));
  }

  std::vector<Buffer> memory;
  std::vector<TensorRead> reads;
};

class LoadOnRanks : public RanksTest {
 protected:
  [[nodiscard]] fs::path saved() const {
    if (is_first()) weights.save_to(shared("model"));
    barrier();
    return shared("model");
  }

  [[nodiscard]] Model open(const fs::path& path) const {
    return open_model(world(), path, engine());
  }

  static Wishes everything(const Model& model, Device device = target()) {
    Wishes wishes;
    for (const TensorInfo& tensor : model.tensors()) wishes.add(model, {tensor.name}, device);
    return wishes;
  }

  void expect_whole(const Wishes& wishes) const {
    for (const TensorRead& read : wishes.reads) {
      EXPECT_TRUE(same_bytes(download(read.memory), weights.values.at(std::string{read.name})))
          << read.name;
    }
  }

  Weights weights;
};

INSTANTIATE_TEST_SUITE_P(Targets, LoadOnRanks, TargetTest::targets(), TargetTest::name);

TEST_P(LoadOnRanks, AReplicatedLoadReadsAndChecksEachByteOnce) {
  const Model model = open(saved());
  const Wishes wishes = everything(model);
  Report report = load(world(), model, wishes.reads);
  expect_whole(wishes);
  EXPECT_EQ(sum_over_ranks(bytes_read(engine())), weights.size);
  EXPECT_EQ(sum_over_ranks(report.verified_bytes), weights.size);
  EXPECT_EQ(report.bytes, weights.size);
  EXPECT_EQ(report.routes["ranks"], weights.size - bytes_read(engine()));
  EXPECT_EQ(report.target, target());
}

TEST_P(LoadOnRanks, ATensorThatOneRankWantsTransposedIsReadByAll) {
  const Model model = open(saved());
  Wishes wishes;
  wishes.add(model, {.name = "w1", .strides = is_first() ? Strides{1, 3} : Strides{}}, target());
  load(world(), model, wishes.reads);
  Bytes expected = weights.values.at("w1");
  for (std::size_t i = 0; is_first() && i < expected.size(); ++i) {
    expected[(i % 5 * 3) + (i / 5)] = weights.values.at("w1")[i];
  }
  EXPECT_TRUE(same_bytes(download(wishes.memory.front()), expected));
  EXPECT_EQ(bytes_read(engine()), expected.size());
}

TEST_P(LoadOnRanks, TensorsWithoutChecksumsAreCutToEvenTheRanksOut) {
  const Model model = open(write_shared("plain.safetensors", weights.as_file()));
  const Wishes wishes = everything(model);
  load(world(), model, wishes.reads);
  expect_whole(wishes);
  EXPECT_EQ(sum_over_ranks(bytes_read(engine())), weights.size);
  EXPECT_LE(bytes_read(engine()), (weights.size / world().size()) + (512 * kib));
}

TEST_P(LoadOnRanks, ReadingGoesOnWhileAPartIsShared) {
  const Model model = open(write_shared("plain.safetensors", weights.as_file()));
  const Wishes wishes = everything(model);
  int rounds = 0;
  // The first round takes about 256 KiB of each rank, and is held up until far more is read.
  Detour slow{Device::host(), [&] {
                if (rounds++ > 0) return;
                EXPECT_TRUE(eventually([&] { return bytes_read(engine()) > 768 * kib; }));
              }};
  load(slow, model, wishes.reads);
  expect_whole(wishes);
  EXPECT_EQ(rounds > 3, world().size() > 1);
}

TEST_P(LoadOnRanks, ATransportMayTakeGpuMemory) {
  const Model model = open(saved());
  Detour ranks{target()};
  for (const Device device : {target(), Device::host()}) {
    const Wishes wishes = everything(model, device);
    load(ranks, model, wishes.reads);
    expect_whole(wishes);
  }
}

TEST_P(LoadOnRanks, ATensorParallelLoadMovesOnlyTheSlices) {
  const Model model = open(saved());
  for (const std::size_t axis : {0U, 1U}) {
    Wishes wishes;
    for (const TensorInfo& tensor : model.tensors()) {
      const Slice slice = slice_for(world(), tensor, axis == 0 ? 0 : -1);
      wishes.add(model, {.name = tensor.name, .slice = slice}, target());
    }
    const auto sent = [&] {
      if (target().is_host() || fake_driver() == nullptr) return bytes_read(engine());
      return static_cast<std::uint64_t>(fake_driver()->calls("byte to a GPU"));
    };
    const std::uint64_t before = sent();
    load(world(), model, wishes.reads);
    const std::uint64_t moved = sent() - before;
    std::uint64_t wanted = 0;
    for (const TensorRead& read : wishes.reads) {
      const Bytes expected = weights.own_part(std::string{read.name}, axis);
      EXPECT_TRUE(same_bytes(download(read.memory), expected)) << read.name;
      wanted += expected.size();
    }
    EXPECT_GE(moved, wanted);
    EXPECT_LE(moved, wanted * 11 / 10);
  }
}

TEST_P(LoadOnRanks, RanksMayWantDifferentThingsInAnyOrder) {
  const Model model = open(write_shared("plain.safetensors", weights.as_file()));
  Wishes wishes;
  const Device device = is_first() ? target() : Device::host();
  wishes.add(model, {.name = "w0", .dtype = DType::int16}, device);
  wishes.add(model, {.name = "w3", .dtype = is_last() ? DType::int16 : DType::uint8}, device);
  wishes.add(model, {.name = is_last() ? "w4" : "w5"}, device);
  wishes.add(model, {.name = "w0", .dtype = DType::int16}, device);
  if (is_last()) std::ranges::reverse(wishes.reads);
  load(world(), model, wishes.reads);
  for (const TensorRead& read : wishes.reads) {
    Bytes expected;
    for (const std::byte value : weights.values.at(std::string{read.name})) {
      expected.push_back(value);
      if (read.dtype == DType::int16) expected.emplace_back();
    }
    EXPECT_TRUE(same_bytes(download(read.memory), expected)) << read.name;
  }
}

TEST_P(LoadOnRanks, SharedBytesFollowTheEarlierWorkOnTheStream) {
  const Model model = open(saved());
  const Wishes wishes = everything(model);
  const Stream stream{target()};
  for (const TensorRead& read : wishes.reads) fill(read.memory, 7, stream);
  load(world(), model, wishes.reads, {.stream = stream});
  stream.synchronize();
  expect_whole(wishes);
}

TEST_P(LoadOnRanks, OneRanksBadRequestFailsAllAndTheyGoOn) {
  const Model model = open(saved());
  const Wishes wishes = everything(model);
  const auto fails = [&](ErrorCode code, std::string_view words, const TensorRead& last_ranks) {
    std::vector<TensorRead> reads = wishes.reads;
    if (is_last()) reads.back() = last_ranks;
    return fails_with(code, words, [&] { load(world(), model, reads); });
  };
  const std::span memory = wishes.reads.front().memory;
  EXPECT_TRUE(fails(ErrorCode::no_tensor, "absent", {"absent", memory}));
  EXPECT_TRUE(fails(ErrorCode::out_of_range, "too small", {"w1", memory.first(1)}));
  EXPECT_TRUE(fails(ErrorCode::invalid_argument, "overlaps", {"w1", memory}));
  const std::string culprit = is_last() ? "" : fmt::format("on rank {},", world().size() - 1);
  EXPECT_TRUE(fails(ErrorCode::no_tensor, culprit, {"absent", memory}));
  load(world(), model, wishes.reads);
  expect_whole(wishes);
}

TEST_P(LoadOnRanks, ADamagedTensorFailsAllRanks) {
  const fs::path path = saved();
  if (is_first()) {
    const Model model{path, engine()};
    std::fstream file{model.files()[model.at("w4").file]};
    file.seekp(static_cast<std::streamoff>(model.at("w4").offset + 5)) << "damage";
  }
  barrier();
  const Model model = open(path);
  EXPECT_TRUE(fails_with(ErrorCode::bad_checksum, "w4",
                         [&] { load(world(), model, everything(model).reads); }));
}

TEST_P(LoadOnRanks, ADriverErrorAtAnyMomentFailsAllRanksOrNone) {
  if (target().is_host() || fake_driver() == nullptr) GTEST_SKIP() << "it needs the fake driver";
  const Model model = open(saved());
  long successes = 0;
  for (bool has_failed = true; has_failed; successes += 2) {
    const Wishes wishes = everything(model);
    if (is_last()) fake_driver()->fail("cuMemcpyAsync", successes, CUDA_ERROR_UNKNOWN);
    has_failed = common_outcome([&] { load(world(), model, wishes.reads); }).has_value();
    fake_driver()->heal();
    if (!has_failed) expect_whole(wishes);
  }
  EXPECT_GT(successes, 2);
}

TEST_P(LoadOnRanks, RanksMayHaveCopiesOfAModelButNotDifferentSaves) {
  weights.save_to(folder() / "copy");
  const Model model = open(folder() / "copy");
  const Wishes wishes = everything(model);
  load(world(), model, wishes.reads);
  expect_whole(wishes);

  EXPECT_TRUE(fails_with(ErrorCode::not_found, "absent",
                         [&] { std::ignore = open(folder() / (is_last() ? "absent" : "copy")); }));
  if (world().size() == 1) return;
  Weights{is_last() ? 100U : 1U}.save_to(folder() / "other");
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "has another model",
                         [&] { std::ignore = open(folder() / "other"); }));
  const fs::path plain = folder().write("plain", Weights{is_last() ? 100U : 1U}.as_file());
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "has another model",
                         [&] { std::ignore = open(plain); }));
}

/// Between two meetings, rank 0 puts another file in the place of the one that it has opened.
class Replacing final : public Ranks {
 public:
  Replacing(fs::path from, fs::path to) : from_{std::move(from)}, to_{std::move(to)} {}
  [[nodiscard]] std::size_t rank() const override { return world().rank(); }
  [[nodiscard]] std::size_t size() const override { return world().size(); }
  [[nodiscard]] Device device() const override { return Device::host(); }
  void share(std::span<std::byte> memory, std::span<const std::uint64_t> sizes) override {
    world().share(memory, sizes);
  }
  std::vector<std::string> all_gather(std::string_view message) override {
    ++meetings_;
    if (is_first() && meetings_ == 2) {
      fs::rename(from_, to_);
      barrier();
    }
    std::vector<std::string> messages = world().all_gather(message);
    if (!is_first() && meetings_ == 1) barrier();
    return messages;
  }

 private:
  fs::path from_;
  fs::path to_;
  int meetings_ = 0;
};

TEST_P(LoadOnRanks, AllOpenTheSameSaveWhileItIsReplaced) {
  const fs::path path = write_shared("model.safetensors", Weights{100}.as_file());
  Replacing ranks{write_shared("next.safetensors", weights.as_file()), path};
  const Model model = open_model(ranks, path, engine());
  const Wishes wishes = everything(model);
  load(world(), model, wishes.reads);
  expect_whole(wishes);
}

TEST_P(LoadOnRanks, RanksThatMakeDifferentCallsAreAllRefused) {
  if (world().size() == 1) GTEST_SKIP() << "it needs two ranks";
  const Model model = open(saved());
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "Make the same calls", [&] {
    is_last() ? save(world(), shared("out"), {}, {}, {}, engine()) : load(world(), model, {});
  }));
}

TEST_P(LoadOnRanks, AnAxisThatATensorLacksIsRefused) {
  for (const int axis : {2, -3}) {
    EXPECT_TRUE(fails_with(ErrorCode::out_of_range, "has no axis", [&] {
      std::ignore = slice_for(world(), {.name = "w", .shape = {4, 4}}, axis);
    }));
  }
}

}  // namespace
}  // namespace headrace
