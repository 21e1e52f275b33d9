#include <cstdlib>

#include "cuda/cufile.hpp"
#include "support/models.hpp"
#include "transfer/access.hpp"

namespace headrace::gds_test {
namespace {

using Numbers = std::vector<std::uint64_t>;
using Count = long (*)();

const Bytes& bytes() {
  static const Bytes shared = random_bytes((6 * mib) + 500, 6);
  return shared;
}

bool has_cufile() { return base::SharedLibrary{"libcufile.so.0"}.is_loaded(); }

/// Null for the real library.
Count stand_in_resources() {
  return cuda::cufile().library.optional("headrace_fake_cufile_resources");
}

/// On a machine that looks fit for GDS.
class CuFileTest : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (has_ended()) return;
    if (!has_cufile()) return skip_for_hardware("there is no libcufile");
    machine_.write("proc/driver/nvidia-fs/version", "2.25");
    machine_.write("dev/nvidia-fs0", "");
    use_machine(machine_);
  }

  void use_machine(const Folder& machine) {
    use_engine(detail::Access::make_engine({.threads = 5}, platform::SystemFiles{machine.path()}));
  }
  [[nodiscard]] const Folder& machine() const { return machine_; }

  static Report check_read(const File& file, std::size_t offset, TransferOptions options,
                           MemoryKind kind = MemoryKind::device) {
    const auto expected = std::span{bytes()}.subspan(offset);
    Buffer memory = poisoned(expected.size(), gpu, {.kind = kind});
    options.checksum = true;
    Report report = file.read(memory, offset, options);
    EXPECT_TRUE(same_bytes(download(memory), expected));
    EXPECT_EQ(report.crc32c, reference_crc(expected));
    return report;
  }

  /// Gathers rows of one and a half blocks, and scatters them back over a file of zeros.
  void check_rows(const std::filesystem::path& path, Route route) {
    constexpr std::size_t length = 6144;
    Numbers offsets(300);
    Bytes in_file((offsets.size() * 16384) - 16384 + length);
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      offsets[i] = i * 7 % offsets.size() * 16384;
      put(part(bytes(), offsets[i], length), &in_file[offsets[i]]);
    }
    Buffer memory = poisoned(offsets.size() * length, gpu);
    const Report read =
        File{path, Mode::read, engine()}.gather(memory, offsets, length, {.route = route});
    const Report written =
        File{path, Mode::write, engine()}.scatter(memory, offsets, length, {.route = route});
    for (const Report& report : {read, written}) {
      EXPECT_EQ(report.routes.at(std::string{to_string(route)}), offsets.size() * 4096);
    }
    EXPECT_TRUE(same_bytes(contents_of(path), in_file));
  }

 private:
  Folder machine_;
};

class StandInCuFile : public CuFileTest {
 protected:
  void SetUp() override {
    CuFileTest::SetUp();
    if (has_ended()) return;
    if (stand_in_resources() == nullptr) GTEST_SKIP() << "it needs the fake cuFile";
    if (!folder().is_on_disk()) GTEST_SKIP() << "files here cannot be cold";
  }

  void TearDown() override {
    behave("");
    use_engine(Engine{});
    if (IsSkipped() || HasFatalFailure()) return;
    EXPECT_EQ(stand_in_resources()(), 0);
  }

  static void behave(const char* words) { ::setenv("HEADRACE_FAKE_CUFILE", words, 1); }

  /// A cold file on a mount that has been probed, as if by a large transfer.
  File proved_file() {
    File file = file_with(bytes(), Mode::update);
    check_read(file, 0, {.route = Route::gds});
    make_cold(file.path());
    return file;
  }
};

TEST_F(StandInCuFile, MovesWholeBlocksDirectlyAndOwnsUpToTheEdges) {
  const Report report = check_read(file_with(bytes()), 100, {.route = Route::gds});
  EXPECT_EQ(report.routes.at("gds"), (6 * mib) - 4096);
  EXPECT_EQ(report.routes.at("staged"), 3996 + 500);
}

TEST_F(StandInCuFile, WritesAtAnyOffsetAndLeavesNoScratchFile) {
  Bytes expected = random_bytes(7 * mib);
  const File file = file_with(expected, Mode::update);
  const Buffer memory = upload(bytes(), gpu);
  EXPECT_EQ(file.write(memory, 100, {.route = Route::gds}).routes.at("gds"), (6 * mib) - 4096);
  put(bytes(), &expected[100]);
  EXPECT_TRUE(same_bytes(contents_of(file.path()), expected));
  EXPECT_EQ(folder().names().size(), 1);
  EXPECT_TRUE(file.write(memory, 0, {.durable = true}).routes.contains("gds"));
  EXPECT_TRUE(went_by(file.write(memory), "staged"));
}

TEST_F(StandInCuFile, TheChecksumOfAWriteCoversItsBlocksAndItsEdges) {
  const File file = file_with(random_bytes(7 * mib), Mode::update);
  const Report report =
      file.write(upload(bytes(), gpu), 100, {.route = Route::gds, .checksum = true});
  EXPECT_EQ(report.routes.at("gds"), (6 * mib) - 4096);
  EXPECT_EQ(report.crc32c, reference_crc(bytes()));
  EXPECT_TRUE(same_bytes(part(contents_of(file.path()), 100, bytes().size()), bytes()));
}

TEST_F(StandInCuFile, MovesRowsInBatchesOrWithoutThem) {
  for (const char* words : {"", "compat-batches", "no-bar", "short"}) {
    behave(words);
    use_machine(machine());
    check_rows(folder().write("rows", bytes()), Route::gds);
  }
}

TEST_F(StandInCuFile, FillsManagedAndStreamOrderedMemory) {
  behave("short");
  for (const MemoryKind kind : {MemoryKind::managed, MemoryKind::stream_ordered}) {
    EXPECT_EQ(check_read(file_with(bytes()), 0, {.route = Route::gds}, kind).routes.at("gds"),
              6 * mib);
  }
}

// Dropping a registration calls the driver, which the threads of a queued read must never do.
TEST_F(StandInCuFile, OpeningOtherFilesOnDemandDropsNoRegistration) {
  const auto of_large_group = [&](std::span<const std::byte> content, const std::string& name) {
    File file{folder().write(name, content), Mode::read, engine()};
    detail::Access::source(file)->set_group_size(1'000'000);
    return file;
  };
  const File registered = of_large_group(bytes(), "registered");
  EXPECT_EQ(check_read(registered, 0, {.route = Route::gds}).routes.at("gds"), 6 * mib);
  const long resources = stand_in_resources()();
  std::vector<File> others;
  for (int i = 0; i < 40; ++i) others.push_back(of_large_group({}, std::to_string(i)));
  EXPECT_EQ(stand_in_resources()(), resources);
  EXPECT_EQ(check_read(registered, 0, {.route = Route::gds}).routes.at("gds"), 6 * mib);
}

TEST_F(StandInCuFile, BringsTheBlocksOfACompressedModel) {
  const Bytes data = weights(8 * mib);
  const std::vector<TensorWrite> writes{{"w", DType::bfloat16, {data.size() / 2}, data}};
  save(folder() / "m.hrz", writes, {}, engine());
  Buffer memory = poisoned(data.size(), gpu);
  const Report report = Model{folder() / "m.hrz", engine()}.load(
      std::vector<TensorRead>{{"w", memory}}, {.route = Route::gds});
  EXPECT_TRUE(same_bytes(download(memory), data));
  EXPECT_GT(report.routes.at("gds"), report.stored_bytes / 100 * 95);
}

TEST_F(StandInCuFile, IsPickedForColdDataOnly) {
  const File file = proved_file();
  EXPECT_EQ(check_read(file, 0, {}).routes.at("gds"), 6 * mib);
  EXPECT_TRUE(went_by(check_read(file, 0, {.cache = Cache::keep}), "staged"));
  EXPECT_TRUE(went_by(check_read(file, 0, {}), "staged"));
}

TEST_F(StandInCuFile, IsNotOpenedWhereItCannotHelp) {
  const File file = file_with(bytes());
  EXPECT_TRUE(has_note(check_read(file, 0, {.cache = Cache::bypass}), "too little"));
  const Folder bare;
  use_machine(bare);
  EXPECT_TRUE(has_note(check_read(file_with(bytes()), 0, {.cache = Cache::bypass}),
                       "nvidia-fs is not loaded"));
  EXPECT_EQ(stand_in_resources()(), 0);
}

TEST_F(StandInCuFile, IsNeverCalledGdsWithoutProof) {
  for (const auto& [words, reason] : {std::pair{"compat", "compat mode"},
                                      {"silent", "no direct transfer"},
                                      {"moved", "unknown layout"},
                                      {"miscounted", "unknown layout"},
                                      {"crash", "crashed"},
                                      {"refuse-file", "5027"}}) {
    behave(words);
    use_machine(machine());
    const File file = file_with(bytes());
    EXPECT_TRUE(fails_with(ErrorCode::unsupported, reason,
                           [&] { check_read(file, 0, {.route = Route::gds}); }));
    const Report report = check_read(file, 0, {.cache = Cache::bypass});
    EXPECT_TRUE(went_by(report, "staged"));
    EXPECT_TRUE(has_note(report, reason));
  }
}

TEST_F(StandInCuFile, IsJudgedByTheLayoutOfItsVersion) {
  for (const char* version : {"1150", "1180", "1190", "1200"}) {
    ::setenv("HEADRACE_FAKE_CUFILE_VERSION", version, 1);
    behave("compat");
    use_machine(machine());
    EXPECT_TRUE(fails_with(ErrorCode::unsupported, "compat mode",
                           [&] { check_read(file_with(bytes()), 0, {.route = Route::gds}); }));
    behave("");
    use_machine(machine());
    EXPECT_EQ(check_read(file_with(bytes()), 0, {.route = Route::gds}).routes.at("gds"), 6 * mib);
  }
  ::unsetenv("HEADRACE_FAKE_CUFILE_VERSION");
}

TEST_F(StandInCuFile, FallsBackForOneFileAndSaysWhy) {
  const File accepted = proved_file();
  const File refused = file_with(bytes());
  behave("refuse-file");
  Buffer memory{2 * mib, gpu};
  const std::vector<Extent> extents{{&accepted, 0, mib, memory.data()},
                                    {&refused, mib, mib, memory.data() + mib}};
  const Report report = engine().read(extents, {.cache = Cache::bypass});
  EXPECT_EQ(report.routes.at("gds"), mib);
  EXPECT_EQ(report.routes.at("staged"), mib);
  EXPECT_TRUE(has_note(report, refused.path().filename().native() +
                                   "' cannot be opened with cuFile: cuFile error 5027"));
  EXPECT_TRUE(same_bytes(download(memory), part(bytes(), 0, 2 * mib)));
}

TEST_F(StandInCuFile, AnErrorMidwayFallsBackUnlessTheRouteWasForced) {
  const File file = proved_file();
  behave("fail-code");
  EXPECT_TRUE(has_note(check_read(file, 0, {}), "given up"));
  EXPECT_TRUE(
      fails_with(ErrorCode::device, "5030", [&] { check_read(file, 0, {.route = Route::gds}); }));
  behave("fail-errno");
  EXPECT_TRUE(
      fails_with(ErrorCode::io, "Input/output", [&] { check_rows(file.path(), Route::gds); }));
}

/// Without GDS hardware, the real library takes only tmpfs, from 1.17 on, and only in compat mode.
class RealCuFile : public CuFileTest {
 protected:
  void SetUp() override {
    CuFileTest::SetUp();
    if (has_ended()) return;
    if (stand_in_resources() != nullptr || fake_driver() != nullptr)
      GTEST_SKIP() << "it needs the real driver and the real cuFile";
  }

  [[nodiscard]] std::filesystem::path file_in_memory() const {
    return in_memory_.write("file", bytes());
  }

 private:
  Folder in_memory_{"/dev/shm"};
};

TEST_F(RealCuFile, MovesBytesInCompatModeAndIsReportedAsThat) {
  const File file{file_in_memory(), Mode::update, engine()};
  const Report report = check_read(file, 100, {.route = Route::cufile_compat});
  EXPECT_EQ(report.routes.at("cufile-compat"), (6 * mib) - 4096);
  EXPECT_FALSE(report.routes.contains("gds"));
  check_read(file, 0, {.route = Route::cufile_compat}, MemoryKind::managed);

  const Bytes other = random_bytes(bytes().size());
  const Buffer memory = upload(other, gpu);
  EXPECT_EQ(file.write(memory, 0, {.route = Route::cufile_compat}).routes.at("cufile-compat"),
            6 * mib);
  EXPECT_TRUE(same_bytes(contents_of(file.path()), other));
  EXPECT_FALSE(std::filesystem::exists("cufile.log"));
}

TEST_F(RealCuFile, MovesRowsInBatches) { check_rows(file_in_memory(), Route::cufile_compat); }

TEST_F(RealCuFile, ShowsItsCompatModeToTheProbe) {
  const File file{file_in_memory(), Mode::update, engine()};
  Buffer memory = poisoned(mib, gpu);
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, "compat mode",
                         [&] { file.read(memory, 0, {.route = Route::gds}); }));
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, "compat mode",
                         [&] { file.write(memory, 0, {.route = Route::gds}); }));
  EXPECT_TRUE(same_bytes(contents_of(file.path()), bytes()));
}

}  // namespace
}  // namespace headrace::gds_test
