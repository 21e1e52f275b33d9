#include "verify/selftest.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include <fmt/core.h>

#include "base/crc.hpp"
#include "base/size.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"
#include "verify/rig.hpp"
#include "verify/routes.hpp"

namespace headrace::verify {
namespace {

/// More than one chunk, and no multiple of anything.
constexpr std::size_t odd_size = (2 * base::mib) + 4099;

void memory_kinds(Rig& rig) {
  const Bytes bytes = rig.random_bytes(odd_size);
  const File file = rig.file_with(bytes);
  const Stream stream{rig.device()};
  for (const auto& [kind, name] : {std::pair{MemoryKind::pinned, "pinned memory"},
                                   {MemoryKind::mapped, "mapped memory"},
                                   {MemoryKind::managed, "managed memory"}}) {
    Buffer memory{bytes.size(), rig.device(), {.kind = kind}};
    fill(memory, 0, stream);
    file.read(memory, 0, {.stream = stream});
    require_bytes(name, memory, bytes);
  }
}

void checksums(Rig& rig) {
  namespace crc = base::crc;
  constexpr std::string_view digits = "123456789";
  require(crc32c(rig.upload(std::as_bytes(std::span{digits}))) == 0xe3069283,
          "the CRC-32C of \"123456789\" is not the standard's");
  const Bytes bytes = rig.random_bytes(odd_size);
  const std::uint32_t expected =
      crc::finish(crc::Polynomial::castagnoli, crc::portable_remainder(bytes), bytes.size());
  Buffer memory{bytes.size(), rig.device()};
  require(rig.file_with(bytes).read(memory, 0, {.checksum = true}).crc32c == expected,
          "the checksum of a read is not that of the file");
}

void gathers(Rig& rig) {
  constexpr std::uint64_t length = 131;
  const Bytes bytes = rig.random_bytes(odd_size);
  std::vector<std::uint64_t> offsets;
  Bytes expected;
  for (std::uint64_t row = 0; row < 5000; ++row) {
    offsets.push_back(row * 1'000'003 % (bytes.size() - length));
    std::ranges::copy(std::span{bytes}.subspan(offsets.back(), length),
                      std::back_inserter(expected));
  }
  Buffer memory{expected.size(), rig.device()};
  rig.file_with(bytes).gather(memory, offsets, length);
  require_bytes("the rows", memory, expected);
}

void casts(Rig& rig) {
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
  save(rig.path("model"), tensors, {}, rig.engine());

  Buffer widened{wide.size(), rig.device()};
  Buffer narrowed{narrow.size(), rig.device()};
  Model{rig.path("model"), rig.engine()}.load(
      std::array{TensorRead{"narrow", widened, {}, DType::float32},
                 TensorRead{"wide", narrowed, {}, DType::bfloat16}});
  require_bytes("bfloat16 as float32", widened, wide);
  require_bytes("float32 as bfloat16", narrowed, narrow);
}

/// Holds up a stream's later work for so long that a transfer which did not wait would come first.
/// It lets go by the clock, so nothing can hang behind it.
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

void read_follows_stream(Rig& rig) {
  const Bytes bytes = rig.random_bytes(odd_size);
  const File file = rig.file_with(bytes);
  Buffer memory{bytes.size(), rig.device()};
  const Stream stream{rig.device()};
  const Delay delay{stream};
  fill(memory, 0, stream);
  file.read(memory, 0, {.stream = stream});
  stream.synchronize();
  require_bytes("what was read", memory, bytes);
}

void write_follows_stream(Rig& rig) {
  const File file = rig.file_with({});
  Buffer memory = rig.upload(rig.random_bytes(odd_size));
  const Bytes bytes = rig.random_bytes(odd_size);
  const Buffer later = rig.upload(bytes);
  const Stream stream{rig.device()};
  const Delay delay{stream};
  copy(memory, later, stream);
  file.write(memory, 0, {.stream = stream});
  require_bytes("the file", contents_of(file.path()), bytes);
}

void stream_follows_read(Rig& rig) {
  const Bytes bytes = rig.random_bytes(odd_size);
  const File file = rig.file_with(bytes);
  Buffer memory = rig.upload(rig.random_bytes(odd_size));
  Buffer result{bytes.size(), rig.device()};
  const Stream stream{rig.device()};
  const Delay delay{stream};
  const Transfer read = file.read_async(memory, 0, {.stream = stream, .enqueue = true});
  copy(result, memory, stream);
  stream.synchronize();
  read.wait();
  require_bytes("what the stream saw", result, bytes);
}

void model_round_trip(Rig& rig) {
  const Bytes bytes = rig.random_bytes(odd_size);
  const Buffer saved = rig.upload(bytes);
  constexpr std::size_t border = std::size_t{300} * 500 * sizeof(float);
  const std::array tensors{
      TensorWrite{"matrix", DType::float32, {300, 500}, saved.span().first(border)},
      TensorWrite{"rest", DType::uint8, {odd_size - border}, saved.span().subspan(border)}};
  save(rig.path("model"), tensors, {.max_shard_size = base::mib}, rig.engine());

  const Model model{rig.path("model"), rig.engine()};
  require(model.files().size() == 2, "the model is not in two shards");
  require(model.at("matrix").shape == tensors[0].shape, "a tensor has another shape");
  Buffer loaded{bytes.size(), rig.device()};
  const Report report = model.load(std::array{TensorRead{"matrix", loaded.span().first(border)},
                                              TensorRead{"rest", loaded.span().subspan(border)}});
  require_bytes("the model", loaded, bytes);
  require(report.verified_bytes == bytes.size(), "its stored checksums were not checked");
}

void background_save(Rig& rig) {
  const Bytes bytes = rig.random_bytes(odd_size);
  Buffer memory = rig.upload(bytes);
  const std::array tensors{TensorWrite{"bytes", DType::uint8, {odd_size}, memory}};
  const PendingSave pending = save_async(rig.path("model"), tensors, {}, rig.engine());
  fill(memory, 0);
  pending.wait();
  Model{rig.path("model"), rig.engine()}.load(std::array{TensorRead{"bytes", memory}});
  require_bytes("the model", memory, bytes);
}

void damage_is_caught(Rig& rig) {
  const Bytes bytes = rig.random_bytes(odd_size);
  const std::filesystem::path path = rig.path("model.safetensors");
  save(path, std::array{TensorWrite{"bytes", DType::uint8, {odd_size}, bytes}}, {}, rig.engine());
  const File file{path, Mode::update, rig.engine()};
  file.write(std::array{bytes.back() ^ std::byte{1}}, file.size() - 1);

  Buffer memory{bytes.size(), rig.device()};
  try {
    Model{path, rig.engine()}.load(std::array{TensorRead{"bytes", memory}});
  } catch (const Error& error) {
    if (error.code() == ErrorCode::bad_checksum) return;
    throw;
  }
  require(false, "a model with a flipped bit was loaded");
}

enum class Needs { nothing, gpu };

/// A feature's check passes by returning, and fails by throwing.
struct Feature {
  const char* name;
  const char* proof;
  Needs needs;
  void (*check)(Rig&);
};

// The kernel that packs rows is proved by the route `packed`.
constexpr std::array features{
    Feature{"memory kinds", "pinned, mapped and managed memory are filled", Needs::gpu,
            memory_kinds},
    Feature{"checksums", "CRC-32C agrees with the standard and with a table", Needs::nothing,
            checksums},
    Feature{"gathers", "scattered rows arrive in order", Needs::nothing, gathers},
    Feature{"casts", "bfloat16 and float32 become each other", Needs::nothing, casts},
    Feature{"stream, then read", "a read waits for earlier work", Needs::gpu, read_follows_stream},
    Feature{"stream, then write", "a write waits for earlier work", Needs::gpu,
            write_follows_stream},
    Feature{"read, then stream", "later work waits for a queued read", Needs::gpu,
            stream_follows_read},
    Feature{"save and load", "a sharded model comes back as it was", Needs::nothing,
            model_round_trip},
    Feature{"background save", "it keeps the tensors as they were at the call", Needs::nothing,
            background_save},
    Feature{"damaged model", "one flipped bit is caught", Needs::nothing, damage_is_caught},
};

Result check_feature(const Feature& feature, Rig& rig) try {
  feature.check(rig);
  return {feature.name, Status::passed, feature.proof};
} catch (const std::exception& failure) {
  return {feature.name, Status::failed, failure.what()};
}

}  // namespace

std::vector<Result> selftest(const std::filesystem::path& folder, Device device,
                             const Announce& announce) {
  const Engine engine;  // With no setting from the environment, which could rule out a check.
  std::vector<Result> results = check_routes({.folder = folder,
                                              .device = device,
                                              .longest = odd_size,
                                              .seed = fresh_seed(),
                                              .announce = announce},
                                             engine);
  for (const Feature& feature : features) {
    if (feature.needs == Needs::gpu && device.is_host()) {
      results.push_back({feature.name, Status::skipped, "it needs a GPU"});
      continue;
    }
    if (announce) announce(feature.name);
    Rig rig{folder, engine, device, fresh_seed()};
    results.push_back(check_feature(feature, rig));
  }
  return results;
}

}  // namespace headrace::verify
