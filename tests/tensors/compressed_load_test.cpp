#include <fstream>
#include <thread>

#include "support/accountant.hpp"
#include "support/models.hpp"

namespace headrace::compressed_load_test {
namespace {

using Reads = std::vector<TensorRead>;
using Writes = std::vector<TensorWrite>;

constexpr std::size_t block = 256 * kib;
constexpr std::size_t row = 4 * kib;

/// With these tasks, a few megabytes make several batches.
EngineOptions small_tasks() { return {.threads = 4, .staging_limit = 18 * mib}; }

template <typename Fixture>
class WithModel : public Fixture {
 protected:
  /// Its tensors `a` and `b` have rows of bfloat16, and each ends within a block.
  Model open(std::size_t size = (9 * block) + row) {
    data_ = weights(2 * size);
    const Shape shape{size / row, row / 2};
    save(path(), Writes{{"a", DType::bfloat16, shape, a()}, {"b", DType::bfloat16, shape, b()}}, {},
         this->engine());
    return Model{path(), this->engine()};
  }

  [[nodiscard]] std::filesystem::path path() const { return this->folder() / "m.hrz"; }
  [[nodiscard]] std::span<const std::byte> a() const { return part(data_, 0, data_.size() / 2); }
  [[nodiscard]] std::span<const std::byte> b() const {
    return std::span{data_}.subspan(a().size());
  }

  /// Loads both tensors whole, and checks them.
  // NOLINTNEXTLINE(modernize-use-nodiscard): most tests need only the check.
  Report check_load(const Model& model, Device device, const TransferOptions& options = {}) const {
    Buffer memory = poisoned(data_.size(), device);
    Report report = model.load(
        Reads{{"a", memory.span().first(a().size())}, {"b", memory.span().last(b().size())}},
        options);
    EXPECT_TRUE(same_bytes(download(memory), data_));
    return report;
  }

 private:
  Bytes data_;
};

using CompressedLoad = WithModel<TargetTest>;
using CompressedLoadToGpu = WithModel<GpuTest>;
using CompressedLoadToFakeGpus = WithModel<FakeGpuTest>;

INSTANTIATE_TEST_SUITE_P(, CompressedLoad, TargetTest::targets(), TargetTest::name);

TEST_P(CompressedLoad, MovesTheStoredBytesAndChecksThePlainOnes) {
  use_engine(Engine{small_tasks()});
  const Model model = open((50 * block) + row);
  const Report report = check_load(model, target());
  EXPECT_EQ(report.bytes, 2 * a().size());
  EXPECT_EQ(report.verified_bytes, report.bytes);
  EXPECT_EQ(report.stored_bytes, std::filesystem::file_size(path()) - model.at("a").offset);
  EXPECT_EQ(report.routes.size(), 1U);
  EXPECT_EQ(report.routes.begin()->second, report.stored_bytes);
}

TEST_P(CompressedLoad, FillsAnOddAddressAndNothingAroundIt) {
  use_engine(Engine{small_tasks()});
  const Model model = open((40 * block) + row);
  Buffer memory = poisoned(a().size() + 2, target());
  model.load(Reads{{"a", memory.span().subspan(1, a().size())}});
  Bytes expected(memory.size(), std::byte{poison});
  put(a(), &expected[1]);
  EXPECT_TRUE(same_bytes(download(memory), expected));
}

TEST_P(CompressedLoad, ASliceOfRowsReadsOnlyItsBlocks) {
  const Model model = open();
  constexpr std::int64_t first = (3 * block / row) - 1;
  Buffer memory = poisoned(2 * row, target());
  const Report report = model.load(Reads{{"b", memory, {Range{first, first + 2}}}});
  EXPECT_TRUE(same_bytes(download(memory), b().subspan(first * row, 2 * row)));
  EXPECT_EQ(report.verified_bytes, 2 * row);
  EXPECT_GT(report.stored_bytes, block);
  EXPECT_LT(report.stored_bytes, 2 * block);
}

TEST_P(CompressedLoad, NamesTheDamagedTensorAndBlock) {
  const Model model = open();
  {
    std::fstream file{path(), std::ios::in | std::ios::out | std::ios::binary};
    const auto offset = static_cast<std::streamoff>(model.at("b").offset + (block / 4));
    const int byte = file.seekg(offset).get();
    file.seekp(offset).put(static_cast<char>(byte ^ 0x10));
  }
  const Model damaged{path(), engine()};
  Buffer memory{2 * b().size(), target()};
  for (const TensorRead& read :
       Reads{{"b", memory}, {"b", memory, {}, DType::float32}, {"b", memory, {Range{0, 1}}}}) {
    EXPECT_TRUE(fails_with(ErrorCode::bad_checksum, "'b' is damaged: its block 0",
                           [&] { damaged.load({&read, 1}); }));
  }
  EXPECT_TRUE(loaded(damaged, "a", target()) == as_text(a()));
}

TEST_P(CompressedLoad, AFailedReadEndsItAndTheNextOneWorks) {
  use_engine(Engine{small_tasks()});
  const Model model = open((30 * block) + row);
  Buffer memory{b().size(), target()};
  {
    const std::uint64_t late = model.at("b").offset + (b().size() / 2);
    const IoFaults faults{[&](Call /*call*/, std::uint64_t offset) {
      return Fault{.error = offset > late ? EIO : 0};
    }};
    EXPECT_THROW(model.load(Reads{{"b", memory}}, {.cache = Cache::bypass}), Error);
  }
  check_load(model, target());
}

TEST_P(CompressedLoad, SeveralRunAtOnce) {
  use_engine(Engine{small_tasks()});
  const Model model = open((20 * block) + row);
  std::vector<std::jthread> threads;
  for (int i = 0; i < 4; ++i) threads.emplace_back([&] { check_load(model, target()); });
}

TEST_P(CompressedLoad, TheSettingsThatItsErrorAsksForAreEnough) {
  open();
  const auto check_with = [&](unsigned threads, std::size_t limit) {
    check_load(Model{path(), Engine{{.threads = threads, .staging_limit = limit}}}, target());
  };
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, "4 threads, and a staging limit of 18 MiB",
                         [&] { check_with(4, 17 * mib); }));
  check_with(4, 18 * mib);
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, "127 threads, and a staging limit of 448 MiB",
                         [&] { check_with(128, gib); }));
  check_with(127, 448 * mib);
}

TEST_F(CompressedLoadToGpu, TakesAnyRouteAndFollowsTheStream) {
  const Model model = open();
  for (const Route route : {Route::staged, Route::packed, Route::pinned}) {
    const Report report = check_load(model, gpu, {.route = route});
    EXPECT_EQ(report.routes.at(std::string{to_string(route)}), report.stored_bytes);
  }
  const Stream stream{gpu};
  Buffer memory{a().size(), gpu};
  Gate gate{stream};
  fill(memory, 0, stream);
  const Transfer transfer = model.load_async(Reads{{"a", memory}}, {.stream = stream});
  EXPECT_FALSE(transfer.done());
  gate.open();
  transfer.wait();
  EXPECT_TRUE(same_bytes(download(memory), a()));
}

TEST_F(CompressedLoadToFakeGpus, IsDecodedOnceForSeveralDevices) {
  const Model model = open();
  std::vector<Buffer> copies;
  Reads reads;
  for (const Device device : {gpu, Device::cuda(1), Device::cuda(2), Device::host()}) {
    reads.push_back({"a", copies.emplace_back(poisoned(a().size(), device))});
  }
  const Report report = model.load(reads);
  for (const Buffer& copy : copies) EXPECT_TRUE(same_bytes(download(copy), a()));
  EXPECT_EQ(report.bytes, 4 * a().size());
  EXPECT_EQ(model.at("a").compressed_bytes, report.routes.at("staged"));
}

TEST_F(CompressedLoadToFakeGpus, ReusesItsScratch) {
  const Model model = open((100 * block) + row);
  const auto accountant = std::make_shared<Accountant>();
  EngineOptions options = small_tasks();
  options.allocator = accountant;
  const Report report = check_load(Model{path(), Engine{options}}, gpu);
  // Of its 100 tasks of 512 KiB, 40 may wait and 8 be in flight. Buffers come 8 at a time.
  EXPECT_LE(accountant->total(MemoryKind::device), 29 * mib);
  EXPECT_GT(report.stored_bytes, 30 * mib);
  EXPECT_TRUE(accountant->has_all_back());
}

TEST_F(CompressedLoadToFakeGpus, AFailureOfTheDriverEndsItAndTheNextOneWorks) {
  use_engine(Engine{small_tasks()});
  const Model model = open((30 * block) + row);
  Buffer memory{2 * a().size(), gpu};
  for (const DType dtype : {DType::bfloat16, DType::float32}) {
    for (const char* function : {"cuLaunchKernel", "cuEventRecord"}) {
      fake_driver()->fail_once(function, 0, CUDA_ERROR_LAUNCH_FAILED);
      EXPECT_THROW(model.load(Reads{{"a", memory, {}, dtype}}), Error) << function;
    }
  }
  check_load(model, gpu);
}

}  // namespace
}  // namespace headrace::compressed_load_test
