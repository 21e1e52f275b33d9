#include <algorithm>
#include <atomic>
#include <numeric>
#include <random>

#include "support/test.hpp"

namespace headrace::extents_test {
namespace {

using Numbers = std::vector<std::uint64_t>;

const Bytes& bytes() {
  static const Bytes shared = random_bytes((8 * mib) + 77, 4);
  return shared;
}

Numbers random_offsets(std::size_t count, std::uint64_t length, std::uint64_t alignment = 1) {
  std::mt19937_64 random{count};
  Numbers offsets(count);
  for (auto& offset : offsets)
    offset = random() % (bytes().size() - length + 1) / alignment * alignment;
  return offsets;
}

class Extents : public TargetTest {
 protected:
  static Report check_gather(const File& file, const Numbers& offsets, const Numbers& lengths,
                             const TransferOptions& options = {}) {
    Bytes expected;
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      const auto row = part(bytes(), offsets[i], lengths[i % lengths.size()]);
      expected.insert(expected.end(), row.begin(), row.end());
    }
    const std::size_t total = expected.size();
    expected.resize(total + 10, std::byte{poison});
    Buffer memory = poisoned(expected.size(), target());
    Report report =
        file.gather(memory, offsets, lengths.size() == 1 ? Lengths{lengths[0]} : lengths, options);
    EXPECT_TRUE(same_bytes(download(memory), expected));
    EXPECT_EQ(report.bytes, total);
    if (options.checksum) {
      EXPECT_EQ(report.crc32c, reference_crc(part(expected, 0, total)));
    }
    return report;
  }
};

INSTANTIATE_TEST_SUITE_P(On, Extents, TargetTest::targets(), TargetTest::name);

TEST_P(Extents, GatherPacksRowsInOrderWarmColdOrDirect) {
  for (const std::uint64_t length : {1U, 512U, 4096U, 5001U}) {
    const Numbers offsets = random_offsets(2000, length, length % 512 == 0 ? length : 1);
    const File file = file_with(bytes());
    make_cold(file.path());
    check_gather(file, offsets, {length}, {.cache = Cache::bypass});
    check_gather(file, offsets, {length});
    const Report warm = check_gather(file, offsets, {length}, {.checksum = true});
    EXPECT_EQ(warm.cached_bytes, warm.bytes);
    EXPECT_GT(warm.routes.at(route_or_host("packed")), warm.bytes * 9 / 10);
  }
}

TEST_P(Extents, GatherTakesRepeatsOverlapsAndEmptyRanges) {
  const File file = file_with(bytes());
  check_gather(file, {10, 10, 5, bytes().size(), 0, bytes().size() - 1, 7},
               {20, 20, 3 * mib, 0, 0, 1, 100});
  check_gather(file, {}, {8});
}

TEST_P(Extents, GatherTakesAMillionRows) {
  check_gather(file_with(bytes()), random_offsets(1000000, 4), {4});
}

TEST_P(Extents, GatherKeepsItsOwnCopyOfTheOffsets) {
  const File file = file_with(bytes());
  Numbers offsets(100000, 8);
  Buffer memory{offsets.size(), target()};
  const Transfer transfer = file.gather_async(memory, offsets, 1U);
  std::ranges::fill(offsets, 9);
  transfer.wait();
  EXPECT_TRUE(same_bytes(download(memory), Bytes(offsets.size(), bytes()[8])));
}

TEST_P(Extents, ColdRowsComeThroughThreadsWhereIoUringIsBlocked) {
  if (!folder().is_on_disk()) GTEST_SKIP() << "files here cannot be cold";
  for (const Call call : {Call::ring_setup, Call::ring_submit}) {
    for (const Cache cache : {Cache::keep, Cache::bypass}) {
      use_engine(Engine{});
      const File file = file_with(bytes());
      make_cold(file.path());
      const IoFaults faults{call, EPERM};
      EXPECT_TRUE(has_note(check_gather(file, random_offsets(300, 100), {100}, {.cache = cache}),
                           "io_uring is unavailable"));
    }
  }
}

TEST_P(Extents, WarmRowsComeOneByOneWhereKernelCopiesAreBlocked) {
  const File file = file_with(bytes());
  const IoFaults faults{Call::kernel_copy, EPERM};
  EXPECT_TRUE(has_note(check_gather(file, random_offsets(300, 100), {100}),
                       "process_vm_writev is unavailable"));
}

TEST_P(Extents, RowsOfAFileThatIsCutMeanwhileAreAnErrorAndNoSignal) {
  const File file = file_with(bytes());
  const Numbers offsets = random_offsets(300, 100);
  Buffer memory{30000, target()};
  const IoFaults faults{[&](Call call, std::uint64_t) {
    if (call == Call::kernel_copy) std::filesystem::resize_file(file.path(), 4 * mib);
    return Fault{};
  }};
  EXPECT_TRUE(
      fails_with(ErrorCode::file_changed, "shrank", [&] { file.gather(memory, offsets, 100); }));
}

TEST_P(Extents, ScatterPutsRowsInTheirPlaces) {
  constexpr std::size_t length = 700;
  Numbers offsets(3000);
  for (std::size_t i = 0; i < offsets.size(); ++i) offsets[i] = (i * 1777 % offsets.size()) * 1000;
  Bytes expected((offsets.size() * 1000) - 300);
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    put(part(bytes(), i * length, length), &expected[offsets[i]]);
  }
  const Buffer memory = upload(bytes(), target());
  const File file{folder() / "new", Mode::write, engine()};
  EXPECT_EQ(file.scatter(memory, offsets, length, {.durable = true}).bytes,
            offsets.size() * length);
  EXPECT_TRUE(same_bytes(contents_of(file.path()), expected));
}

struct Shape {
  std::size_t offset, length, lead, count, file_stride, memory_stride;
};

TEST_P(Extents, StridedRowsMoveBothWaysAndLeaveTheGapsAlone) {
  const File file = file_with(bytes());
  for (const auto& [offset, length, lead, count, file_stride, memory_stride] :
       {Shape{0, 1024, 0, 2000, 4096, 2048}, Shape{4, 4, 4, 20000, 64, 12},
        Shape{3, 77, 1, 9000, 77, 80}, Shape{1, 40001, 2, 100, 50000, 40001},
        Shape{9, 20000, 0, 50, 20001, 30000}, Shape{5, 3 * mib, 7, 2, 4 * mib, (3 * mib) + 1}}) {
    Bytes in_memory(lead + (count * memory_stride), std::byte{poison});
    Bytes in_file(offset + ((count - 1) * file_stride) + length);
    for (std::size_t row = 0; row < count; ++row) {
      const auto source = part(bytes(), offset + (row * file_stride), length);
      put(source, &in_memory[lead + (row * memory_stride)]);
      put(source, &in_file[offset + (row * file_stride)]);
    }
    Buffer memory = poisoned(in_memory.size(), target());
    engine().read(
        {{Extent{&file, offset, length, memory.data() + lead, count, file_stride, memory_stride}}});
    EXPECT_TRUE(same_bytes(download(memory), in_memory)) << length;

    const File out{folder() / "out", Mode::write, engine()};
    engine().write({{ConstExtent{&out, offset, length, memory.data() + lead, count, file_stride,
                                 memory_stride}}});
    EXPECT_TRUE(same_bytes(contents_of(out.path()), in_file)) << length;
  }
}

TEST_P(Extents, ATileOfAMatrixIsNotReadThroughAMapping) {
  use_engine(Engine{{.threads = 1}});
  const File file = file_with(bytes());
  Buffer memory = poisoned(100 * 20000, target());
  std::atomic<int> kernel_copies{0};
  const IoFaults faults{[&](Call call, std::uint64_t) {
    kernel_copies += call == Call::kernel_copy ? 1 : 0;
    return Fault{};
  }};
  for (const auto& [length, stride] : {std::pair{512UL, 70000UL}, std::pair{20000UL, 40000UL}}) {
    engine().read({{Extent{&file, 5, length, memory.data(), 100, stride}}});
    EXPECT_TRUE(same_bytes(download(memory.span().subspan(99 * length, length)),
                           part(bytes(), 5 + (99 * stride), length)));
  }
  EXPECT_EQ(kernel_copies, 0);
}

TEST_P(Extents, ManyFilesFillManyAllocationsByEveryRoute) {
  const std::array files{file_with(bytes()), file_with(bytes())};
  std::vector<Buffer> tensors;
  std::vector<Extent> extents;
  std::uint64_t offset = 3;
  for (std::size_t i = 0; i < 200; ++i) {
    const std::size_t length = i % 50 == 0 ? 600 * kib : 512 * (i % 7);
    extents.push_back(
        {&files.at(i / 100), offset, length, tensors.emplace_back(length, target()).data()});
    offset += length;
  }
  std::ranges::reverse(extents);
  for (const Route route : {Route::automatic, Route::staged, Route::packed, Route::pinned}) {
    if (target().is_host() && route != Route::automatic) continue;
    for (Buffer& tensor : tensors) fill(tensor, poison);
    const Report report = engine().read(extents, {.route = route});
    EXPECT_TRUE(route == Route::automatic || went_by(report, to_string(route)));
    for (const Extent& extent : extents) {
      ASSERT_TRUE(same_bytes(download({static_cast<std::byte*>(extent.memory), extent.length}),
                             part(bytes(), extent.offset, extent.length)));
    }
  }
}

TEST_P(Extents, ThatMakeNoSenseAreRefusedBeforeAnyByteMoves) {
  const File file = file_with(part(bytes(), 0, 1000));
  Buffer memory = poisoned(100, target());
  std::byte* const start = memory.data();
  const auto gathering = [&](const Numbers& offsets, Lengths lengths) {
    return [=, &file, &memory] { file.gather(memory, offsets, lengths); };
  };
  const auto reading = [&](const std::vector<Extent>& extents) {
    return [=, this] { engine().read(extents); };
  };
  EXPECT_TRUE(fails_with(ErrorCode::out_of_range, "only 1000 bytes", gathering({0, 991}, 10U)));
  EXPECT_TRUE(fails_with(ErrorCode::out_of_range, "overflow", gathering({0, UINT64_MAX - 5}, 10U)));
  EXPECT_TRUE(fails_with(ErrorCode::out_of_range, "memory only 100", gathering({0, 1}, 51U)));
  EXPECT_TRUE(
      fails_with(ErrorCode::invalid_argument, "2 offsets but 1", gathering({0, 1}, Numbers{1})));
  EXPECT_TRUE(fails_with(ErrorCode::out_of_range, "overflow",
                         reading({{&file, 0, 1, start, 1UL << 62, 16}})));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "address space",
                         reading({{&file, 0, 1, start, 3, 1, 1UL << 63}})));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "both fill",
                         reading({{&file, 0, 10, start}, {&file, 50, 10, start + 9}})));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "extent 1 names no",
                         reading({{&file, 0, 1, start}, {nullptr, 0, 1, start}})));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "null", reading({{&file, 0, 1, nullptr}})));
  EXPECT_TRUE(same_bytes(download(memory), Bytes(100, std::byte{poison})));
}

TEST_F(GpuTest, AnExtentMustStayInItsAllocationAndOnOneDevice) {
  const File file = file_with(bytes());
  Buffer memory{mib, gpu};
  Buffer pinned{4096, gpu, {.kind = MemoryKind::pinned}};
  EXPECT_TRUE(fails_with(ErrorCode::out_of_range, "allocation",
                         [&] { file.read({pinned.data(), 4 * mib}); }));
  Bytes host(10);
  EXPECT_TRUE(fails_with(ErrorCode::out_of_range, "allocation",
                         [&] { file.read({memory.data() + 1, 4 * mib}); }));
  const std::vector<Extent> mixed{{&file, 0, 10, memory.data()}, {&file, 0, 10, host.data()}};
  EXPECT_TRUE(
      fails_with(ErrorCode::invalid_argument, "each device", [&] { engine().read(mixed); }));
}

}  // namespace
}  // namespace headrace::extents_test
