// Types, orders and kinds of file are covered from Python, against NumPy.

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <fstream>
#include <random>
#include <thread>

#include <fmt/core.h>

#include <headrace/matmul.hpp>

#include "support/models.hpp"
#include "transfer/access.hpp"

namespace headrace::matmul_test {
namespace {

using Floats = std::vector<float>;

constexpr std::uint64_t rows = 150;
constexpr std::uint64_t depth = 170;
constexpr std::uint64_t columns = 130;
constexpr std::uint64_t tight = 48 * kib;

/// Small whole numbers, whose product is exact in any order.
Floats whole_numbers(std::size_t count, unsigned seed) {
  std::mt19937 random{seed};
  Floats numbers(count);
  for (float& number : numbers) number = static_cast<float>(random() % 17) - 8;
  return numbers;
}

std::span<const std::byte> bytes_in(const Floats& numbers) {
  return std::as_bytes(std::span{numbers});
}

/// Two factors, as files too, and their product.
struct Example {
  Floats a = whole_numbers(rows * depth, 1);
  Floats b = whole_numbers(depth * columns, 2);
  Floats product = Floats(rows * columns);
  std::filesystem::path a_file;
  std::filesystem::path b_file;
  std::filesystem::path out_file;

  explicit Example(const Folder& folder) : out_file{folder / "c.npy"} {
    for (std::size_t i = 0; i < product.size(); ++i) {
      for (std::size_t k = 0; k < depth; ++k) {
        product[i] += a[(i / columns * depth) + k] * b[(k * columns) + (i % columns)];
      }
    }
    constexpr auto header = "{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {})}}";
    a_file = folder.write("a.npy", npy_file(fmt::format(header, rows, depth), as_text(a)));
    b_file = folder.write("b.npy", npy_file(fmt::format(header, depth, columns), as_text(b)));
  }

  /// NOLINTNEXTLINE(modernize-use-nodiscard)
  MatmulReport to_file(const MatmulOptions& options, const Engine& engine) const {
    return matmul(a_file, b_file, out_file, options, engine);
  }

  [[nodiscard]] bool file_is_right(const Engine& engine) const {
    const Model model{out_file, engine};
    return loaded(model, model.tensors().front().name) == as_text(product);
  }
};

Matrix result_in(std::span<std::byte> memory) {
  return {.memory = memory, .shape = {rows, columns}};
}

class Matmul : public TargetTest {
 protected:
  static MatmulOptions options() { return {.device = target(), .memory_limit = tight}; }

  /// A failure must leave an earlier result, and nothing else.
  void expect_clean_failure(ErrorCode code, std::string_view words, const MatmulOptions& how) {
    const std::string earlier = as_text(contents_of(example.a_file));
    folder().write("c.npy", earlier);
    EXPECT_TRUE(fails_with(code, words, [&] { example.to_file(how, engine()); }));
    EXPECT_EQ(as_text(contents_of(example.out_file)), earlier);
    EXPECT_EQ(folder().names(), (std::vector<std::string>{"a.npy", "b.npy", "c.npy"}));
  }

  const Example example{folder()};  // NOLINT(*-non-private-*)
};

INSTANTIATE_TEST_SUITE_P(On, Matmul, TargetTest::targets(), TargetTest::name);

TEST_P(Matmul, FilesGiveAFileAndATrueReport) {
  const MatmulReport report = example.to_file(options(), engine());
  EXPECT_TRUE(example.file_is_right(engine()));
  EXPECT_EQ(report.target, target());
  EXPECT_EQ(report.shape, (Shape{rows, columns}));
  EXPECT_EQ(report.operations, 2 * rows * depth * columns);
  EXPECT_EQ(report.written_bytes, 4 * rows * columns);
  EXPECT_LE(report.memory_bytes, tight);
  std::uint64_t read = 0;
  for (const Counters& counters : engine().counters()) {
    const bool counts = counters.direction == Direction::read && counters.device == target();
    read += counts ? counters.bytes : 0;
  }
  // The check above read the result to the host.
  EXPECT_EQ(report.read_bytes + (target().is_host() ? report.written_bytes : 0), read);
  EXPECT_EQ(report.bytes, report.read_bytes + report.written_bytes);
  for (const double busy : {report.read_seconds, report.arithmetic_seconds, report.write_seconds}) {
    EXPECT_GT(busy, 0);
    EXPECT_LE(busy, report.seconds);
  }
}

TEST_P(Matmul, MemoryOfAnyAlignmentIsReadAndFilledExactly) {
  for (const std::size_t shift : {0U, 1U}) {
    Buffer a = poisoned(shift + (4 * rows * depth), target());
    copy(a.span().subspan(shift), bytes_in(example.a));
    Buffer out = poisoned(64 + (4 * rows * columns) + 64, target());
    const MatmulReport report =
        matmul(ConstMatrix{.memory = a.span().subspan(shift), .shape = {rows, depth}},
               ConstMatrix{.memory = bytes_in(example.b), .shape = {depth, columns}},
               result_in(out.span().subspan(32 + shift)), options(), engine());
    Bytes expected(out.size(), std::byte{poison});
    put(bytes_in(example.product), &expected[32 + shift]);
    EXPECT_TRUE(same_bytes(download(out), expected));
    EXPECT_EQ(report.written_bytes == 0, shift == 0);
  }
}

TEST_P(Matmul, TheLeastLimitThatARefusalNamesIsEnough) {
  // Two slots each for two panels and a tile, of 32 by 32 floats.
  expect_clean_failure(ErrorCode::invalid_argument, "Allow at least 24576 bytes",
                       {.device = target(), .memory_limit = 24575});
  EXPECT_EQ(example.to_file({.device = target(), .memory_limit = 24576}, engine()).memory_bytes,
            24576U);
  EXPECT_TRUE(example.file_is_right(engine()));
}

TEST_P(Matmul, MemoryThatIsTooSmallOrSharedIsRefused) {
  Buffer memory{8 * rows * depth, target()};
  const ConstMatrix a{.memory = memory.span(), .shape = {rows, depth}};
  const auto into = [&](std::span<std::byte> out) {
    matmul(a, example.b_file, result_in(out), options(), engine());
  };
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "also an input",
                         [&] { into(memory.span().subspan((4 * rows * depth) - 4)); }));
  EXPECT_TRUE(fails_with(ErrorCode::out_of_range, "only 100 bytes",
                         [&] { into(memory.span().last(100)); }));
  fill(memory, 0);
  into(memory.span().subspan(4 * rows * depth));
}

TEST_P(Matmul, InputsThatAreLargerThanTheMemoryBypassTheCache) {
  std::filesystem::create_directory(folder() / "proc");
  folder().write("proc/meminfo", "MemAvailable: 128 kB\n");
  use_engine(detail::Access::make_engine({.threads = 2}, platform::SystemFiles{folder().path()}));
  const MatmulReport report = example.to_file(options(), engine());
  ASSERT_FALSE(report.notes.empty());
  EXPECT_TRUE(report.notes.front().starts_with("the page cache was bypassed"));
  EXPECT_TRUE(example.file_is_right(engine()));
}

TEST_P(Matmul, AFailedReadOrWriteLeavesTheEarlierFile) {
  for (const Call failing : {Call::read, Call::write}) {
    const IoFaults faults{[&](Call call, std::uint64_t offset) {
      if (call == Call::kernel_copy) return Fault{.error = EPERM};
      return Fault{.error = call == failing && offset > 50'000 ? EIO : 0};
    }};
    expect_clean_failure(ErrorCode::io, "Input/output", options());
  }
}

TEST_P(Matmul, AFullDiskIsFoundBeforeAnyWork) {
  const IoFaults faults{Call::allocate, ENOSPC};
  expect_clean_failure(ErrorCode::no_space, "c.npy", options());
  for (const Counters& counters : engine().counters()) EXPECT_EQ(counters.bytes, 0U);
}

TEST_P(Matmul, AnInputThatChangesMeanwhileIsAnError) {
  std::atomic<bool> has_changed{false};
  const IoFaults faults{[&](Call call, std::uint64_t offset) {
    if (call == Call::write && offset > 0 && !has_changed.exchange(true)) {
      std::ofstream{example.a_file, std::ios::app} << "more";
    }
    return Fault{};
  }};
  expect_clean_failure(ErrorCode::file_changed, "a.npy", options());
}

TEST_P(Matmul, SlowStorageIsNamedAndProgressCanAbandonTheProduct) {
  const IoFaults faults{[](Call call, std::uint64_t) {
    if (call == Call::sync) std::this_thread::sleep_for(300ms);
    return Fault{};
  }};
  std::vector<double> shares;
  MatmulOptions how{.device = target(), .on_progress = [&](double it) { shares.push_back(it); }};
  EXPECT_EQ(example.to_file(how, engine()).limit, MatmulLimit::storage);
  EXPECT_TRUE(std::ranges::is_sorted(shares));
  EXPECT_EQ(shares.back(), 1);

  how.on_progress = [](double) { throw Error{{.code = ErrorCode::cancelled, .cause = "enough"}}; };
  expect_clean_failure(ErrorCode::cancelled, "enough", how);
}

using MatmulOnGpu = GpuTest;

TEST_F(MatmulOnGpu, ItFollowsTheCallersStream) {
  const Example example{folder()};
  const Buffer right = upload(bytes_in(example.a), gpu);
  Buffer a = poisoned(right.size(), gpu);
  Floats out(rows * columns);
  const Stream stream{gpu};
  Gate gate{stream};
  copy(a, right, stream);
  const std::jthread opener{[&] {
    std::this_thread::sleep_for(100ms);
    gate.open();
  }};
  matmul(ConstMatrix{.memory = a.span(), .shape = {rows, depth}}, example.b_file,
         result_in(std::as_writable_bytes(std::span{out})), {.stream = stream}, engine());
  EXPECT_TRUE(out == example.product);
}

using MatmulOnFakeGpu = FakeGpuTest;

TEST_F(MatmulOnFakeGpu, EveryOrderOfTheStreamsGivesTheProduct) {
  const Example example{folder()};
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    fake_driver()->reseed(seed);
    Floats out(rows * columns, -1);
    matmul(example.a_file, example.b_file, result_in(std::as_writable_bytes(std::span{out})),
           {.device = gpu, .memory_limit = tight + (seed * 16 * kib)}, engine());
    EXPECT_TRUE(out == example.product) << seed;
  }
}

TEST_F(MatmulOnFakeGpu, ItTakesNoMoreOfTheGpuThanTheLimit) {
  const Example example{folder()};
  const long before = fake_driver()->resources().device_bytes;
  long taken = 0;
  const auto look = [&](double) {
    taken = std::max(taken, fake_driver()->resources().device_bytes - before);
  };
  const MatmulReport report =
      example.to_file({.device = gpu, .memory_limit = tight, .on_progress = look}, engine());
  EXPECT_EQ(taken, report.memory_bytes);
  EXPECT_LE(taken, tight);
}

TEST_F(MatmulOnFakeGpu, MemoryOfAnotherGpuIsBroughtOver) {
  const Example example{folder()};
  const Buffer a = upload(bytes_in(example.a), Device::cuda(1));
  Buffer out = poisoned(4 * rows * columns, Device::cuda(1));
  const MatmulReport report = matmul(ConstMatrix{.memory = a.span(), .shape = {rows, depth}},
                                     example.b_file, result_in(out), {.device = gpu}, engine());
  EXPECT_EQ(report.target, gpu);
  EXPECT_TRUE(same_bytes(download(out), bytes_in(example.product)));
}

TEST_F(MatmulOnFakeGpu, AFailureOfTheGpuLeavesNoFileAndNoLeak) {
  const Example example{folder()};
  const std::vector<std::pair<const char*, long>> failures{
      {"cublasCreate", 0},  {"cuMemAlloc", 0},        {"cublasGemmEx", 0},
      {"cublasGemmEx", 20}, {"cuMemcpyAsync", 30},    {"cuEventRecord", 40},
      {"cuEventQuery", 50}, {"cuEventElapsedTime", 9}};
  for (const auto& [function, successes] : failures) {
    fake_driver()->fail_once(function, successes, CUDA_ERROR_OUT_OF_MEMORY);
    EXPECT_TRUE(fails_with(ErrorCode::out_of_memory, "", [&] {
      example.to_file({.device = gpu, .memory_limit = tight}, engine());
    })) << function;
    EXPECT_EQ(folder().names(), (std::vector<std::string>{"a.npy", "b.npy"}));
  }
}

}  // namespace
}  // namespace headrace::matmul_test
