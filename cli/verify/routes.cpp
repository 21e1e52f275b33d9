#include "verify/routes.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>
#include <random>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/file.hpp>

#include "base/size.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "bench/scratch_file.hpp"
#include "platform/limits.hpp"
#include "storage/local/page_cache.hpp"
#include "transfer/request/request.hpp"
#include "transfer/routes/route_names.hpp"
#include "verify/trial.hpp"

namespace headrace::verify {
namespace {

/// Each of these takes other system calls.
struct Way {
  const char* name;
  Direction direction;
  Cache cache;
  bool starts_cached;
};

constexpr std::array ways{Way{"cached", Direction::read, Cache::keep, true},
                          Way{"cold", Direction::read, Cache::keep, false},
                          Way{"direct", Direction::read, Cache::bypass, false},
                          Way{"cached", Direction::write, Cache::keep, true},
                          Way{"direct", Direction::write, Cache::bypass, false}};

// A second, short trial starts just under 4 GiB, where an offset of 32 bits would wrap.
constexpr std::uint64_t far_start = (4 * base::gib) - (32 * base::kib);
constexpr std::uint64_t far_longest = 64 * base::kib;

bool is_cufile(Route route) { return route == Route::gds || route == Route::cufile_compat; }

/// Whether the route can go this way on any machine.
bool exists(Route route, const Way& way) {
  if (is_cufile(route)) return way.cache == Cache::bypass;
  return route != Route::pinned || (way.direction == Direction::read && way.cache == Cache::keep);
}

/// Null if the route may be tried.
const char* reason_to_skip(Route route, Device device) {
  if (route != Route::host && device.is_host()) return "it needs a GPU";
  const std::string kernel = platform::SystemFiles{}.read("/proc/sys/kernel/osrelease");
  const bool is_wsl = base::lower_case(kernel).find("microsoft") != std::string::npos;
  return is_cufile(route) && is_wsl ? "cuFile can abort the process under WSL" : nullptr;
}

/// One file, open for the engine and for plain calls. It loses its name at once, or if `is_named`
/// at the end of the scope.
class ScratchFile {
 public:
  ScratchFile(const std::filesystem::path& folder, Mode mode, const Engine& engine, bool is_named)
      : name_{std::in_place, folder, bench::ScratchFile::Naming::named},
        plain_{name_->path(), O_RDWR},
        file_{name_->path(), mode, engine} {
    if (!is_named) name_.reset();
  }

  [[nodiscard]] const File& file() const noexcept { return file_; }

  void fill(std::uint64_t start, std::span<std::byte> bytes) const {
    plain_.write_fully({start, bytes.data(), bytes.size()});
  }

  void make_cold() const {
    if (::fdatasync(plain_.buffered().get()) != 0) {
      throw base::system_error(errno, "write", plain_.path());
    }
    storage::page_cache::drop(plain_, {});
  }

  /// As storage holds them, and not as the page cache does.
  [[nodiscard]] Bytes stored_bytes(std::uint64_t start, std::size_t size) const {
    make_cold();
    Bytes bytes(size);
    plain_.read_fully({start, bytes.data(), bytes.size()});
    return bytes;
  }

  [[nodiscard]] std::uint64_t size() const { return plain_.version().size; }

 private:
  std::optional<bench::ScratchFile> name_;
  storage::OpenFile plain_;
  File file_;
};

/// One route, going one way.
class Check {
 public:
  Check(const RouteChecks& checks, const Engine& engine, Route route, const Way& way, Trial trial,
        std::uint64_t seed)
      : engine_{&engine},
        options_{.route = route, .cache = way.cache},
        way_{way},
        trial_{std::move(trial)},
        images_{draw_images(trial_, way.direction, seed)},
        memory_{trial_.memory_size, route == Route::host ? Device::host() : checks.device},
        // cuFile opens a file again by name.
        scratch_{checks.folder, is_read() ? Mode::read : Mode::update, engine, is_cufile(route)} {
    copy(memory_, is_read() ? images_.before : images_.source);
    // The last write must make the file grow.
    scratch_.fill(trial_.file_start,
                  is_read() ? std::span{images_.source}
                            : std::span{images_.before}.first(trial_.cases.back().file.offset));
    if (!way.starts_cached) scratch_.make_cold();
  }

  void run(Result& result) {
    for (const Case& moved : trial_.cases) {
      try {
        add(move(moved), result);
      } catch (const Error& error) {
        if (error.code() == ErrorCode::no_space) throw;
        return blame(error, moved, result);
      }
    }
    judge(result);
  }

 private:
  [[nodiscard]] bool is_read() const noexcept { return way_.direction == Direction::read; }

  template <typename Memory>
  std::array<BasicExtent<Memory>, 1> extent_of(const Case& moved) {
    return {{{.file = &scratch_.file(),
              .offset = trial_.file_start + moved.file.offset,
              .length = moved.length,
              .memory = memory_.data() + moved.memory.offset,
              .count = moved.count,
              .file_stride = moved.file.stride,
              .memory_stride = moved.memory.stride}}};
  }

  Report move(const Case& moved) {
    if (!is_read()) return engine_->write(extent_of<const void>(moved), options_);
    if (!way_.starts_cached) scratch_.make_cold();  // The case before may have read ahead.
    return engine_->read(extent_of<void>(moved), options_);
  }

  static void add(const Report& report, Result& result) {
    for (const auto& [route, bytes] : report.routes) result.routes[route] += bytes;
    for (const std::string& note : report.notes) {
      if (std::ranges::count(result.notes, note) == 0) result.notes.push_back(note);
    }
  }

  /// Only a route that is refused from the start is skipped. One that gives up later has failed.
  void blame(const Error& error, const Case& moved, Result& result) const {
    constexpr std::string_view refusal = "was forced, but ";
    const std::string& cause = error.details().cause;
    const std::size_t at = cause.find(refusal);
    if (error.code() == ErrorCode::unsupported && at != cause.npos && result.routes.empty()) {
      result.status = Status::skipped;
      result.detail = cause.substr(at + refusal.size());
      return;
    }
    result.status = Status::failed;
    result.detail =
        fmt::format("a transfer of {} failed: {}", describe(trial_, moved), error.what());
  }

  [[nodiscard]] Bytes destination() const {
    if (!is_read()) return scratch_.stored_bytes(trial_.file_start, trial_.file_size);
    Bytes bytes(memory_.size());
    copy(bytes, memory_);
    return bytes;
  }

  void judge(Result& result) const {
    const std::uint64_t end = trial_.file_start + trial_.file_size;
    const auto taken = result.routes.find(to_string(*options_.route));
    result.status = Status::failed;
    if (scratch_.size() != end) {
      result.detail = fmt::format("the file has {} bytes, not {}", scratch_.size(), end);
    } else if (const auto mismatch =
                   find_mismatch(trial_, way_.direction, images_, destination())) {
      result.wrong_byte = mismatch->byte;
      result.detail = mismatch->description;
    } else if (taken == result.routes.end()) {
      result.detail = "no byte took this route, though it was forced";
    } else {
      result.status = Status::passed;
      result.detail = fmt::format("{} by this route, at offsets up to {}",
                                  base::format_size(taken->second), base::format_size(end));
    }
  }

  const Engine* engine_;
  TransferOptions options_;
  Way way_;
  Trial trial_;
  Images images_;
  Buffer memory_;
  ScratchFile scratch_;
};

/// Refuses now what the kernel would answer later by killing the process.
void require_memory(std::uint64_t longest) {
  constexpr std::uint64_t copies = 5;  // Three images, the buffer, and what was found.
  const std::uint64_t needed = copies * awkward_trial(longest, true).memory_size;
  const auto available = platform::available_memory(platform::SystemFiles{});
  if (!available || needed <= *available) return;
  throw Error{{.code = ErrorCode::out_of_memory,
               .operation = "check the routes",
               .cause = fmt::format("that takes {} of memory, and only {} are available",
                                    base::format_size(needed), base::format_size(*available)),
               .hint = "Give a smaller --size"}};
}

/// What a folder lets the checks prove.
struct Reach {
  bool passes_4_gib = false;
  std::vector<std::string> notes{};
};

Reach reach_of(const std::filesystem::path& folder) {
  const bench::ScratchFile scratch{folder, bench::ScratchFile::Naming::nameless};
  const storage::OpenFile file{scratch.path(), O_RDWR};
  const auto takes_hole = [&](std::uint64_t size) {
    struct stat status{};
    return ::ftruncate(file.buffered().get(), static_cast<off_t>(size)) == 0 &&
           ::fstat(file.buffered().get(), &status) == 0 &&
           static_cast<std::uint64_t>(status.st_blocks) * S_BLKSIZE < size / 2;
  };
  // The small one first, since a file system without holes writes all the zeros.
  Reach reach{.passes_4_gib = takes_hole(4 * base::mib) &&
                              takes_hole(far_start + awkward_trial(far_longest, true).file_size)};
  if (!reach.passes_4_gib) {
    reach.notes.emplace_back(
        "offsets around 4 GiB were not tried: a file here cannot have so large a hole");
  }
  if (file.file_system() == storage::FileSystem::memory) {
    reach.notes.emplace_back("this folder is in memory, so no check was cold or reached a drive");
  }
  return reach;
}

Result check_way(const RouteChecks& checks, const Engine& engine, const Reach& reach, Route route,
                 const Way& way, std::uint64_t seed) {
  Result result{
      .name = fmt::format("{} {}, {}", to_string(route), transfer::verb(way.direction), way.name)};
  if (const char* const reason = reason_to_skip(route, checks.device)) {
    return {result.name, Status::skipped, reason};
  }
  if (checks.announce) checks.announce(result.name);
  result.notes = reach.notes;
  const bool with_rows = route != Route::pinned;
  Check{checks, engine, route, way, awkward_trial(checks.longest, with_rows), seed}.run(result);
  if (result.status != Status::passed || !reach.passes_4_gib) return result;

  Trial far = awkward_trial(far_longest, with_rows);
  far.file_start = far_start;
  Check{checks, engine, route, way, std::move(far), seed + 1}.run(result);
  return result;
}

}  // namespace

std::uint64_t fresh_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>{}(entropy);
}

std::vector<Result> check_routes(const RouteChecks& checks, const Engine& engine) {
  require_memory(checks.longest);
  const Reach reach = reach_of(checks.folder);
  const EngineOptions& wanted = engine.options();
  std::vector<Result> results;
  for (std::size_t number = 0; number < transfer::route_count; ++number) {
    const auto route = static_cast<Route>(number);
    if (route == Route::automatic) continue;
    if (wanted.route != Route::automatic && wanted.route != route) continue;
    for (const Way& way : ways) {
      if (!exists(route, way)) continue;
      if (wanted.cache != Cache::automatic && wanted.cache != way.cache) continue;
      results.push_back(
          check_way(checks, engine, reach, route, way, checks.seed + (2 * results.size())));
    }
  }
  return results;
}

}  // namespace headrace::verify
