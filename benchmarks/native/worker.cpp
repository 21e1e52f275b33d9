// Headrace's side of suites/files.py and suites/codec.py, and the hardware limits.
// Usage: headrace_benchmark_worker FILE DEVICE
//
// It reads one request a line, as `name key=value ...`, and answers each with one line of JSON.
// Every timed transfer starts from a cleared destination, and its bytes are checked afterwards.

#include <algorithm>
#include <ctime>
#include <functional>
#include <iostream>
#include <map>
#include <random>
#include <stdexcept>
#include <string>

#include <fmt/core.h>

#include <headrace/headrace.hpp>

#include "base/clock.hpp"
#include "base/text.hpp"
#include "baselines.hpp"
#include "bench/hardware_limits.hpp"
#include "coder.hpp"
#include "cuda/context.hpp"
#include "platform/limits.hpp"
#include "test_data.hpp"
#include "transfer/access.hpp"

namespace headrace::benchmarks {
namespace {

using Values = std::map<std::string, double>;

/// The descriptors behind a local file.
const storage::OpenFile& open_file_of(const File& file) {
  return *detail::Access::source(file)->local()->open();
}

class Request {
 public:
  explicit Request(std::string_view line) {
    for (const std::string_view word : base::split(line, ' ')) {
      const auto parts = base::split(word, '=');
      parts.size() == 2 ? settings_[std::string{parts[0]}] = parts[1] : name_ = word;
    }
  }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool has(const std::string& key) const { return settings_.contains(key); }
  [[nodiscard]] const std::string& text(const std::string& key) const { return settings_.at(key); }
  [[nodiscard]] std::uint64_t number(const std::string& key) const {
    return base::parse_size(text(key));
  }

 private:
  std::string name_;
  std::map<std::string, std::string> settings_;
};

Values timed(std::uint64_t bytes, const std::function<void()>& work) {
  const std::clock_t cpu_start = std::clock();
  const auto start = base::Clock::now();
  work();
  const double seconds = base::seconds_since(start);
  const double cpu_seconds = static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC;
  return {{"speed", static_cast<double>(bytes) / seconds},
          {"cpu_per_byte", cpu_seconds / static_cast<double>(bytes)}};
}

void require_equal(std::uint32_t found, std::uint32_t expected) {
  if (found != expected) throw std::runtime_error{"wrong bytes"};
}

/// A line of /proc/self/status, in bytes.
double process_memory(std::string_view key) {
  const std::string status = platform::SystemFiles{}.read("/proc/self/status");
  return 1024 * std::stod(status.substr(status.find(key) + key.size()));
}

class Worker {
 public:
  Worker(std::string path, Device device) : path_{std::move(path)}, device_{device} {}

  Values answer(const Request& request) {
    const std::string& name = request.name();
    if (name == "create") return create(request.number("size"));
    if (!file_) open();
    if (request.has("cold")) cli::make_cold(raw());
    if (name == "link") return {{"speed", cli::bench::link_speed(device_, size())}};
    if (name == "page-cache")
      return {{"speed", cli::bench::page_cache_speed(raw(), size(), cpus_)}};
    if (name == "disk-read") return {{"speed", cli::bench::disk_read_speed(raw(), size())}};
    if (name == "disk-write")
      return {{"speed", cli::bench::disk_write_speed(open_file_of(output()), size())}};
    if (name == "read") return read(request);
    if (name == "queued-read") return queued_read();
    if (name == "read-plus-copy") return checked([&] { read_plus_copy(raw(), memory_); });
    if (name == "crc32c") return checksum();
    if (name == "encode" || name == "decode") return round_trip(name == "encode");
    if (name == "gather") return gather(request);
    if (name == "small-reads") return small_reads(request);
    if (name == "write") return write(request.has("durable"));
    if (name == "memory") return memory_beyond_destination();
    if (name == "plan") return plan(request.number("extents"));
    throw std::runtime_error{"unknown request " + name};
  }

 private:
  struct Rows {
    std::vector<std::uint64_t> offsets;
    std::uint32_t checksum;
  };

  [[nodiscard]] std::uint64_t size() const { return memory_.size(); }
  [[nodiscard]] const storage::OpenFile& raw() const { return open_file_of(*file_); }

  /// Nameless, so that it goes away before the kernel spends the disk's time on it.
  [[nodiscard]] File output() const { return File{path_ + ".out", Mode::replace}; }

  [[nodiscard]] Values create(std::uint64_t bytes) const {
    return timed(bytes, [&] { cli::write_random(File{path_, Mode::write}, bytes); });
  }

  /// Starts the CUDA context, but no part of an engine.
  void open() {
    file_.emplace(path_);
    memory_ = Buffer{file_->size(), device_};
    fill(memory_, 0);
  }

  std::uint32_t expected() {
    if (!expected_) expected_ = reference_checksum(raw(), size(), cpus_);
    return *expected_;
  }

  Values checked(const std::function<void()>& work) {
    fill(memory_, 0);
    Values values = timed(size(), work);
    require_equal(crc32c(memory_), expected());
    return values;
  }

  Values read(const Request& request) {
    TransferOptions options{.checksum = request.has("checksum")};
    if (request.has("route")) options.route = parse_route(request.text("route"));
    Report report;
    Values values = checked([&] { report = File{path_}.read(memory_, 0, options); });
    if (report.crc32c) require_equal(*report.crc32c, expected());
    values["cached_share"] = static_cast<double>(report.cached_bytes) / static_cast<double>(size());
    values["pinned_share"] =
        static_cast<double>(report.routes["pinned"]) / static_cast<double>(size());
    return values;
  }

  Values queued_read() {
    const Stream stream{device_};
    double held_share = 0;
    Values values = checked([&] {
      const auto start = base::Clock::now();
      const Transfer transfer = file_->read_async(memory_, 0, {.stream = stream, .enqueue = true});
      const double held = base::seconds_since(start);
      stream.synchronize();
      held_share = held / base::seconds_since(start);
      transfer.wait();
    });
    values["held_share"] = held_share;
    return values;
  }

  Values checksum() {
    file_->read(memory_);
    std::uint32_t found = 0;
    Values values = timed(size(), [&] { found = crc32c(memory_); });
    require_equal(found, expected());
    return values;
  }

  /// Encodes and decodes the file's numbers, and gives the time of one of the two.
  Values round_trip(bool times_encoding) {
    if (!coder_) {
      file_->read(memory_);
      coder_.emplace(memory_, device_);
    }
    const double encoding = coder_->encode();
    const double decoding = coder_->decode();
    require_equal(crc32c(memory_), expected());
    const auto bytes = static_cast<double>(size());
    return {{"bytes", bytes},
            {"seconds", times_encoding ? encoding : decoding},
            {"compression_ratio", bytes / static_cast<double>(coder_->stored_size())}};
  }

  /// Distinct rows in random order, so that none is served by another's read.
  const Rows& rows(std::uint64_t length, std::uint64_t count) {
    const auto [entry, is_new] = rows_.try_emplace({length, count});
    auto& [offsets, checksum] = entry->second;
    if (!is_new) return entry->second;
    for (std::uint64_t offset = 0; offset + length <= size(); offset += length)
      offsets.push_back(offset);
    std::ranges::shuffle(offsets, std::mt19937_64{count});
    offsets.resize(std::min(count, offsets.size()));
    checksum = checksum_of_rows(raw(), offsets, length, cpus_);
    return entry->second;
  }

  Values gather(const Request& request) {
    const std::uint64_t length = request.number("length");
    const Rows& wanted = rows(length, request.number("rows"));
    const auto memory = memory_.span().first(wanted.offsets.size() * length);
    if (request.has("pread") && !pread_gather_) pread_gather_.emplace(device_, cpus_);
    if (request.has("cold")) cli::make_cold(raw());
    fill(memory, 0);
    Values values = timed(memory.size(), [&] {
      if (request.has("pread")) return pread_gather_->run(raw(), wanted.offsets, length, memory);
      File{path_}.gather(memory, wanted.offsets, length);
    });
    require_equal(crc32c(memory), wanted.checksum);
    return values;
  }

  /// One blocking call for each row.
  Values small_reads(const Request& request) {
    const std::uint64_t length = request.number("length");
    const Rows& wanted = rows(length, request.number("rows"));
    const auto memory = memory_.span().first(wanted.offsets.size() * length);
    Buffer pinned{length, device_, {.kind = MemoryKind::pinned}};
    const Stream stream{device_};
    fill(memory, 0);
    Values values = timed(memory.size(), [&] {
      if (request.has("pread")) {
        return read_and_copy_each(raw(), wanted.offsets, pinned, memory, stream);
      }
      for (std::size_t row = 0; row < wanted.offsets.size(); ++row) {
        file_->read(memory.subspan(row * length, length), wanted.offsets[row]);
      }
    });
    require_equal(crc32c(memory), wanted.checksum);
    values["call_seconds"] = static_cast<double>(length) / values["speed"];
    return values;
  }

  Values write(bool is_durable) {
    file_->read(memory_);
    const File out = output();
    Values values = timed(size(), [&] { out.write(memory_, 0, {.durable = is_durable}); });
    require_equal(reference_checksum(open_file_of(out), size(), cpus_), expected());
    return values;
  }

  [[nodiscard]] double free_device_memory() const {
    std::size_t free = 0;
    std::size_t total = 0;
    if (!device_.is_host())
      cuda::check(cuda::ContextScope { device_ } -> memory_info(&free, &total), "measure");
    return static_cast<double>(free);
  }

  /// For a fresh process.
  Values memory_beyond_destination() {
    const double host_before = process_memory("VmRSS:");
    const double device_before = free_device_memory();
    file_->read(memory_);
    Values values{{"host_bytes", process_memory("VmHWM:") - host_before},
                  {"device_bytes", device_before - free_device_memory()}};
    require_equal(crc32c(memory_), expected());
    return values;
  }

  /// For a fresh process: checking, sorting and cutting a list in random order, which is all that
  /// the call does before it returns.
  Values plan(std::uint64_t count) {
    constexpr std::uint64_t length = 16;
    std::mt19937_64 random{count};
    std::vector<std::uint64_t> offsets(count);
    std::vector<Extent> extents(count);
    for (std::size_t i = 0; i < count; ++i) {
      offsets[i] = random() % (size() - length);
      extents[i] = {&*file_, offsets[i], length, &memory_.span()[i * length]};
    }
    const double before = process_memory("VmRSS:");
    const auto start = base::Clock::now();
    const Transfer transfer = default_engine().read_async(extents);
    Values values{{"seconds", base::seconds_since(start)},
                  {"host_bytes", process_memory("VmHWM:") - before}};
    transfer.wait();
    require_equal(crc32c(memory_.span().first(count * length)),
                  checksum_of_rows(raw(), offsets, length, cpus_));
    return values;
  }

  std::string path_;
  Device device_;
  unsigned cpus_ = platform::usable_cpus(platform::SystemFiles{});
  std::optional<File> file_;
  Buffer memory_;
  std::optional<std::uint32_t> expected_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, Rows> rows_;
  std::optional<PreadGather> pread_gather_;
  std::optional<Coder> coder_;
};

}  // namespace
}  // namespace headrace::benchmarks

int main(int argc, char** argv) try {
  using namespace headrace::benchmarks;
  if (argc != 3) throw std::runtime_error{"usage: headrace_benchmark_worker FILE DEVICE"};
  Worker worker{argv[1], headrace::Device::parse(argv[2])};
  for (std::string line; std::getline(std::cin, line);) {
    std::string fields;
    for (const auto& [key, value] : worker.answer(Request{line})) {
      fields += fmt::format("{}\"{}\": {}", fields.empty() ? "" : ", ", key, value);
    }
    std::cout << '{' << fields << "}\n" << std::flush;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "headrace_benchmark_worker: " << error.what() << '\n';
  return 1;
}
