#include "transfer/copy.hpp"

#include <array>
#include <map>
#include <string>
#include <vector>

#include "cuda/allocation.hpp"
#include "support/test.hpp"

namespace headrace::transfer::copy_test {
namespace {

class Copies : public GpuTest {
 protected:
  Report copy_all(const std::vector<Copy>& copies) {
    return start_copies(engine(), copies, {}, Caller::waits).wait();
  }
};

class CopiesOnFakeGpus : public FakeGpuTest {};

TEST_F(Copies, EveryKindOfMemoryReachesEveryOtherAndOnlyPageableMemoryIsStaged) {
  const Bytes bytes = random_bytes((2 * mib) + 4099);
  constexpr std::array kinds{MemoryKind::pageable, MemoryKind::pinned, MemoryKind::device,
                             MemoryKind::managed};
  for (const MemoryKind from : kinds) {
    const Buffer source = upload(bytes, gpu, {.kind = from});
    for (const MemoryKind to : kinds) {
      Buffer destination = poisoned(bytes.size() + 2, gpu, {.kind = to});
      const Report report = copy_all({{destination.span().subspan(1, bytes.size()), source}});
      Bytes expected(destination.size(), std::byte{poison});
      put(bytes, &expected[1]);
      EXPECT_TRUE(same_bytes(download(destination), expected));
      const bool has_pageable = from == MemoryKind::pageable || to == MemoryKind::pageable;
      const char* const gpu_route = has_pageable ? "staged" : "pinned";
      EXPECT_TRUE(went_by(
          report, cuda::is_host_memory(from) && cuda::is_host_memory(to) ? "host" : gpu_route));
      EXPECT_EQ(report.bytes, bytes.size());
      EXPECT_EQ(report.cached_bytes, 0U);
      EXPECT_TRUE(report.notes.empty());
    }
  }
}

TEST_F(Copies, SmallBuffersOfSeparateAllocationsShareTasks) {
  const Bytes bytes = random_bytes(300);
  std::vector<Bytes> sources;
  std::vector<Buffer> on_gpu;
  std::vector<Bytes> back;
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    sources.emplace_back(bytes.end() - static_cast<std::ptrdiff_t>(size), bytes.end());
    on_gpu.emplace_back(size, gpu);
    back.emplace_back(size);
  }
  std::vector<Copy> up;
  std::vector<Copy> down;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    up.push_back({on_gpu[i], sources[i]});
    down.push_back({back[i], on_gpu[i]});
  }
  copy_all(up);
  copy_all(down);
  EXPECT_EQ(back, sources);
  std::uint64_t tasks = 0;
  for (const Counters& row : engine().counters()) tasks += row.operations;
  EXPECT_LE(tasks, 8U);
}

TEST_F(Copies, OneTransferGoesBothWaysAndMayReadOneSourceTwice) {
  const Bytes first = random_bytes(mib + 1);
  const Bytes second = random_bytes(70'001);
  const Buffer on_gpu = upload(second, gpu);
  Buffer one{first.size(), gpu};
  Buffer other{first.size(), gpu};
  Bytes on_host(second.size());
  EXPECT_EQ(copy_all({{one, first}, {on_host, on_gpu}, {other, first}}).bytes,
            (2 * first.size()) + second.size());
  EXPECT_TRUE(same_bytes(download(one), first));
  EXPECT_TRUE(same_bytes(download(other), first));
  EXPECT_TRUE(same_bytes(on_host, second));
}

TEST_F(Copies, ACopyStartsAfterTheEarlierWork) {
  Buffer source = poisoned(mib, gpu);
  Bytes destination(source.size());
  const Stream stream{gpu};
  Gate gate{stream};
  fill(source, 7, stream);
  const Transfer copying =
      start_copies(engine(), std::array{Copy{destination, source}}, stream, Caller::goes_on);
  EXPECT_FALSE(copying.wait_for(20ms));
  gate.open();
  copying.wait();
  EXPECT_TRUE(same_bytes(destination, Bytes(source.size(), std::byte{7})));
}

TEST_F(Copies, AnEnginesSettingsForFilesDoNotApply) {
  use_engine(Engine{{.threads = 2, .route = Route::gds, .cache = Cache::bypass}});
  const Bytes bytes = random_bytes(mib);
  Buffer memory{bytes.size(), gpu};
  EXPECT_TRUE(went_by(copy_all({{memory, bytes}}), "staged"));
  EXPECT_TRUE(same_bytes(download(memory), bytes));
}

TEST_F(Copies, WhatCannotBeRightIsRefusedBeforeAnyByteMoves) {
  Bytes memory = random_bytes(100);
  const Bytes before = memory;
  const auto at = [&](std::size_t first, std::size_t size) {
    return std::span{memory}.subspan(first, size);
  };
  const auto refuses = [&](std::string_view words, const std::vector<Copy>& copies) {
    return fails_with(ErrorCode::invalid_argument, words, [&] { copy_all(copies); });
  };
  EXPECT_TRUE(refuses("the destination has 9 bytes, but the source has 8", {{at(0, 9), at(9, 8)}}));
  EXPECT_TRUE(refuses("the destination overlaps the source", {{at(0, 10), at(9, 10)}}));
  EXPECT_TRUE(refuses("destination 0 overlaps destination 1",
                      {{at(0, 10), at(50, 10)}, {at(9, 10), at(60, 10)}}));
  EXPECT_TRUE(
      refuses("source 0 overlaps destination 1", {{at(50, 40), at(0, 40)}, {at(39, 2), at(5, 2)}}));
  EXPECT_TRUE(refuses("the pointer is null", {{at(0, 8), {static_cast<std::byte*>(nullptr), 8}}}));
  Buffer small{16, gpu};
  const Bytes large(8 * mib);
  EXPECT_TRUE(fails_with(ErrorCode::out_of_range, "its allocation only",
                         [&] { copy_all({{{small.data(), large.size()}, large}}); }));
  EXPECT_EQ(memory, before);
  EXPECT_EQ(copy_all({}).bytes, 0U);
}

TEST_F(CopiesOnFakeGpus, OnlyPeersThatWorkCopyDirectly) {
  const Bytes bytes = random_bytes(mib + 3);
  std::map<std::string, int> routes;
  for (int from = 0; from < 4; ++from) {
    const Buffer source = upload(bytes, Device::cuda(from));
    for (int to = from + 1; to < 4; ++to) {
      Buffer destination = poisoned(bytes.size(), Device::cuda(to));
      const std::array copies{Copy{destination, source}};
      ++routes[start_copies(engine(), copies, {}, Caller::waits).wait().routes.begin()->first];
      EXPECT_TRUE(same_bytes(download(destination), bytes)) << from << " to " << to;
    }
  }
  EXPECT_EQ(routes, (std::map<std::string, int>{{"pinned", 2}, {"staged", 4}}));
}

}  // namespace
}  // namespace headrace::transfer::copy_test
