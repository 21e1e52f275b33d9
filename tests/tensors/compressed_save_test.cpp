#include <sys/stat.h>

#include <algorithm>
#include <atomic>

#include "support/accountant.hpp"
#include "support/models.hpp"
#include "tensors/save/plan.hpp"

namespace headrace::compressed_save_test {
namespace {

using Writes = std::vector<TensorWrite>;

constexpr std::size_t block = 256 * kib;

/// Tensors of awkward sizes, which start at odd addresses and fill several batches.
struct Assortment {
  Bytes data = weights((5 * block) + 64);
  std::vector<std::string> names;
  std::vector<std::pair<std::size_t, std::size_t>> ranges{
      {0, (4 * block) + 2}, {0, 0}, {2, block}, {1, block + 1}, {3, 1}, {6, block - 2}};

  Assortment() {
    for (std::size_t i = 0; i < 300; ++i) ranges.emplace_back(7 * i, 1 + (i % 40));
    for (std::size_t i = 0; i < ranges.size(); ++i) names.push_back(std::to_string(i));
  }

  /// The tensors take turns among these copies of `data`.
  [[nodiscard]] Writes writes(std::initializer_list<std::span<const std::byte>> copies) const {
    Writes all;
    for (const auto& [offset, size] : ranges) {
      const std::span memory = std::data(copies)[all.size() % copies.size()].subspan(offset, size);
      all.push_back(size % 2 == 0
                        ? TensorWrite{names[all.size()], DType::bfloat16, {size / 2}, memory}
                        : TensorWrite{names[all.size()], DType::uint8, {size}, memory});
    }
    return all;
  }
};

class CompressedSave : public TargetTest {
 protected:
  void TearDown() override { free_snapshot_memory(); }

  [[nodiscard]] std::filesystem::path path() const { return folder() / "m.hrz"; }

  /// The file that a save of these tensors gives.
  [[nodiscard]] Bytes saved(const Writes& writes, const SaveOptions& options = {}) const {
    save(path(), writes, options, engine());
    return contents_of(path());
  }
};

INSTANTIATE_TEST_SUITE_P(, CompressedSave, TargetTest::targets(), TargetTest::name);

TEST_P(CompressedSave, LoadsAsItWasAndReportsBothSizes) {
  const Assortment tensors;
  const Buffer memory = upload(tensors.data, target());
  const Report report = save(path(), tensors.writes({memory}), {}, engine());
  const Model model{path(), engine()};
  EXPECT_EQ(model.format(), Format::hrz);
  std::uint64_t bytes = 0;
  for (const TensorWrite& tensor : tensors.writes({tensors.data})) {
    ASSERT_TRUE(loaded(model, tensor.name) == as_text(tensor.memory)) << tensor.name;
    bytes += tensor.memory.size();
  }
  EXPECT_EQ(report.bytes, bytes);
  EXPECT_EQ(report.stored_bytes, std::filesystem::file_size(path()) - model.at("0").offset);
  EXPECT_LT(report.stored_bytes, bytes * 3 / 4);
  EXPECT_EQ(report.routes.at(route_or_host("staged")), report.stored_bytes);
  EXPECT_EQ(report.target, target());
}

TEST_P(CompressedSave, HoldsTheHeaderOfThePlainSave) {
  const Assortment tensors;
  const Buffer memory = upload(tensors.data, target());
  save(folder() / "m.safetensors", tensors.writes({tensors.data}), {}, engine());
  const std::size_t header_size = Model{folder() / "m.safetensors", engine()}.at("0").offset;
  const std::string header =
      as_text(contents_of(folder() / "m.safetensors")).substr(0, header_size);
  EXPECT_NE(as_text(saved(tensors.writes({memory}))).find(header), std::string::npos);
}

TEST_P(CompressedSave, GivesTheSameBytesWhereverTheTensorsAreAndHoweverTheyCome) {
  const Assortment tensors;
  const Bytes expected = saved(tensors.writes({tensors.data}));
  const Buffer memory = upload(tensors.data, target());
  const Writes mixed = tensors.writes({memory, memory, tensors.data});
  EXPECT_TRUE(saved(mixed) == expected);

  std::filesystem::remove(path());
  save_async(path(), mixed, {}, engine()).wait();
  EXPECT_TRUE(contents_of(path()) == expected);

  std::filesystem::remove(path());
  auto next = mixed.begin();
  save_each(
      path(), [&] { return next == mixed.end() ? std::nullopt : std::optional{*next++}; }, {},
      engine());
  EXPECT_TRUE(contents_of(path()) == expected);

  // These tasks are shorter than a block.
  use_engine(Engine{{.threads = 3, .staging_limit = 4 * mib}});
  EXPECT_TRUE(saved(mixed) == expected);
}

TEST_P(CompressedSave, AFileOfManyWritesEndsAtItsLastBlock) {
  const Bytes data = random_bytes(block);
  const Bytes zeros(block);
  const Buffer noise = upload(data, target());
  std::vector<std::string> names(6 * 128);
  Writes writes;
  // Each batch of 128 blocks makes a write, and the file ends far before its plain size.
  for (std::string& name : names) {
    const std::size_t i = writes.size();
    const std::span all = i % 128 < 18 ? noise.span() : std::span{zeros};
    const std::span memory = i % 128 < 24 ? all : all.first(3);
    writes.push_back({name = std::to_string(i), DType::uint8, {memory.size()}, memory});
  }
  std::atomic<int> allocations{0};
  {
    const IoFaults counter{[&](Call call, std::uint64_t) {
      if (call == Call::allocate) ++allocations;
      return Fault{};
    }};
    save(path(), writes, {}, engine());
  }
  EXPECT_LE(allocations, 2) << "each allocation waits for the writes in flight";
  struct stat status{};
  ASSERT_EQ(::stat(path().c_str(), &status), 0);
  EXPECT_LT(status.st_blocks * 512, status.st_size + static_cast<off_t>(mib));
  const Model model{path(), engine()};
  for (const TensorWrite& tensor : writes) {
    ASSERT_TRUE(loaded(model, tensor.name) == as_text(download(tensor.memory))) << tensor.name;
  }
}

TEST_P(CompressedSave, TinyTensorsShareTheirLaunchesAndWrites) {
  const Bytes data = weights(64);
  const Buffer memory = upload(data, target());
  std::vector<std::string> names(2000);
  Writes writes;
  for (std::string& name : names) {
    writes.push_back({name = std::to_string(writes.size()), DType::bfloat16, {32}, memory});
  }
  const auto driver_work = [] {
    const fake::Control* const driver = fake_driver();
    return driver == nullptr ? 0 : driver->calls("cuLaunchKernel") + driver->calls("cuMemcpyAsync");
  };
  const long before = driver_work();
  std::atomic<int> calls{0};
  const IoFaults counter{[&](Call call, std::uint64_t) {
    if (call == Call::write) ++calls;
    return Fault{};
  }};
  save(path(), writes, {}, engine());
  EXPECT_LT(calls, 10);
  EXPECT_LT(driver_work() - before, 50);
}

TEST_P(CompressedSave, WhatProgressThrowsAbandonsIt) {
  const Assortment tensors;
  const Buffer memory = upload(tensors.data, target());
  const auto give_up = [](Progress) { throw std::runtime_error{"tired"}; };
  EXPECT_THROW(save(path(), tensors.writes({memory}), {.on_progress = give_up}, engine()),
               std::runtime_error);
  EXPECT_TRUE(folder().names().empty());

  Progress last;
  const Report report =
      save(path(), tensors.writes({memory}),
           {.on_progress = [&](Progress progress) { last = progress; }}, engine());
  EXPECT_EQ(last.bytes, report.bytes);
  EXPECT_EQ(last.total_bytes, report.bytes);
}

using CompressedBatches = EngineTest;

TEST_F(CompressedBatches, MayBeCutAnywhereKeepAGivenHeaderAndBeCheckedBeforeTheCommit) {
  constexpr std::size_t size = (2 * block) + 6;
  Bytes data = weights(size + 2);
  const std::string header =
      safetensors_file(R"( {"late":{"dtype":"BF16","shape":[262147],"data_offsets":[2,524296]},)"
                       R"("early":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}  )");
  const std::filesystem::path original = folder().write("m.safetensors", header + as_text(data));
  const Model source{original, engine()};
  const auto rewrite = [&](const char* name, const tensors::CheckFiles& check) {
    std::size_t at = 0;
    const auto next = [&]() -> std::optional<tensors::TensorBatch> {
      if (at == size) return std::nullopt;
      const std::span piece = std::span{data}.subspan(2 + at, std::min(size - at, 100'001UL));
      tensors::TensorBatch batch{nullptr, {{0, std::exchange(at, at + piece.size()), piece}}};
      if (at == size) batch.pieces.push_back({1, 0, std::span{data}.first(2)});
      return batch;
    };
    tensors::SavePlan plan{tensors::find_save_target(folder() / name),
                           {source.at("late"), source.at("early")},
                           header};
    return plan.run({}, engine(), next, check);
  };
  const auto reject = [&](std::span<const std::filesystem::path> paths) {
    EXPECT_TRUE(loaded(Model{paths.front(), engine()}, "late") == as_text(part(data, 2, size)));
    throw std::domain_error{"rejected"};
  };
  EXPECT_THROW(rewrite("m.hrz", reject), std::domain_error);
  EXPECT_EQ(folder().names().size(), 1U);
  EXPECT_EQ(rewrite("m.hrz", {}).bytes, data.size());
  EXPECT_NE(as_text(contents_of(folder() / "m.hrz")).find(header), std::string::npos);
  EXPECT_EQ(rewrite("copy.safetensors", {}).bytes, data.size());
  EXPECT_TRUE(contents_of(folder() / "copy.safetensors") == contents_of(original));
}

class CompressedSaveFromFakeGpus : public FakeGpuTest {
 protected:
  void TearDown() override { free_snapshot_memory(); }

  [[nodiscard]] std::filesystem::path path() const { return folder() / "m.hrz"; }

  [[nodiscard]] Bytes saved_from_host(const Assortment& tensors) const {
    save(folder() / "host.hrz", tensors.writes({tensors.data}), {}, engine());
    return contents_of(folder() / "host.hrz");
  }
};

TEST_F(CompressedSaveFromFakeGpus, FollowsTheStreamOfEachGpu) {
  const Assortment tensors;
  const Bytes expected = saved_from_host(tensors);
  const Device other = Device::cuda(1);
  const std::array sources{upload(tensors.data, gpu), upload(tensors.data, other)};
  std::array copies{poisoned(tensors.data.size(), gpu), poisoned(tensors.data.size(), other)};
  const Writes writes = tensors.writes({copies[0], copies[1]});
  const Stream stream{gpu};
  const std::array streams{stream.view(), StreamView::from_native_handle(nullptr, other)};
  save_async(path(), writes, {}, engine()).wait();  // The first use of a GPU waits for its streams.
  for (std::size_t late = 0; late < 2; ++late) {
    copy(copies[1 - late], sources[1 - late]);
    fill(copies[late], 0);
    Gate gate{streams[late]};
    copy(copies[late], sources[late], streams[late]);
    const auto open_gate = [&, is_open = false](Progress) mutable {
      if (!std::exchange(is_open, true)) gate.open();
    };
    save(path(), writes, {.stream = stream, .on_progress = open_gate}, engine());
    EXPECT_TRUE(contents_of(path()) == expected);
  }
  std::filesystem::remove(path());
  const PendingSave pending = save_async(path(), writes, {}, engine());
  for (Buffer& memory : copies) fill(memory, 0);
  pending.wait();
  EXPECT_TRUE(contents_of(path()) == expected);
}

TEST_F(CompressedSaveFromFakeGpus, CallsNothingThatWaitsForOtherStreams) {
  const Assortment tensors;
  const Buffer memory = upload(tensors.data, gpu);
  const auto frees = [] {
    return fake_driver()->calls("cuMemFree") + fake_driver()->calls("cuMemHostUnregister");
  };
  const long before = frees();
  for (int round = 0; round < 2; ++round) {
    save(path(), tensors.writes({memory}), {}, engine());
    save_async(path(), tensors.writes({memory}), {}, engine()).wait();
  }
  EXPECT_EQ(frees(), before);
}

TEST_F(CompressedSaveFromFakeGpus, TakesBoundedMemoryFromTheEnginesAllocator) {
  const auto accountant = std::make_shared<Accountant>();
  use_engine(Engine{{.allocator = accountant}});
  const Assortment tensors;
  const Buffer memory = upload(tensors.data, gpu);
  save(path(), tensors.writes({memory}), {}, engine());
  EXPECT_EQ(accountant->total(MemoryKind::device), 192 * mib);
  EXPECT_TRUE(accountant->has_all_back());
}

TEST_F(CompressedSaveFromFakeGpus, GivesTheSameBytesWhereMemoryIsShort) {
  const Assortment tensors;
  const Bytes expected = saved_from_host(tensors);
  const Buffer memory = upload(tensors.data, gpu);
  fake_driver()->fail_once("cuMemAllocAsync", 1, CUDA_ERROR_OUT_OF_MEMORY);
  save(path(), tensors.writes({memory}), {}, engine());
  EXPECT_TRUE(contents_of(path()) == expected);

  std::filesystem::remove(path());
  fake_driver()->fail("cuMemHostRegister", 0, CUDA_ERROR_OUT_OF_MEMORY);
  fake_driver()->fail("cuMemHostAlloc", 0, CUDA_ERROR_OUT_OF_MEMORY);
  save_async(path(), tensors.writes({memory}), {}, engine()).wait();
  EXPECT_TRUE(contents_of(path()) == expected);
}

TEST_F(CompressedSaveFromFakeGpus, AFailedLaunchLeavesNothing) {
  const Assortment tensors;
  const Buffer memory = upload(tensors.data, gpu);
  for (const long successes : {0, 1, 3, 4}) {
    fake_driver()->fail_once("cuLaunchKernel", successes, CUDA_ERROR_LAUNCH_FAILED);
    EXPECT_TRUE(fails_with(ErrorCode::device, "launch",
                           [&] { save(path(), tensors.writes({memory}), {}, engine()); }));
    EXPECT_TRUE(folder().names().empty());
  }
}

}  // namespace
}  // namespace headrace::compressed_save_test
