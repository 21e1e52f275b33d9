#include <fcntl.h>
#include <sys/file.h>

#include <atomic>
#include <deque>
#include <thread>

#include <fmt/core.h>

#include "base/descriptor.hpp"
#include "support/models.hpp"
#include "support/reference_crc.hpp"

namespace headrace::save_test {
namespace {

using Writes = std::vector<TensorWrite>;
using Names = std::vector<std::string>;

constexpr std::size_t tensor_size = 70'000;

/// How a folder holds its model.
struct Form {
  std::uint64_t shards;
  bool is_compressed = false;

  [[nodiscard]] std::size_t files() const { return shards == 1 ? 1 : shards + 1; }
};

/// Every change between one file and shards, and between the formats.
std::vector<std::pair<Form, Form>> all_changes() {
  constexpr std::array forms{Form{1}, Form{3}, Form{1, true}, Form{3, true}};
  std::vector<std::pair<Form, Form>> changes;
  for (const Form from : forms) {
    for (const Form to : forms) changes.emplace_back(from, to);
  }
  return changes;
}

std::string describe(Form from, Form to) {
  return fmt::format("from {} to {} files, compressed: {} to {}", from.shards, to.shards,
                     from.is_compressed, to.is_compressed);
}

class Save : public EngineTest {
 protected:
  /// Three tensors that are all `letter`, in `shards` files.
  void save_version(char letter, std::uint64_t shards, SaveOptions options = {}) const {
    save_version(letter, Form{shards}, folder(), std::move(options));
  }

  void save_version(char letter, Form form, const Folder& place, SaveOptions options = {}) const {
    const Bytes data(tensor_size, static_cast<std::byte>(letter));
    Writes writes;
    for (const char* name : {"a", "b", "c"})
      writes.push_back({name, DType::uint8, {data.size()}, data});
    options.max_shard_size = (4 - form.shards) * tensor_size;
    options.compress = form.is_compressed;
    save(place.path(), writes, options, engine());
  }

  /// The letter that all of the model holds, or '?'.
  [[nodiscard]] char version(const Folder& place) const {
    const Model model{place.path(), engine()};
    const std::string all = loaded(model, "a") + loaded(model, "b") + loaded(model, "c");
    return all == std::string(3 * tensor_size, all[0]) ? all[0] : '?';
  }
  [[nodiscard]] char version() const { return version(folder()); }

  /// Saves, and gives what a kill would have left at each sync. The last state is the finished one.
  [[nodiscard]] std::deque<Folder> states_during_save(char letter, Form form,
                                                      const Folder& place) const {
    std::deque<Folder> states;
    const auto keep_state = [&] {
      const Folder& state = states.emplace_back();
      for (const std::string& name : place.names())
        std::filesystem::create_hard_link(place / name, state / name);
    };
    const auto saver = std::this_thread::get_id();
    const IoFaults faults{[&](Call call, std::uint64_t) {
      if (call == Call::sync && std::this_thread::get_id() == saver) keep_state();
      return Fault{};
    }};
    save_version(letter, form, place);
    keep_state();
    return states;
  }
};

TEST_F(Save, TakesTensorsOneAtATimeUnderAnyFileName) {
  const std::array<std::string_view, 2> names{"first", "second"};
  Bytes reused(3);
  std::size_t count = 0;
  const auto next = [&]() -> std::optional<TensorWrite> {
    if (count == names.size()) return std::nullopt;
    std::ranges::fill(reused, static_cast<std::byte>('x' + count));
    return TensorWrite{names[count++], DType::uint8, {3}, reused};
  };
  save_each(folder() / "last.ckpt", next, {.format = Format::safetensors}, engine());
  const Model model{folder() / "last.ckpt", engine()};
  EXPECT_EQ(model.format(), Format::safetensors);
  EXPECT_EQ(loaded(model, "first") + loaded(model, "second"), "xxxyyy");
}

TEST_F(Save, WritesTheDocumentedHeader) {
  const std::string digits = "123456789";
  const Bytes zeros(32);
  save(folder() / "m.safetensors",
       Writes{{"a\"", DType::uint8, {9}, std::as_bytes(std::span{digits})},
              {"b", DType::float32, {2, 4}, zeros}},
       {.metadata = {{"headrace.crc32c", "stale"}, {"k", "v"}}}, engine());
  std::string json =
      "{\"__metadata__\":\t \t"
      R"({"headrace.crc32c":"2:????????:00000000:e30692838a9136aa","format":"pt","k":"v"},)"
      R"("a\"":{"dtype":"U8","shape":[9],"data_offsets":[32,41]},)"
      R"("b":{"dtype":"F32","shape":[2,4],"data_offsets":[0,32]}})";
  json.resize(base::align_up(json.size(), 8), ' ');
  const std::size_t at = json.find('?');
  const auto rest = std::as_bytes(std::span{json}.subspan(at + 8));
  json.replace(at, 8, fmt::format("{:08x}", reference_crc(rest)));
  EXPECT_EQ(as_text(contents_of(folder() / "m.safetensors")),
            safetensors_file(json, as_text(zeros) + digits));
}

TEST_F(Save, ChecksumsAreVoidWithoutTheSignatureOrInALaterVersion) {
  const auto report_for = [&](std::string_view space, std::string_view list) {
    const auto json = fmt::format(R"({{"__metadata__":{}{{"headrace.crc32c":"{}"}},)"
                                  R"("w":{{"dtype":"U8","shape":[9],"data_offsets":[0,9]}}}})",
                                  space, list);
    Bytes memory(9);
    const Model model{folder().write("m", safetensors_file(json, "123456789")), engine()};
    EXPECT_TRUE(model.metadata().empty());
    return model.load(std::vector<TensorRead>{{"w", memory}});
  };
  EXPECT_EQ(report_for("\t \t", "1:e3069283").verified_bytes, 9U);
  EXPECT_EQ(report_for("", "1:00000000").verified_bytes, 0U);
  EXPECT_EQ(report_for("\t \t", "3:00000000").verified_bytes, 0U);
  EXPECT_EQ(report_for("\t \t", "1:").verified_bytes, 0U);
}

TEST_F(Save, LeavesOnlyTheNewWeightsAndWhatWasNotTheModels) {
  folder().write("config.json", "{}");
  folder().write("adapter.safetensors", "");
  const auto holds = [&](Names weights) {
    weights.insert(weights.begin(), {"adapter.safetensors", "config.json"});
    return folder().names() == weights;
  };
  save_version('a', 1);
  EXPECT_TRUE(holds({"model.safetensors"}));
  save_version('b', 2);
  EXPECT_TRUE(holds({"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors",
                     "model.safetensors.index.json"}));
  save_version('c', 2);
  EXPECT_TRUE(holds({"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors",
                     "model.safetensors.index.json"}));
  save_version('d', 1);
  EXPECT_TRUE(holds({"model.safetensors"}));
  EXPECT_EQ(version(), 'd');
}

TEST_F(Save, AnOldIndexCannotMakeItDeleteOtherFiles) {
  const Folder elsewhere;
  elsewhere.write("theirs.safetensors", "");
  std::filesystem::create_directory_symlink(elsewhere.path(), folder() / "link");
  folder().write("config.json", "{}");
  folder().write(
      "model.safetensors.index.json",
      R"({"weight_map":{"a":"config.json","b":"link/theirs.safetensors","c":"model.safetensors"}})");
  save_version('a', 1);
  EXPECT_EQ(folder().names(), (Names{"config.json", "link", "model.safetensors"}));
  EXPECT_EQ(elsewhere.names(), Names{"theirs.safetensors"});
}

TEST_F(Save, AFailureAtAnyCallLeavesOneWholeModel) {
  for (const auto& [from, to] : all_changes()) {
    SCOPED_TRACE(describe(from, to));
    bool has_failed = true;
    for (int successes = 0; has_failed; ++successes) {
      save_version('o', from, folder());
      std::atomic<int> left{successes};
      try {
        const IoFaults faults{[&](Call call, std::uint64_t) {
          const bool fails = (call == Call::write || call == Call::sync) && left-- <= 0;
          return Fault{.error = fails ? EIO : 0};
        }};
        save_version('n', to, folder());
        has_failed = false;
      } catch (const Error& error) {
        EXPECT_EQ(error.details().system_error, EIO);
      }
      const char now = version();
      ASSERT_TRUE(now == 'n' || (now == 'o' && has_failed)) << "at " << successes;
      save_version('x', {2, successes % 2 == 0}, folder());
      EXPECT_EQ(folder().names().size(), 3U) << "the next save must remove what this one left";
    }
  }
}

TEST_F(Save, AKillAtAnyStepOfAChangeOfFormatLeavesOneWholeModel) {
  for (const auto& [from, to] : all_changes()) {
    if (from.is_compressed == to.is_compressed) continue;
    for (const bool lacks_index : {false, true}) {
      if (lacks_index && from.shards == 1) continue;
      SCOPED_TRACE(describe(from, to) + (lacks_index ? ", with no index" : ""));
      const Folder place;
      save_version('o', from, place);
      if (lacks_index) std::filesystem::remove(place / place.names().back());
      std::string versions;
      for (const Folder& state : states_during_save('n', to, place)) {
        versions += version(state);
        // The next save, in either format, may be killed too.
        const Form next = versions.size() % 2 == 0 ? from : to;
        for (const Folder& later : states_during_save('x', next, state)) {
          const char now = version(later);
          ASSERT_TRUE(now == versions.back() || now == 'x') << versions << now;
        }
        EXPECT_EQ(state.names().size(), next.files()) << versions;
      }
      EXPECT_TRUE(std::ranges::is_sorted(versions, std::greater{})) << versions;
      EXPECT_EQ(std::pair(versions.front(), versions.back()), std::pair('o', 'n'));
      EXPECT_EQ(place.names().size(), to.files());
    }
  }
}

TEST_F(Save, AFailedChangeOfFormatRemovesWhatItHadCommitted) {
  for (const auto& [from, to] : all_changes()) {
    if (from.is_compressed == to.is_compressed) continue;
    SCOPED_TRACE(describe(from, to));
    save_version('o', from, folder());
    const Names before = folder().names();
    for (int successes = 0; version() == 'o'; ++successes) {
      ASSERT_EQ(folder().names(), before) << "at " << successes;
      std::atomic<int> left{successes};
      const IoFaults faults{[&](Call call, std::uint64_t) {
        return Fault{.error = call == Call::sync && left-- == 0 ? EIO : 0};
      }};
      EXPECT_THROW(save_version('n', to, folder()), Error);
    }
  }
}

TEST_F(Save, BothCommitsOfShardsLeaveOneWholeModelAtEveryStep) {
  save_version('o', 3);
  const auto saver = std::this_thread::get_id();
  Names steps;
  {
    const IoFaults faults{[&](Call call, std::uint64_t) {
      if (call != Call::sync || std::this_thread::get_id() != saver) return Fault{};
      const Model model{folder().path(), engine()};
      const std::string step = fmt::format("{} {}", version(), model.files()[0].stem().native());
      if (steps.empty() || steps.back() != step) steps.push_back(step);
      return Fault{};
    }};
    save_version('n', 3);
  }
  EXPECT_EQ(steps,
            (Names{"o model-00001-of-00003", "n model2-00001-of-00003", "n model-00001-of-00003"}));
}

TEST_F(Save, AReaderSeesOneVersionWhileTwoSaversChangeTheLayoutAndTheFormat) {
  save_version('a', 1);
  std::atomic<int> savers{2};
  const auto keep_saving = [&](char letter) {
    for (std::uint64_t round = 0; round < 15; ++round)
      save_version(letter++, {1 + (round % 3), round % 4 == 1}, folder());
    --savers;
  };
  const std::jthread first{keep_saving, 'a'};
  const std::jthread second{keep_saving, 'A'};
  while (savers > 0) ASSERT_NE(version(), '?');
  EXPECT_EQ(folder().names().size(), 4U);
}

TEST_F(Save, WaitsForAnotherSaverAndCanBeAbandonedMeanwhile) {
  save_version('a', 1);
  const base::Descriptor lock{::open(folder().path().c_str(), O_RDONLY)};
  ASSERT_EQ(::flock(lock.get(), LOCK_EX), 0);
  const auto give_up = [](Progress progress) {
    if (progress.bytes == 0) throw std::runtime_error{"tired"};
  };
  EXPECT_THROW(save_version('b', 2, {.on_progress = give_up}), std::runtime_error);
  EXPECT_EQ(version(), 'a');
}

TEST_F(Save, OneThatInterruptsAnotherToItsFolderIsRefusedInsteadOfHanging) {
  save_version('a', 1);
  const auto save_again = [&](Progress) { save_version('c', 1); };
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "has interrupted another",
                         [&] { save_version('b', 1, {.on_progress = save_again}); }));
  EXPECT_EQ(version(), 'a');
}

TEST_F(Save, AWaitForABackgroundSaveThatTheCallerHoldsUpIsRefused) {
  std::optional<PendingSave> pending;
  const auto save_again = [&](Progress) {
    pending = save_async(folder().path(), {}, {}, engine());
    pending->wait();
  };
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "has interrupted another",
                         [&] { save_version('b', 1, {.on_progress = save_again}); }));
  pending->wait();
  EXPECT_EQ(folder().names(), Names{"model.safetensors"});
  free_snapshot_memory();
}

TEST_F(Save, NewShardsTakeTheOldModelsPermissions) {
  using std::filesystem::perms;
  save_version('a', 1);
  std::filesystem::permissions(folder() / "model.safetensors", perms::owner_read);
  save_version('b', 2);
  EXPECT_EQ(std::filesystem::status(folder() / "model-00002-of-00002.safetensors").permissions(),
            perms::owner_read);
}

TEST_F(Save, RefusesWhatCannotBeStoredBeforeMakingAnything) {
  const Bytes data(16);
  const auto refuses = [&](const char* name, std::string_view words, const Writes& writes,
                           const SaveOptions& options = {},
                           ErrorCode code = ErrorCode::invalid_argument) {
    return fails_with(code, words, [&] { save(folder() / name, writes, options, engine()); });
  };
  const TensorWrite good{"w", DType::uint8, {16}, data};
  const TensorWrite other{"v", DType::bfloat16, {8}, data};
  EXPECT_TRUE(refuses("m", "'w' is given twice", {good, good}));
  EXPECT_TRUE(
      refuses("m", "not the size of uint8 of shape [17]", {{"w", DType::uint8, {17}, data}}));
  EXPECT_TRUE(refuses("m", "not UTF-8", {{"\xff", DType::uint8, {16}, data}}));
  EXPECT_TRUE(refuses("m", "reserves", {{"__metadata__", DType::uint8, {16}, data}}));
  EXPECT_TRUE(
      refuses("m", "complex128", {{"w", DType::complex128, {}, data}}, {}, ErrorCode::unsupported));
  EXPECT_TRUE(refuses("m.npz", "bfloat16", {other}, {}, ErrorCode::unsupported));
  EXPECT_TRUE(refuses("m.npy", "one array, not 2", {good, other}));
  EXPECT_TRUE(refuses("m.npy", "more bytes than", {{"w", DType::opaque, {1}, data, "'<U1'"}}));
  EXPECT_TRUE(refuses("m.pt", "nor named for a format", {good}));
  EXPECT_TRUE(
      refuses("m.safetensors", "path is that of one file", {good, other}, {.max_shard_size = 16}));
  EXPECT_TRUE(refuses("m.safetensors", "that of safetensors", {good}, {.compress = true}));
  EXPECT_TRUE(refuses("m.npz", "that of npz", {good}, {.format = Format::hrz}));
  EXPECT_TRUE(refuses("m", "set to npy", {good}, {.format = Format::npy, .compress = true}));
  EXPECT_TRUE(
      refuses("m.hrz", "was forced", {good}, {.route = Route::gds}, ErrorCode::unsupported));
  EXPECT_TRUE(folder().names().empty());
}

TEST_F(Save, AFailedSaveRemovesTheFoldersThatItMade) {
  const Bytes data(16);
  const IoFaults faults{Call::write, ENOSPC};
  EXPECT_TRUE(fails_with(ErrorCode::no_space, "space", [&] {
    save(folder() / "runs/1/", Writes{{"w", DType::uint8, {16}, data}}, {}, engine());
  }));
  EXPECT_TRUE(folder().names().empty());
}

using SaveFromGpu = GpuTest;

TEST_F(SaveFromGpu, TensorsOnTheHostAndTheGpuShareAFileAndFollowTheStream) {
  const Bytes data = random_bytes(3 * mib + 1);
  const Buffer source = upload(data, gpu);
  Buffer memory = poisoned(data.size(), gpu);
  const Stream stream{gpu};
  const Writes writes{{"gpu", DType::uint8, {data.size()}, memory},
                      {"host", DType::uint8, {data.size()}, data}};
  for (const char* name : {"m.safetensors", "m.npz"}) {
    fill(memory, 0);
    Gate gate{stream};
    copy(memory, source, stream);
    const auto open_gate = [&, is_open = false](Progress) mutable {
      if (!std::exchange(is_open, true)) gate.open();
    };
    const Report report =
        save(folder() / name, writes, {.stream = stream, .on_progress = open_gate}, engine());
    EXPECT_EQ(report.bytes, 2 * data.size());
    const Model model{folder() / name, engine()};
    EXPECT_TRUE(loaded(model, "gpu") == as_text(data));
    EXPECT_TRUE(loaded(model, "host", gpu) == as_text(data));
  }
}

using SaveFromFakeGpus = FakeGpuTest;

TEST_F(SaveFromFakeGpus, OneGpuIsWrittenWhileAnotherIsStillBusy) {
  const Bytes first = random_bytes((3 * mib) + 1);
  const Bytes second = random_bytes(mib + 3);
  const Buffer busy = upload(first, gpu);
  const Buffer idle = upload(second, Device::cuda(1));
  const Writes writes{{"busy", DType::uint8, {first.size()}, busy},
                      {"idle", DType::uint8, {second.size()}, idle}};
  const auto save_both = [&](const SaveOptions& options) {
    return save(folder() / "m.safetensors", writes, options, engine());
  };
  save_both({});  // The first use of a GPU allocates, which may wait for its streams.
  Gate gate{StreamView::from_native_handle(nullptr, gpu)};
  std::uint64_t written_meanwhile = 0;
  int calls = 0;
  const Report report = save_both({.on_progress = [&](Progress progress) {
    EXPECT_EQ(progress.total_bytes, first.size() + second.size());
    if (written_meanwhile > 0) return;
    if (++calls == 400)
      gate.open();  // A save that waits for the first GPU fails, and does not hang.
    if (progress.bytes < second.size()) return;
    written_meanwhile = progress.bytes;
    if (calls < 400) gate.open();
  }});
  EXPECT_LT(calls, 400);
  EXPECT_EQ(written_meanwhile, second.size());
  EXPECT_EQ(report.bytes, first.size() + second.size());
  const Model model{folder() / "m.safetensors", engine()};
  EXPECT_TRUE(loaded(model, "busy") == as_text(first));
  EXPECT_TRUE(loaded(model, "idle") == as_text(second));
}

TEST_F(SaveFromGpu, ChecksumsAreOfWhatWasWrittenThoughTheMemoryChanges) {
  for (const Device device : {Device::host(), gpu}) {
    const Bytes data = random_bytes(100'000);
    Buffer memory = upload(data, device);
    const auto change_memory = [&](Call call, std::uint64_t) {
      if (call == Call::write) fill(memory, 0);
      return Fault{};
    };
    {
      const IoFaults faults{change_memory};
      save(folder() / "m", Writes{{"w", DType::uint8, {data.size()}, memory}}, {}, engine());
    }
    EXPECT_TRUE(loaded(Model{folder() / "m", engine()}, "w") == as_text(data));

    copy(memory, data);
    const File file{folder() / "raw", Mode::write, engine()};
    const IoFaults faults{change_memory};
    EXPECT_EQ(file.write(memory, 0, {.checksum = true}).crc32c, reference_crc(data));
  }
}

}  // namespace
}  // namespace headrace::save_test
