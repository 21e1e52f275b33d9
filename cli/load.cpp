#include "load.hpp"

#include <algorithm>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <headrace/headrace.hpp>

#include "base/clock.hpp"
#include "base/size.hpp"
#include "base/text.hpp"
#include "bench/destination.hpp"
#include "output.hpp"
#include "status_line.hpp"

namespace headrace::cli {
namespace {

Report watch(const Transfer& transfer) {
  const auto start = base::Clock::now();
  StatusLine status;
  while (!transfer.wait_for(std::chrono::milliseconds{100})) {
    status.show(transfer.progress(), base::seconds_since(start));
  }
  return transfer.wait();
}

std::string format_time(double seconds) {
  return seconds < 1 ? fmt::format("{:.3g} ms", seconds * 1000) : fmt::format("{:.2f} s", seconds);
}

std::string format_source(const Report& report) {
  if (report.cached_bytes == report.bytes) return "the page cache";
  if (report.cached_bytes == 0) return "storage";
  return fmt::format("the page cache for {}, storage for the rest",
                     format_share(report.cached_bytes, report.bytes));
}

void print_for_people(const std::string& path, const Target& target, const Report& report) {
  fmt::print("Loaded {} of {} into {}\n", base::format_size(report.bytes), base::quote(path),
             target.description);
  if (report.bytes > 0) {
    fmt::print("  speed   {} ({})\n",
               format_speed(static_cast<double>(report.bytes) / report.seconds),
               format_time(report.seconds));
    fmt::print("  from    {}\n", format_source(report));
    fmt::print("  route   {}\n", format_routes(report));
  }
  if (report.crc32c) fmt::print("  crc32c  {:08x}\n", *report.crc32c);
  print_notes(report.notes);
}

void print_for_programs(const Target& target, const Report& report) {
  Json document{{"bytes", report.bytes},
                {"seconds", report.seconds},
                {"target", to_string(target.device)},
                {"routes", report.routes},
                {"cached_bytes", report.cached_bytes},
                {"notes", report.notes}};
  if (report.crc32c) document["crc32c"] = fmt::format("{:08x}", *report.crc32c);
  print_json(document);
}

}  // namespace

void load(const LoadArguments& arguments, const EngineArguments& shared) {
  const File file{arguments.path, Mode::read, Engine{shared.engine}};
  const Target target = choose_target(shared.device);
  const std::uint64_t size = file.size();
  Buffer memory = bench::allocate_within_means(
      std::min(arguments.size, size - std::min(arguments.offset, size)), target.device);

  Report report =
      watch(file.read_async(memory, arguments.offset, {.checksum = arguments.checksum}));
  if (report.bytes != memory.size()) {
    throw Error{{.code = ErrorCode::file_changed,
                 .operation = "load",
                 .path = arguments.path,
                 .cause = "the file shrank while it was being loaded",
                 .hint = "Try again when nothing is writing to it"}};
  }
  if (size <= arguments.offset) {
    report.notes.push_back(
        fmt::format("there was nothing to load: the file's size is {} bytes", size));
  }
  report.notes.insert(report.notes.begin(), target.notes.begin(), target.notes.end());
  shared.json ? print_for_programs(target, report)
              : print_for_people(arguments.path, target, report);
}

}  // namespace headrace::cli
