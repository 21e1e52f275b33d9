#include <memory>
#include <thread>

#include "c/fixtures.hpp"

namespace headrace {
namespace {

INSTANTIATE_TEST_SUITE_P(, CApiOn, TargetTest::targets(), TargetTest::name);

TEST_P(CApiOn, AReadFillsABufferAndReportsAllThatItDid) {
  CBuffer buffer;
  void* memory = nullptr;
  ASSERT_TRUE(is_ok(headrace_buffer_create(content.size(), device(), nullptr, buffer.out())));
  ASSERT_TRUE(is_ok(headrace_buffer_data(buffer, &memory)));
  auto options = defaults<headrace_transfer_options>();
  options.flags = HEADRACE_TRANSFER_CHECKSUM;
  options.route = GetParam().is_host() ? "host" : "staged";
  ASSERT_TRUE(is_ok(headrace_file_read(file, memory, content.size(), 5, &options, report.out())));

  const auto expected = part(content, 5, content.size() - 5);
  Bytes back(expected.size());
  ASSERT_TRUE(is_ok(headrace_copy(back.data(), memory, back.size(), nullptr)));
  EXPECT_TRUE(same_bytes(back, expected));
  EXPECT_EQ(report->bytes, expected.size());
  EXPECT_EQ(report->target, device());
  EXPECT_GT(report->seconds, 0);
  ASSERT_EQ(report->route_count, 1);
  EXPECT_STREQ(report->routes[0].route, options.route);
  EXPECT_EQ(report->routes[0].bytes, expected.size());
  EXPECT_EQ(*report->crc32c, reference_crc(expected));

  std::uint32_t crc = 0;
  int where = 9;
  ASSERT_TRUE(is_ok(headrace_crc32c(memory, expected.size(), nullptr, &crc)));
  ASSERT_TRUE(is_ok(headrace_device_of(memory, &where)));
  EXPECT_EQ(crc, *report->crc32c);
  EXPECT_EQ(where, device());
}

TEST_P(CApiOn, AWriteFollowsItsStreamAndAppearsAtTheCommit) {
  CStream stream;
  ASSERT_TRUE(is_ok(headrace_stream_create(device(), stream.out())));
  Buffer memory = poisoned(3000, GetParam());
  ASSERT_TRUE(is_ok(headrace_fill(memory.data(), memory.size(), 'x', stream)));
  auto options = defaults<headrace_transfer_options>();
  options.stream = stream;
  options.flags = HEADRACE_TRANSFER_DURABLE;
  ASSERT_TRUE(is_ok(headrace_file_open(path.c_str(), HEADRACE_MODE_REPLACE, file.out())));
  ASSERT_TRUE(
      is_ok(headrace_file_write_async(file, memory.data(), 1000, 0, &options, transfer.out())));
  ASSERT_TRUE(is_ok(headrace_file_write(file, memory.data(), 3000, 1000, &options, nullptr)));
  ASSERT_TRUE(is_ok(headrace_transfer_wait(transfer, report.out())));
  transfer.reset();
  EXPECT_EQ(report->crc32c, nullptr);
  EXPECT_TRUE(same_bytes(contents_of(path), content));

  std::uint64_t size = 0;
  ASSERT_TRUE(is_ok(headrace_file_commit(file)));
  ASSERT_TRUE(is_ok(headrace_file_size(file, &size)));
  EXPECT_EQ(size, 4000);
  EXPECT_EQ(as_text(contents_of(path)), std::string(4000, 'x'));
}

TEST_P(CApiOn, AGatherTakesOneLengthOrOneForEachAndOutlivesItsFile) {
  const std::array<std::uint64_t, 3> offsets{900, 3, 900};
  const std::array<std::uint64_t, 3> lengths{10, 0, 20};
  const auto at = [&](std::size_t offset, std::size_t size) {
    return as_text(part(content, offset, size));
  };
  Buffer memory = poisoned(30, GetParam());
  const auto gather = [&](std::size_t length_count) {
    return headrace_file_gather(file, memory.data(), 30, offsets.data(), 3, lengths.data(),
                                length_count, nullptr, nullptr);
  };
  EXPECT_TRUE(is_error(gather(2), HEADRACE_ERROR_INVALID_ARGUMENT, "3 offsets and 2 lengths"));
  ASSERT_TRUE(is_ok(gather(1)));
  EXPECT_EQ(as_text(download(memory)), at(900, 10) + at(3, 10) + at(900, 10));

  ASSERT_TRUE(is_ok(headrace_file_gather_async(file, memory.data(), 30, offsets.data(), 3,
                                               lengths.data(), 3, nullptr, transfer.out())));
  file.reset();
  transfer.reset();
  EXPECT_EQ(as_text(download(memory)), at(900, 10) + at(900, 20));
}

TEST_F(CApiOnGpu, ATransferWaitsForANativeStreamAndCanBeCancelled) {
  const Stream native{gpu};
  CStream stream;
  void* handle = nullptr;
  ASSERT_TRUE(is_ok(headrace_stream_from_native_handle(native.native_handle(), 0, stream.out())));
  ASSERT_TRUE(is_ok(headrace_stream_native_handle(stream, &handle)));
  EXPECT_EQ(handle, native.native_handle());
  Buffer memory{content.size(), gpu};
  auto options = defaults<headrace_transfer_options>();
  options.stream = stream;
  ASSERT_TRUE(is_ok(headrace_file_read(file, memory.data(), memory.size(), 0, &options, nullptr)));

  Gate gate{native};
  bool done = true;
  ASSERT_TRUE(is_ok(
      headrace_file_read_async(file, memory.data(), memory.size(), 0, &options, transfer.out())));
  EXPECT_TRUE(is_ok(headrace_transfer_done(transfer, &done)));
  EXPECT_FALSE(done);
  EXPECT_TRUE(is_ok(headrace_transfer_cancel(transfer)));
  gate.open();
  EXPECT_TRUE(
      is_error(headrace_transfer_wait(transfer, report.out()), HEADRACE_ERROR_CANCELLED, "cancel"));
  EXPECT_TRUE(is_ok(headrace_transfer_done(transfer, &done)));
  EXPECT_TRUE(done);
  transfer.reset();
  stream.reset();
  native.synchronize();  // It is still its owner's.
}

TEST_F(CApiOnGpu, EachKindOfMemoryIsWhatWasAskedFor) {
  for (const auto& [kind, expected] : {std::pair{HEADRACE_MEMORY_PAGEABLE, MemoryKind::pageable},
                                       {HEADRACE_MEMORY_MAPPED, MemoryKind::mapped},
                                       {HEADRACE_MEMORY_DEVICE, MemoryKind::device},
                                       {HEADRACE_MEMORY_STREAM_ORDERED, MemoryKind::stream_ordered},
                                       {HEADRACE_MEMORY_MANAGED, MemoryKind::managed}}) {
    auto options = defaults<headrace_buffer_options>();
    options.kind = kind;
    CBuffer buffer;
    void* memory = nullptr;
    ASSERT_TRUE(is_ok(headrace_buffer_create(100, 0, &options, buffer.out())));
    ASSERT_TRUE(is_ok(headrace_buffer_data(buffer, &memory)));
    EXPECT_EQ(locate(memory).kind, expected);
  }
}

TEST_F(CApiOnGpu, ALaunchConvertsAndChecksItsArguments) {
  CKernel kernel;
  ASSERT_NO_FATAL_FAILURE(compile_scale(kernel));
  const std::vector<float> threes(1000, 3);
  Buffer x = upload(std::as_bytes(std::span{threes}), gpu);
  const double factor = 0.5;
  const std::size_t count = threes.size();
  auto options = defaults<headrace_launch_options>();
  options.threads = &count;
  const auto launch = [&](std::size_t index, headrace_argument changed) {
    std::array<headrace_argument, 4> all{
        {{HEADRACE_ARGUMENT_CONST_ARRAY, x.data(), 0, "float32"},
         {HEADRACE_ARGUMENT_ARRAY, x.data(), 0, nullptr},
         {HEADRACE_ARGUMENT_VALUE, &factor, sizeof factor, "float64"},
         {HEADRACE_ARGUMENT_VALUE, &count, sizeof count, nullptr}}};
    all.at(index) = changed;
    return headrace_kernel_launch(kernel, &options, all.data(), all.size());
  };
  const auto refused = [&](std::size_t index, headrace_argument changed, std::string_view words) {
    return is_error(launch(index, changed), HEADRACE_ERROR_INVALID_ARGUMENT, words);
  };
  const int negative = -1;
  EXPECT_TRUE(refused(0, {HEADRACE_ARGUMENT_ARRAY, x.data(), 0, "int32"}, "an array of int32"));
  EXPECT_TRUE(refused(1, {HEADRACE_ARGUMENT_CONST_ARRAY, x.data(), 0, nullptr}, "read-only"));
  EXPECT_TRUE(refused(2, {HEADRACE_ARGUMENT_VALUE, &factor, 8, nullptr}, "was given 8 bytes"));
  EXPECT_TRUE(
      refused(2, {HEADRACE_ARGUMENT_VALUE, &factor, 4, "float64"}, "float64 was given 4 bytes"));
  EXPECT_TRUE(refused(2, {HEADRACE_ARGUMENT_VALUE, nullptr, 4, "float32"}, "`data` is null"));
  EXPECT_TRUE(refused(2, {}, "`kind` is 0"));
  EXPECT_TRUE(is_error(launch(3, {HEADRACE_ARGUMENT_VALUE, &negative, 4, "int32"}),
                       HEADRACE_ERROR_OUT_OF_RANGE, "-1"));
  ASSERT_TRUE(is_ok(launch(1, {HEADRACE_ARGUMENT_ARRAY, x.data(), 0, "float32"})));
  EXPECT_EQ(as_text(download(x)), as_text(std::vector<float>(count, 1.5)));
}

}  // namespace
}  // namespace headrace
