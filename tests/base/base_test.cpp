#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/child_process.hpp"
#include "base/crc.hpp"
#include "base/environment.hpp"
#include "base/per_process.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "support/test.hpp"

namespace headrace::base {
namespace {

TEST(Size, ReadsAsPeopleTypeIt) {
  const std::vector<std::pair<std::string_view, std::uint64_t>> cases{{"0", 0},
                                                                      {"4096", 4096},
                                                                      {"4k", 4096},
                                                                      {"4K", 4096},
                                                                      {"4kB", 4000},
                                                                      {"16MiB", 16777216},
                                                                      {"16mib", 16777216},
                                                                      {"16Mi", 16777216},
                                                                      {"1.5 GB", 1500000000},
                                                                      {"1.5G", 1610612736},
                                                                      {" 2T\r\n", 2199023255552},
                                                                      {"512 B", 512},
                                                                      {".5k", 512},
                                                                      {"0.1GB", 100000000},
                                                                      {"1.0", 1}};
  for (const auto& [text, bytes] : cases) EXPECT_EQ(parse_size(text), bytes) << text;
}

TEST(Size, WhatCannotBeReadIsAnErrorThatQuotesIt) {
  for (const std::string text : {"", "big", "-1", "1.2.3k", "4 parsecs", "1,5G", "1e3", "0x10",
                                 "1.5", "9000000P", "99999999999999999999999"}) {
    EXPECT_TRUE(
        fails_with(ErrorCode::invalid_argument, "'" + text + "'", [&] { (void)parse_size(text); }));
  }
}

TEST(Size, PrintsThreeDigitsAndADecimalUnit) {
  EXPECT_EQ(format_size(999), "999 B");
  EXPECT_EQ(format_size(1000), "1.00 kB");
  EXPECT_EQ(format_size(999999), "1.00 MB");
  EXPECT_EQ(format_size(4294967296), "4.29 GB");
  EXPECT_EQ(format_size(UINT64_MAX), "18.4 EB");
}

TEST(Text, ControlCharactersAndBrokenUtf8AreEscaped) {
  EXPECT_EQ(printable("grüße/模型"), "grüße/模型");
  EXPECT_EQ(printable("a\033[2J\nb"), R"(a\x1b[2J\x0ab)");
  EXPECT_EQ(printable("\xff\xc2\x9b\xc0\xaf\xe2\x82"), R"(\xff\xc2\x9b\xc0\xaf\xe2\x82)");
}

TEST(Text, WhatReordersOrBreaksALineIsEscaped) {
  // NOLINTBEGIN(misc-misleading-bidirectional)
  EXPECT_EQ(printable("a\u202eb"), R"(a\xe2\x80\xaeb)");
  for (const char* control : {"\u061c", "\u200e", "\u200f", "\u2028", "\u2066", "\u2069"}) {
    EXPECT_TRUE(printable(control).starts_with(R"(\x)")) << printable(control);
  }
  // NOLINTEND(misc-misleading-bidirectional)
  // Their neighbours are text, and Persian needs its joiners.
  constexpr const char* text = "\u00a0\u200c\u200d\u2010\u2027\u202f\u0634";
  EXPECT_EQ(printable(text), text);
}

TEST(Errors, AMessageHoldsTheOperationPathOffsetCauseAndHint) {
  const Error error = system_error(ENOSPC, "write", "out.bin", 8192);
  EXPECT_STREQ(error.what(),
               "cannot write 'out.bin' at offset 8192: No space left on device. "
               "Free some space, or choose another disk.");
  EXPECT_EQ(error.code(), ErrorCode::no_space);
  EXPECT_EQ(error.details().system_error, ENOSPC);
}

using enum crc::Polynomial;

TEST(Crc, GivesThePublishedCheckValues) {
  const auto checksum = [](std::span<const std::byte> data) {
    return crc::checksum(castagnoli, data);
  };
  EXPECT_EQ(checksum(std::as_bytes(std::span{std::string_view{"123456789"}})), 0xe3069283U);
  EXPECT_EQ(checksum(Bytes(32, std::byte{0})), 0x8a9136aaU);  // These two are from RFC 3720.
  EXPECT_EQ(checksum(Bytes(32, std::byte{0xff})), 0x62a8ab43U);
  EXPECT_EQ(checksum({}), 0U);
  EXPECT_EQ(crc::checksum(zip, std::as_bytes(std::span{std::string_view{"123456789"}})),
            0xcbf43926U);
}

TEST(Crc, InstructionAndTableAgreeWithTheDefinitionAtAnyLength) {
  const Bytes bytes = random_bytes(100000);
  for (const std::size_t length : {1U, 7U, 8U, 9U, 24575U, 24576U, 24577U, 99997U}) {
    const auto data = part(bytes, 3, length);
    EXPECT_EQ(crc::remainder(castagnoli, data), crc_update(0, data)) << length;
    EXPECT_EQ(crc::portable_remainder(data), crc_update(0, data)) << length;
  }
}

TEST(Crc, PartsCombineIntoTheWhole) {
  const Bytes bytes = random_bytes(5000);
  const auto combined = [&](crc::Polynomial kind) {
    const std::uint32_t head = crc::advance(kind, crc::remainder(kind, part(bytes, 0, 1234)), 3766);
    return crc::finish(kind, head ^ crc::remainder(kind, part(bytes, 1234, 3766)), 5000);
  };
  EXPECT_EQ(combined(castagnoli), reference_crc(bytes));
  EXPECT_EQ(combined(zip), ~crc_update<zip_polynomial>(~0U, bytes));
}

std::optional<std::string> run_shell(const std::string& script, std::chrono::milliseconds limit) {
  const Folder folder;
  const Descriptor input{::open(folder.write("input", "given\n").c_str(), O_RDONLY | O_CLOEXEC)};
  return run_child(contents_of("/bin/sh"), {"sh", "-c", script}, input, limit);
}

TEST(ProcessId, IsAForkedChildsOwn) {
  for (int i = 0; i < 3; ++i) EXPECT_EQ(process_id(), ::getpid());
  const pid_t child = ::fork();
  if (child == 0) ::_exit(process_id() == ::getpid() ? 0 : 1);
  int status = -1;
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(process_id(), ::getpid());
}

TEST(ChildProcess, GetsItsInputAndGivesOnlyItsOutput) {
  EXPECT_EQ(run_shell("read word <&3; echo noise; echo $word >&4", 60s), "given\n");
}

TEST(ChildProcess, IsKilledAtItsTimeLimit) {
  EXPECT_EQ(run_shell("while :; do :; done", 50ms), std::nullopt);
}

TEST(ChildProcess, IsNotWaitedForOnceItsOutputIsClosed) {
  EXPECT_EQ(run_shell("echo done >&4; exec 4>&-; while :; do :; done", 60s), "done\n");
}

TEST(Environment, HasADefaultOnlyMeanwhileAndKeepsTheListThatAReaderHolds) {
  const auto texts_of = [](char** list) {
    return std::vector<std::string>{list,
                                    std::ranges::find(list, std::unreachable_sentinel, nullptr)};
  };
  char** const held = environ;
  const auto before = texts_of(held);
  {
    const DefaultVariable first{"HEADRACE_TEST_DEFAULT", "first"};
    {
      const DefaultVariable second{"HEADRACE_TEST_DEFAULT", "second"};
    }
    EXPECT_STREQ(std::getenv("HEADRACE_TEST_DEFAULT"), "first");
    EXPECT_EQ(texts_of(environ).size(), before.size() + 1);
    EXPECT_EQ(texts_of(held), before);
  }
  EXPECT_EQ(texts_of(environ), before);
}

}  // namespace
}  // namespace headrace::base
