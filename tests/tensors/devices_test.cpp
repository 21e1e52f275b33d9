// Several devices in one call. `fake/control.hpp` says which of the fake's GPUs are peers.

#include <numeric>
#include <stdexcept>

#include <fmt/core.h>

#include "cuda/peers.hpp"
#include "support/models.hpp"
#include "tensors/load/plan.hpp"

namespace headrace::devices_test {
namespace {

constexpr std::size_t size = (3 * mib) + 4;
using Routes = decltype(Report::routes);

template <typename Fixture>
class WithModel : public Fixture {
 protected:
  /// Its tensors are `a` and `b`.
  Model open() {
    const std::string header =
        fmt::format(R"({{"a":{{"dtype":"U8","shape":[{0}],"data_offsets":[0,{0}]}},)"
                    R"("b":{{"dtype":"U8","shape":[{0}],"data_offsets":[{0},{1}]}}}})",
                    size, 2 * size);
    return Model{this->folder().write("m.safetensors", safetensors_file(header, as_text(bytes_))),
                 this->engine()};
  }

  [[nodiscard]] std::span<const std::byte> a() const { return part(bytes_, 0, size); }
  [[nodiscard]] std::span<const std::byte> b() const { return part(bytes_, size, size); }

 private:
  Bytes bytes_ = random_bytes(2 * size);
};

using DevicesOnGpu = WithModel<GpuTest>;
using DevicesOnFakeGpu = WithModel<FakeGpuTest>;

TEST(Originals, GpusTakeEqualRunsOfTheFileAndTheHostNone) {
  const std::vector<Device> places{Device::host(), gpu, Device::cuda(1), gpu, Device::cuda(2)};
  std::vector<TensorInfo> stored(6);
  Bytes memory(100);
  std::vector<TensorRead> reads;
  std::vector<std::size_t> numbers;
  std::vector<Device> devices;
  for (std::size_t number = 0; number < stored.size(); ++number) {
    stored[number].offset = (stored.size() - number) * memory.size();
    reads.insert(reads.end(), places.size(), {.name = "", .memory = memory});
    numbers.insert(numbers.end(), places.size(), number);
    devices.insert(devices.end(), places.begin(), places.end());
  }
  reads[0].slice = {0};
  reads[5].dtype = DType::float16;
  std::vector<std::size_t> expected;
  for (const std::size_t original : {4U, 9U, 12U, 17U, 21U, 26U}) {
    expected.insert(expected.end(), places.size(), original);
  }
  expected[0] = 0;
  expected[5] = 5;
  EXPECT_EQ(tensors::originals_of(reads, numbers, devices, stored), expected);
}

TEST_F(DevicesOnGpu, OneTransferFillsTheHostAndAGpuWithCopiesOnBoth) {
  Buffer a_host = poisoned(size, {});
  Buffer b_host = poisoned(size, {});
  Buffer b_gpu = poisoned(size, gpu);
  Buffer b_again = poisoned(size + 1, gpu);
  std::vector<Report> told;
  const Transfer transfer = open().load_async(
      std::vector<TensorRead>{{"a", a_host}, {"b", b_host}, {"b", b_gpu}, {"b", b_again}},
      {.on_done = [&](const Report& report, const auto&) { told.push_back(report); }});
  const Report report = transfer.wait();
  EXPECT_TRUE(same_bytes(download(a_host), a()));
  EXPECT_TRUE(same_bytes(download(b_host), b()));
  EXPECT_TRUE(same_bytes(download(b_gpu), b()));
  EXPECT_TRUE(same_bytes(download(b_again.span().first(size)), b()));
  EXPECT_EQ(download(b_again.span().last(1)), Bytes{std::byte{poison}});
  EXPECT_EQ(report.routes,
            (Routes{{"host", size}, {"staged", size}, {"relayed", size}, {"local", size}}));
  EXPECT_EQ(report.bytes, 4 * size);
  EXPECT_EQ(report.target, gpu);
  EXPECT_EQ(transfer.progress().bytes, 2 * size);
  EXPECT_EQ(transfer.progress().total_bytes, 2 * size);
  ASSERT_EQ(told.size(), 1U);
  EXPECT_EQ(told[0].routes, report.routes);
}

TEST_F(DevicesOnGpu, BadMemoryIsRefusedBeforeAnyByteMoves) {
  const Model model = open();
  Buffer host = poisoned(size, {});
  Buffer memory = poisoned(size, gpu);
  const std::vector<TensorRead> too_small{{"a", host}, {"a", host.span().first(size - 1)}};
  const std::vector<TensorRead> overlapping{{"a", host}, {"b", memory}, {"b", host}};
  const std::vector<TensorRead> overrunning{{"a", host}, {"b", {memory.data() + (2 * mib), size}}};
  EXPECT_THROW(model.load(too_small), Error);
  EXPECT_THROW(model.load(overlapping), Error);
  EXPECT_THROW(model.load(overrunning), Error);
  EXPECT_TRUE(same_bytes(download(host), Bytes(size, std::byte{poison})));
}

TEST_F(DevicesOnGpu, ACancelEndsTheLoadOnEveryDevice) {
  const Model model = open();
  Buffer host = poisoned(size, {});
  Buffer memory = poisoned(size, gpu);
  const Stream stream{gpu};
  Gate gate{stream};
  const std::vector<TensorRead> reads{{"a", host}, {"b", memory}};
  const Transfer transfer = model.load_async(reads, {.stream = stream});
  EXPECT_FALSE(transfer.done());
  transfer.cancel();
  EXPECT_THROW(transfer.wait(), Error);
  EXPECT_EQ(transfer.progress().bytes, 0U);

  // The jobs that have ended still reach the scheduler, just before these.
  const Transfer next = model.load_async(reads, {.stream = stream});
  gate.open();
  EXPECT_EQ(next.wait().bytes, 2 * size);
  EXPECT_TRUE(same_bytes(download(host), a()));
}

TEST_F(DevicesOnGpu, ALoadWithCopiesWaitsInsteadOfQueuing) {
  Buffer first = poisoned(size, gpu);
  Buffer second = poisoned(size, gpu);
  const Stream stream{gpu};
  const Transfer transfer = open().load_async(std::vector<TensorRead>{{"a", first}, {"a", second}},
                                              {.stream = stream, .enqueue = true});
  EXPECT_TRUE(transfer.done());
  EXPECT_TRUE(same_bytes(download(second), a()));
  EXPECT_TRUE(transfer.wait().notes.at(0).starts_with("the call waited"));
}

TEST_F(DevicesOnFakeGpu, ARelayedLoadDoesNotWaitForOtherStreams) {
  const Model model = open();
  Buffer memory = poisoned(size, gpu);
  Buffer host = poisoned(size, {});
  const Stream unrelated{gpu};
  const Gate gate{unrelated};
  model.load(std::vector<TensorRead>{{"a", memory}, {"a", host}});
  EXPECT_FALSE(StreamView{unrelated}.done());
  EXPECT_TRUE(same_bytes(host, a()));
}

// The questions that decide on peer copies, as far as one GPU can answer them.
TEST_F(DevicesOnGpu, AGpuReachesItsOwnMemory) {
  const Buffer memory{size, gpu};
  EXPECT_TRUE(cuda::has_access(gpu, memory.data()));
  EXPECT_TRUE(cuda::copies_arrive(gpu, gpu));
}

TEST_F(DevicesOnFakeGpu, PeersThatLoseCopiesAreFoundOutAndParted) {
  Buffer first = poisoned(size, Device::cuda(1));
  Buffer second = poisoned(size, Device::cuda(3));
  const Report report = open().load(std::vector<TensorRead>{{"a", first}, {"a", second}});
  EXPECT_TRUE(same_bytes(download(second), a()));
  EXPECT_EQ(report.routes, (Routes{{"staged", size}, {"relayed", size}}));
  EXPECT_NE(report.notes.at(0).find("trial copy"), std::string::npos);
  EXPECT_FALSE(cuda::has_access(Device::cuda(1), second.data()));
}

TEST_F(DevicesOnFakeGpu, APeersPoolMemoryIsRelayed) {
  Buffer first = poisoned(size, gpu);
  Buffer pooled = poisoned(size, Device::cuda(1), {.kind = MemoryKind::stream_ordered});
  const Report report = open().load(std::vector<TensorRead>{{"a", first}, {"a", pooled}});
  EXPECT_TRUE(same_bytes(download(pooled), a()));
  EXPECT_EQ(report.routes, (Routes{{"staged", size}, {"relayed", size}}));
  EXPECT_NE(report.notes.at(0).find("grants no peer access"), std::string::npos);
  pooled = {};
  StreamView::from_native_handle(nullptr, Device::cuda(1)).synchronize();
}

TEST_F(DevicesOnFakeGpu, ACopyFollowsTheEarlierWorkOnItsGpu) {
  const Model model = open();
  Buffer first = poisoned(size, gpu);
  Buffer second = poisoned(size, Device::cuda(1));
  const auto stream = StreamView::from_native_handle(nullptr, Device::cuda(1));
  Gate gate{stream};
  fill(second, 0, stream);
  auto load = std::async(std::launch::async,
                         [&] { model.load(std::vector<TensorRead>{{"a", first}, {"a", second}}); });
  EXPECT_EQ(load.wait_for(100ms), std::future_status::timeout);
  gate.open();
  load.get();
  EXPECT_TRUE(same_bytes(download(second), a()));
}

// The fake aborts if a copy is still queued when its memory is freed.
TEST_F(DevicesOnFakeGpu, AFailedCopyEndsAllOthersFirst) {
  const Model model = open();
  for (long successes = 0; successes < 20; successes += 2) {
    std::vector<Buffer> buffers;
    std::vector<TensorRead> reads;
    for (int index = 0; index < 8; ++index) {
      reads.push_back({index < 4 ? "a" : "b", buffers.emplace_back(size, Device::cuda(index % 4))});
    }
    if (successes == 0) model.load(reads);  // The trials of the peers make copies too.
    fake_driver()->fail_once("cuMemcpyAsync", successes, CUDA_ERROR_UNKNOWN);
    EXPECT_THROW(model.load(reads), Error) << successes;
    fake_driver()->heal();
  }
}

TEST_F(DevicesOnFakeGpu, AFailureOnOneGpuAbandonsTheWholeSave) {
  const Buffer first = upload(a(), gpu);
  const Buffer second = upload(b(), Device::cuda(1));
  const std::vector<TensorWrite> writes{{"a", DType::uint8, {size}, first},
                                        {"b", DType::uint8, {size}, second},
                                        {"c", DType::uint8, {size}, a()}};
  const std::filesystem::path path = folder().write("m.safetensors", "old");
  for (long successes = 0; successes < 4; ++successes) {
    fake_driver()->fail_once("cuMemcpyAsync", successes, CUDA_ERROR_UNKNOWN);
    EXPECT_TRUE(fails_with(ErrorCode::device, "copy from the GPU",
                           [&] { save(path, writes, {}, engine()); }));
    fake_driver()->heal();
    EXPECT_EQ(as_text(contents_of(path)), "old");
    EXPECT_EQ(folder().names().size(), 1U);
  }
  EXPECT_EQ(save(path, writes, {}, engine()).bytes, 3 * size);
}

TEST_F(DevicesOnFakeGpu, ChunksGoToTheDevicesInTurn) {
  const auto path = folder().write("raw", as_text(a()));
  const Stream first{Device::cuda(3)};
  const Stream second{gpu};
  ChunkOptions options{
      .size = 256 * kib, .devices = {first.device(), gpu}, .streams = {first, second}};
  std::size_t count = 0;
  for (const Chunk& chunk : chunks(path, options, engine())) {
    EXPECT_EQ(chunk.memory.location().device, options.devices[count++ % 2]);
    EXPECT_TRUE(same_bytes(download(chunk.memory), a().subspan(chunk.first_row, chunk.shape[0])));
  }
  EXPECT_EQ(count, 13U);
  options.streams = {second, first};
  EXPECT_THROW((void)chunks(path, options, engine()), Error);
}

TEST_F(DevicesOnFakeGpu, LinesAreCopiedOneByOneWhereTheDriverRefusesTheirStride) {
  std::vector<float> wide(std::size_t{2} * 6);
  std::iota(wide.begin(), wide.end(), 0.0F);
  const std::vector<float> swap{0, 1, 1, 0};
  const Buffer stored = upload(std::as_bytes(std::span{wide}), gpu);
  std::vector<float> result(wide.size());
  fake_driver()->fail("cuMemcpy2DAsync", 0, CUDA_ERROR_INVALID_VALUE);
  const MatmulReport report =
      matmul(ConstMatrix{.memory = std::as_bytes(std::span{swap}), .shape = {2, 2}},
             ConstMatrix{.memory = stored, .shape = {2, 6}},
             Matrix{.memory = std::as_writable_bytes(std::span{result}), .shape = {2, 6}},
             {.devices = {gpu, gpu}}, engine());
  EXPECT_EQ(result, (std::vector<float>{6, 7, 8, 9, 10, 11, 0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(report.routes.at("local"), stored.size());
}

TEST_F(DevicesOnFakeGpu, AFailureOnOneGpuAbandonsTheWholeProduct) {
  const std::vector<float> ones(std::size_t{64} * 64, 1);
  const ConstMatrix matrix{.memory = std::as_bytes(std::span{ones}), .shape = {64, 64}};
  const std::filesystem::path out = folder() / "c.npy";
  MatmulOptions options{.devices = {gpu, Device::cuda(1), Device::cuda(2)}};
  fake_driver()->fail_once("cublasGemmEx", 1, CUDA_ERROR_UNKNOWN);
  EXPECT_THROW(matmul(matrix, matrix, out, options, engine()), Error);
  fake_driver()->heal();
  options.on_progress = [](double) { throw std::domain_error{"enough"}; };
  EXPECT_THROW(matmul(matrix, matrix, out, options, engine()), std::domain_error);
  EXPECT_FALSE(std::filesystem::exists(out));
}

}  // namespace
}  // namespace headrace::devices_test
