// `headrace selftest`, which checks each feature of an installation.

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <thread>

#include <headrace/headrace.hpp>

#include "base/crc.hpp"
#include "base/size.hpp"
#include "command.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"
#include "output.hpp"
#include "scratch.hpp"
#include "test_data.hpp"
#include "transfer/copy.hpp"
#include "verify/result.hpp"
#include "verify/routes.hpp"

namespace headrace::cli::verify {
namespace {

/// Larger than one of the engine's tasks, and not aligned to anything.
constexpr std::size_t odd_size = (2 * base::mib) + 4099;

/// What one check works with.
struct Fixture {
  Scratch folder;
  Engine engine;
  Device device;

  [[nodiscard]] std::string path(const char* name) const { return folder.path() + "/" + name; }

  /// A copy of `bytes` on the device.
  [[nodiscard]] Buffer upload(std::span<const std::byte> bytes) const {
    Buffer buffer{bytes.size(), device};
    copy(buffer, bytes);
    return buffer;
  }

  /// A file that plain calls have filled, open for reading and writing.
  [[nodiscard]] File file_with(Bytes bytes) const {
    const storage::OpenFile plain{path("data"), O_RDWR | O_CREAT | O_TRUNC};
    plain.write_fully({0, bytes.data(), bytes.size()});
    return File{plain.path(), Mode::update, engine};
  }
};

void memory_kinds(const Fixture& fixture) {
  const Bytes bytes = random_bytes(odd_size);
  const File file = fixture.file_with(bytes);
  const Stream stream{fixture.device};
  for (const auto& [kind, name] : {std::pair{MemoryKind::pinned, "pinned memory"},
                                   {MemoryKind::mapped, "mapped memory"},
                                   {MemoryKind::managed, "managed memory"}}) {
    Buffer memory{bytes.size(), fixture.device, {.kind = kind}};
    fill(memory, 0, stream);
    file.read(memory, 0, {.stream = stream});
    require_bytes(name, memory, bytes);
  }
}

void copies(const Fixture& fixture) {
  const Bytes bytes = random_bytes(odd_size);
  for (const MemoryKind kind : {MemoryKind::pageable, MemoryKind::pinned}) {
    if (kind == MemoryKind::pinned && fixture.device.is_host()) continue;
    Buffer on_device{bytes.size(), fixture.device};
    Buffer on_host{bytes.size(), fixture.device, {.kind = kind}};
    Buffer back{bytes.size(), fixture.device};
    for (const transfer::Copy& each :
         {transfer::Copy{on_device, bytes}, {on_host, on_device}, {back, on_host}}) {
      transfer::start_copies(fixture.engine, {&each, 1}, {}, transfer::Caller::waits).wait();
      require_bytes("the copy", each.destination, bytes);
    }
  }
}

void checksums(const Fixture& fixture) {
  namespace crc = base::crc;
  constexpr std::string_view digits = "123456789";
  require(crc32c(fixture.upload(std::as_bytes(std::span{digits}))) == 0xe3069283,
          "the CRC-32C of \"123456789\" is not the standard's");
  const Bytes bytes = random_bytes(odd_size);
  const std::uint32_t expected =
      crc::finish(crc::Polynomial::castagnoli, crc::portable_remainder(bytes), bytes.size());
  Buffer memory{bytes.size(), fixture.device};
  require(fixture.file_with(bytes).read(memory, 0, {.checksum = true}).crc32c == expected,
          "the checksum of a read is not that of the file");
}

void gathers(const Fixture& fixture) {
  constexpr std::uint64_t length = 131;
  const Bytes bytes = random_bytes(odd_size);
  std::vector<std::uint64_t> offsets;
  Bytes expected;
  for (std::uint64_t row = 0; row < 5000; ++row) {
    offsets.push_back(row * 1'000'003 % (bytes.size() - length));
    std::ranges::copy(std::span{bytes}.subspan(offsets.back(), length),
                      std::back_inserter(expected));
  }
  Buffer memory{expected.size(), fixture.device};
  fixture.file_with(bytes).gather(memory, offsets, length);
  require_bytes("the rows", memory, expected);
}

void shuffled_batches(const Fixture& fixture) {
  constexpr std::uint64_t window = 131;
  constexpr std::uint64_t step = 100;
  const Bytes bytes = random_bytes(odd_size);
  const StoredArray array =
      open_array(fixture.file_with(bytes).path(), {.raw = true, .window = window, .step = step},
                 fixture.engine);
  BatchStream stream =
      batches({&array, 1}, {.size = 5000, .shuffle = true, .device = fixture.device});
  while (const auto batch = stream.next()) {
    Bytes expected;
    for (const std::uint64_t row : batch->rows) {
      std::ranges::copy(std::span{bytes}.subspan(row * step, window), std::back_inserter(expected));
    }
    require_bytes("a batch", batch->memory.front(), expected);
  }
}

void casts(const Fixture& fixture) {
  // By definition, a bfloat16 is the upper half of a float32. These are all the positive normal
  // ones.
  std::vector<std::uint16_t> halves;
  std::vector<std::uint32_t> wholes;
  for (std::uint16_t bits = 0x0080; bits < 0x7f80; ++bits) {
    halves.push_back(bits);
    wholes.push_back(std::uint32_t{bits} << 16);
  }
  const auto narrow = std::as_bytes(std::span{halves});
  const auto wide = std::as_bytes(std::span{wholes});
  const std::array tensors{TensorWrite{"narrow", DType::bfloat16, {halves.size()}, narrow},
                           TensorWrite{"wide", DType::float32, {wholes.size()}, wide}};
  save(fixture.path("model"), tensors, {}, fixture.engine);

  Buffer widened{wide.size(), fixture.device};
  Buffer narrowed{narrow.size(), fixture.device};
  Model{fixture.path("model"), fixture.engine}.load(
      std::array{TensorRead{"narrow", widened, {}, DType::float32},
                 TensorRead{"wide", narrowed, {}, DType::bfloat16}});
  require_bytes("bfloat16 as float32", widened, wide);
  require_bytes("float32 as bfloat16", narrowed, narrow);
}

/// Holds up a stream's later work for so long that a transfer which did not wait would come first.
/// A timer releases the stream, so nothing can hang behind it.
class Delay {
 public:
  explicit Delay(StreamView stream)
      : stream_{stream},
        flag_{sizeof(std::uint32_t), stream.device(), {.kind = MemoryKind::mapped}} {
    const std::atomic_ref flag{*reinterpret_cast<std::uint32_t*>(flag_.data())};
    flag.store(0);
    timer_ = std::jthread{[flag] {
      std::this_thread::sleep_for(std::chrono::milliseconds{50});
      flag.store(1);
    }};
    const cuda::ContextScope scope{stream.device()};
    cuda::check(scope->stream_wait_value(cuda::handle(stream), cuda::device_pointer(flag_.data()),
                                         1, CU_STREAM_WAIT_VALUE_GEQ),
                "hold up a stream");
  }
  Delay(const Delay&) = delete;
  Delay& operator=(const Delay&) = delete;
  ~Delay() { cuda::quiesce(stream_); }

 private:
  StreamView stream_;
  Buffer flag_;
  std::jthread timer_;
};

void read_follows_stream(const Fixture& fixture) {
  const Bytes bytes = random_bytes(odd_size);
  const File file = fixture.file_with(bytes);
  Buffer memory{bytes.size(), fixture.device};
  const Stream stream{fixture.device};
  const Delay delay{stream};
  fill(memory, 0, stream);
  file.read(memory, 0, {.stream = stream});
  stream.synchronize();
  require_bytes("what was read", memory, bytes);
}

void write_follows_stream(const Fixture& fixture) {
  const File file = fixture.file_with({});
  Buffer memory = fixture.upload(random_bytes(odd_size));
  const Bytes bytes = random_bytes(odd_size);
  const Buffer later = fixture.upload(bytes);
  const Stream stream{fixture.device};
  const Delay delay{stream};
  copy(memory, later, stream);
  file.write(memory, 0, {.stream = stream});
  const storage::OpenFile plain{file.path(), O_RDONLY};
  require_bytes("the file", read_plainly(plain, 0, plain.version().size), bytes);
}

void stream_follows_read(const Fixture& fixture) {
  const Bytes bytes = random_bytes(odd_size);
  const File file = fixture.file_with(bytes);
  Buffer memory = fixture.upload(random_bytes(odd_size));
  Buffer result{bytes.size(), fixture.device};
  const Stream stream{fixture.device};
  const Delay delay{stream};
  const Transfer read = file.read_async(memory, 0, {.stream = stream, .enqueue = true});
  copy(result, memory, stream);
  stream.synchronize();
  read.wait();
  require_bytes("what the stream saw", result, bytes);
}

void model_round_trip(const Fixture& fixture) {
  const Bytes bytes = random_bytes(odd_size);
  const Buffer saved = fixture.upload(bytes);
  constexpr std::size_t border = std::size_t{300} * 500 * sizeof(float);
  const std::array tensors{
      TensorWrite{"matrix", DType::float32, {300, 500}, saved.span().first(border)},
      TensorWrite{"rest", DType::uint8, {odd_size - border}, saved.span().subspan(border)}};
  save(fixture.path("model"), tensors, {.max_shard_size = base::mib}, fixture.engine);

  const Model model{fixture.path("model"), fixture.engine};
  require(model.files().size() == 2, "the model is not in two shards");
  require(model.at("matrix").shape == tensors[0].shape, "a tensor has another shape");
  Buffer loaded{bytes.size(), fixture.device};
  const Report report = model.load(std::array{TensorRead{"matrix", loaded.span().first(border)},
                                              TensorRead{"rest", loaded.span().subspan(border)}});
  require_bytes("the model", loaded, bytes);
  require(report.verified_bytes == bytes.size(), "its stored checksums were not checked");
}

void background_save(const Fixture& fixture) {
  const Bytes bytes = random_bytes(odd_size);
  Buffer memory = fixture.upload(bytes);
  const std::array tensors{TensorWrite{"bytes", DType::uint8, {odd_size}, memory}};
  const PendingSave pending = save_async(fixture.path("model"), tensors, {}, fixture.engine);
  fill(memory, 0);
  pending.wait();
  Model{fixture.path("model"), fixture.engine}.load(std::array{TensorRead{"bytes", memory}});
  require_bytes("the model", memory, bytes);
}

void damage_is_caught(const Fixture& fixture) {
  const Bytes bytes = random_bytes(odd_size);
  const std::filesystem::path path = fixture.path("model.safetensors");
  save(path, std::array{TensorWrite{"bytes", DType::uint8, {odd_size}, bytes}}, {}, fixture.engine);
  const File file{path, Mode::update, fixture.engine};
  file.write(std::array{bytes.back() ^ std::byte{1}}, file.size() - 1);

  Buffer memory{bytes.size(), fixture.device};
  try {
    Model{path, fixture.engine}.load(std::array{TensorRead{"bytes", memory}});
  } catch (const Error& error) {
    if (error.code() == ErrorCode::bad_checksum) return;
    throw;
  }
  require(false, "a model with a flipped bit was loaded");
}

void compression(const Fixture& fixture) {
  // As in real weights, the upper byte of each number takes only a few values.
  Bytes bytes = random_bytes(odd_size + 1);
  for (std::size_t i = 1; i < bytes.size(); i += 2) bytes[i] &= std::byte{0x83};
  const Buffer saved = fixture.upload(bytes);
  const std::array tensors{TensorWrite{"weights", DType::bfloat16, {bytes.size() / 2}, saved}};
  save(fixture.path("weights.hrz"), tensors, {}, fixture.engine);

  const Model model{fixture.path("weights.hrz"), fixture.engine};
  require(model.at("weights").compressed_bytes.value() < bytes.size(),
          "the weights did not shrink");
  // The host's decoder is the reference for both of a GPU's kernels.
  for (const Device device : {Device::host(), fixture.device}) {
    Buffer loaded{bytes.size(), device};
    model.load(std::array{TensorRead{"weights", loaded}});
    require_bytes("the decoded weights", loaded, bytes);
  }
}

enum class Needs { nothing, gpu };

/// A feature's check passes by returning, and fails by throwing.
struct Feature {
  const char* name;
  const char* proof;
  Needs needs;
  void (*check)(const Fixture&);
};

// The kernel that packs rows is proved by the route `packed`.
constexpr std::array features{
    Feature{"memory kinds", "reads into pinned, mapped and managed memory arrive intact",
            Needs::gpu, memory_kinds},
    Feature{"copies", "memory is copied to the device and back unchanged", Needs::nothing, copies},
    Feature{"checksums", "CRC-32C matches the standard and a CPU reference", Needs::nothing,
            checksums},
    Feature{"gathers", "scattered rows arrive in order", Needs::nothing, gathers},
    Feature{"batches", "shuffled batches hold the rows that they name", Needs::nothing,
            shuffled_batches},
    Feature{"casts", "bfloat16 converts to float32 and back", Needs::nothing, casts},
    Feature{"stream, then read", "a read waits for earlier work", Needs::gpu, read_follows_stream},
    Feature{"stream, then write", "a write waits for earlier work", Needs::gpu,
            write_follows_stream},
    Feature{"read, then stream", "later work waits for a queued read", Needs::gpu,
            stream_follows_read},
    Feature{"save and load", "a sharded model is unchanged by saving and loading", Needs::nothing,
            model_round_trip},
    Feature{"background save", "changing a tensor during the save does not affect the file",
            Needs::nothing, background_save},
    Feature{"damaged model", "one flipped bit is detected", Needs::nothing, damage_is_caught},
    Feature{"compression", "weights shrink, and are decoded unchanged", Needs::nothing,
            compression},
};

Result check_feature(const Feature& feature, const Fixture& fixture) try {
  feature.check(fixture);
  return {feature.name, Status::passed, feature.proof};
} catch (const std::exception& failure) {
  return {feature.name, Status::failed, failure.what()};
}

/// Checks the routes and then each feature. On the host, what needs a GPU is skipped.
std::vector<Result> selftest(const std::filesystem::path& folder, Device device) {
  const Engine engine;  // With no setting from the environment, which could rule out a check.
  std::vector<Result> results = check_routes(folder, device, odd_size, engine);
  StatusLine status;
  for (const Feature& feature : features) {
    if (feature.needs == Needs::gpu && device.is_host()) {
      results.push_back({feature.name, Status::skipped, "it needs a GPU"});
      continue;
    }
    status.show(feature.name);
    const Fixture fixture{{folder, Scratch::Kind::folder}, engine, device};
    results.push_back(check_feature(feature, fixture));
  }
  return results;
}

std::string temporary_folder() {
  const char* const folder = std::getenv("TMPDIR");
  return folder != nullptr && *folder != '\0' ? folder : "/tmp";
}

class Selftest final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("selftest", "Check that Headrace works on this machine",
               "  headrace selftest\n  headrace selftest --device cuda:1 --json");
    flags.details =
        "Without a GPU, the checks that need one are skipped, unless you pass --device\n"
        "cuda:0. The HEADRACE_ variables are ignored.\n";
    flags.option("PATH", "", "A folder for temporary files (default: $TMPDIR or /tmp)",
                 [this](const std::string& text) { folder_ = text; });
    declare_device(flags, device_);
    flags.json(json_);
  }

  void check() override {
    if (folder_.empty()) throw usage_error("PATH is empty");
  }

  [[nodiscard]] int run() const override {
    const Target target = choose_target(device_);
    return print_checks({.subject = "Headrace " HEADRACE_VERSION,
                         .kind = "installation",
                         .target = target,
                         .results = selftest(folder_, target.device)},
                        json_);
  }

 private:
  std::string folder_ = temporary_folder();
  std::optional<Device> device_;
  bool json_ = false;
};

}  // namespace

}  // namespace headrace::cli::verify

std::unique_ptr<headrace::cli::Command> headrace::cli::selftest_command() {
  return std::make_unique<verify::Selftest>();
}
