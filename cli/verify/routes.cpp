#include "verify/routes.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <numeric>
#include <optional>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/file.hpp>

#include "base/size.hpp"
#include "base/text.hpp"
#include "output.hpp"
#include "platform/system_files.hpp"
#include "scratch.hpp"
#include "storage/local/blocks.hpp"
#include "transfer/request/request.hpp"
#include "transfer/routes/route_names.hpp"

namespace headrace::cli::verify {
namespace {

constexpr std::uint64_t block = storage::block_size;

const RowLayout& source_of(const PlannedTransfer& moved, Direction direction) {
  return direction == Direction::read ? moved.file : moved.memory;
}

const RowLayout& destination_of(const PlannedTransfer& moved, Direction direction) {
  return direction == Direction::read ? moved.memory : moved.file;
}

std::uint64_t end_of(const PlannedTransfer& moved, const RowLayout& side) {
  return side.offset + ((moved.count - 1) * side.stride) + moved.length;
}

/// Puts a case, whose offsets count from the start of a block, a whole block behind the others.
void append(TransferPlan& plan, PlannedTransfer moved) {
  moved.file.offset += base::align_up(plan.file_size, block) + block;
  moved.memory.offset += base::align_up(plan.memory_size, block) + block;
  plan.file_size = end_of(moved, moved.file);
  plan.memory_size = end_of(moved, moved.memory);
  plan.cases.push_back(moved);
}

/// Where the byte at `position` of the destination comes from, if the case moves one there.
std::optional<std::uint64_t> origin_of(std::uint64_t position, const PlannedTransfer& moved,
                                       Direction direction) {
  const RowLayout& from = source_of(moved, direction);
  const RowLayout& to = destination_of(moved, direction);
  if (position < to.offset || position >= end_of(moved, to)) return std::nullopt;
  const std::uint64_t row = moved.count == 1 ? 0 : (position - to.offset) / to.stride;
  const std::uint64_t column = position - to.offset - (row * to.stride);
  if (column >= moved.length) return std::nullopt;
  return from.offset + (row * from.stride) + column;
}

/// The case whose rows, or the bytes around them, hold `position` of the destination.
const PlannedTransfer& case_near(std::uint64_t position, const TransferPlan& plan,
                                 Direction direction) {
  const auto near = std::ranges::find_if(plan.cases, [&](const PlannedTransfer& moved) {
    return position <
           base::align_up(end_of(moved, destination_of(moved, direction)), block) + (block / 2);
  });
  return near == plan.cases.end() ? plan.cases.back() : *near;
}

/// A direction and a state of the page cache. Each takes different system calls.
struct AccessMode {
  const char* name;
  Direction direction;
  Cache cache;
  bool starts_cached;
};

constexpr std::array access_modes{AccessMode{"cached", Direction::read, Cache::keep, true},
                                  AccessMode{"cold", Direction::read, Cache::keep, false},
                                  AccessMode{"direct", Direction::read, Cache::bypass, false},
                                  AccessMode{"cached", Direction::write, Cache::keep, true},
                                  AccessMode{"direct", Direction::write, Cache::bypass, false}};

// A second, short plan starts just under 4 GiB, where an offset of 32 bits would wrap.
constexpr std::uint64_t far_start = (4 * base::gib) - (32 * base::kib);
constexpr std::uint64_t far_longest = 64 * base::kib;

bool is_cufile(Route route) { return route == Route::gds || route == Route::cufile_compat; }

/// Whether the route has this mode on any machine.
bool exists(Route route, const AccessMode& mode) {
  if (is_cufile(route)) return mode.cache == Cache::bypass;
  return route != Route::pinned || (mode.direction == Direction::read && mode.cache == Cache::keep);
}

/// Null if the route may be tried.
const char* reason_to_skip(Route route, Device device) {
  if (route != Route::host && device.is_host()) return "it needs a GPU";
  const std::string kernel = platform::SystemFiles{}.read("/proc/sys/kernel/osrelease");
  const bool is_wsl = base::lower_case(kernel).find("microsoft") != std::string::npos;
  return is_cufile(route) && is_wsl ? "cuFile can abort the process under WSL" : nullptr;
}

/// Checks one route in one access mode.
class RouteCheck {
 public:
  RouteCheck(const std::filesystem::path& folder, Device device, const Engine& engine, Route route,
             const AccessMode& mode, TransferPlan plan)
      : engine_{&engine},
        options_{.route = route, .cache = mode.cache},
        mode_{mode},
        plan_{std::move(plan)},
        images_{make_images(plan_, mode.direction, fresh_seed())},
        memory_{plan_.memory_size, route == Route::host ? Device::host() : device},
        scratch_{std::in_place, folder, Scratch::Kind::file},
        plain_{scratch_->path(), O_RDWR},
        file_{scratch_->path(), is_read() ? Mode::read : Mode::update, engine} {
    if (!is_cufile(route)) scratch_.reset();  // Only cuFile opens a file again by name.
    copy(memory_, is_read() ? images_.before : images_.source);
    // The last write must make the file grow.
    const std::size_t filled = is_read() ? images_.source.size() : plan_.cases.back().file.offset;
    plain_.write_fully(
        {plan_.file_start, (is_read() ? images_.source : images_.before).data(), filled});
    if (!mode.starts_cached) make_cold(plain_);
  }

  void run(Result& result) {
    for (const PlannedTransfer& moved : plan_.cases) {
      try {
        add(move(moved), result);
      } catch (const Error& error) {
        if (error.code() == ErrorCode::no_space) throw;
        return record_error(error, moved, result);
      }
    }
    judge(result);
  }

 private:
  [[nodiscard]] bool is_read() const noexcept { return mode_.direction == Direction::read; }

  template <typename Memory>
  std::array<BasicExtent<Memory>, 1> extent_of(const PlannedTransfer& moved) {
    return {{{.file = &file_,
              .offset = plan_.file_start + moved.file.offset,
              .length = moved.length,
              .memory = memory_.data() + moved.memory.offset,
              .count = moved.count,
              .file_stride = moved.file.stride,
              .memory_stride = moved.memory.stride}}};
  }

  Report move(const PlannedTransfer& moved) {
    if (!is_read()) return engine_->write(extent_of<const void>(moved), options_);
    if (!mode_.starts_cached) make_cold(plain_);  // The case before may have read ahead.
    return engine_->read(extent_of<void>(moved), options_);
  }

  static void add(const Report& report, Result& result) {
    for (const auto& [route, bytes] : report.routes) result.routes[route] += bytes;
    add_new_notes(result.notes, report.notes);
  }

  /// Only a route that is refused from the start is skipped. One that gives up later has failed.
  void record_error(const Error& error, const PlannedTransfer& moved, Result& result) const {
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
        fmt::format("a transfer of {} failed: {}", describe(plan_, moved), error.what());
  }

  [[nodiscard]] Bytes destination() const {
    if (!is_read()) {
      make_cold(plain_);  // So that the bytes come from storage, and not from the page cache.
      return read_plainly(plain_, plan_.file_start, plan_.file_size);
    }
    Bytes bytes(memory_.size());
    copy(bytes, memory_);
    return bytes;
  }

  void judge(Result& result) const {
    const std::uint64_t end = plan_.file_start + plan_.file_size;
    const auto taken = result.routes.find(to_string(*options_.route));
    result.status = Status::failed;
    if (plain_.version().size != end) {
      result.detail = fmt::format("the file has {} bytes, not {}", plain_.version().size, end);
    } else if (const auto mismatch =
                   find_mismatch(plan_, mode_.direction, images_, destination())) {
      result.wrong_byte = mismatch->byte;
      result.detail = mismatch->description;
    } else if (taken == result.routes.end()) {
      result.detail = "no byte took this route, though it was forced";
    } else {
      result.status = Status::passed;
      result.detail = fmt::format("{} arrived intact, at offsets up to {}",
                                  base::format_size(taken->second), base::format_size(end));
    }
  }

  const Engine* engine_;
  TransferOptions options_;
  AccessMode mode_;
  TransferPlan plan_;
  Images images_;
  Buffer memory_;
  std::optional<Scratch> scratch_;
  storage::OpenFile plain_;
  File file_;
};

/// What a folder lets the checks prove.
struct FolderSupport {
  bool passes_4_gib = false;
  std::vector<std::string> notes{};
};

FolderSupport support_of(const std::filesystem::path& folder) {
  const Scratch scratch{folder, Scratch::Kind::nameless_file};
  const storage::OpenFile file{scratch.path(), O_RDWR};
  const auto takes_hole = [&](std::uint64_t size) {
    struct stat status{};
    return ::ftruncate(file.buffered().get(), static_cast<off_t>(size)) == 0 &&
           ::fstat(file.buffered().get(), &status) == 0 &&
           static_cast<std::uint64_t>(status.st_blocks) * S_BLKSIZE < size / 2;
  };
  // The small one first, since a file system without holes writes all the zeros.
  FolderSupport support{.passes_4_gib =
                            takes_hole(4 * base::mib) &&
                            takes_hole(far_start + edge_case_plan(far_longest, true).file_size)};
  if (!support.passes_4_gib) {
    support.notes.emplace_back(
        "offsets around 4 GiB were not tried: a sparse file of that size cannot be made here");
  }
  if (file.file_system() == storage::FileSystem::memory) {
    support.notes.emplace_back("this folder is in memory, so no check was cold or reached a drive");
  }
  return support;
}

}  // namespace

TransferPlan edge_case_plan(std::uint64_t longest, bool with_rows) {
  TransferPlan plan;
  const auto run = [&](std::uint64_t length, std::uint64_t in_file, std::uint64_t in_memory) {
    append(plan, {.length = length, .file = {in_file}, .memory = {in_memory}});
  };
  run(longest | 1, 1, 3);
  run(base::align_up(longest / 2, block), 0, 0);
  run(1, 0, 0);
  run(2, block - 1, block - 1);
  run(511, 1, 0);
  run(512, 512, 512);
  run(block - 1, 0, 1);
  run(block, 0, 0);
  run(block, 1, 1);
  run(block + 1, block - 1, 7);
  run(16 * block, 0, 1);
  run((17 * block) + 1, 513, 513);
  if (with_rows) {
    append(plan, {.length = 1, .count = 300, .file = {5, 3}, .memory = {1, 2}});
    append(plan, {.length = 37, .count = 500, .file = {11, 301}, .memory = {0, 37}});
    append(plan, {.length = block, .count = 20, .file = {0, 2 * block}, .memory = {0, 3 * block}});
    append(plan, {.length = 9001, .count = 20, .file = {7, 10007}, .memory = {9, 9013}});
  }
  run((3 * block) + 123, 0, 2);
  plan.memory_size += block;
  return plan;
}

Images make_images(const TransferPlan& plan, Direction direction, std::uint64_t seed) {
  const bool is_read = direction == Direction::read;
  Images images{.source = random_bytes(is_read ? plan.file_size : plan.memory_size, seed),
                .before = random_bytes(is_read ? plan.memory_size : plan.file_size, ~seed),
                .after = {}};
  images.after = images.before;
  for (const PlannedTransfer& moved : plan.cases) {
    const RowLayout& from = source_of(moved, direction);
    const RowLayout& to = destination_of(moved, direction);
    for (std::uint64_t row = 0; row < moved.count; ++row) {
      const auto bytes =
          std::span{images.source}.subspan(from.offset + (row * from.stride), moved.length);
      const std::uint64_t place = to.offset + (row * to.stride);
      std::memcpy(&images.after[place], bytes.data(), bytes.size());
      std::ranges::transform(bytes, &images.before[place], std::bit_not{});
    }
  }
  return images;
}

std::optional<Mismatch> find_mismatch(const TransferPlan& plan, Direction direction,
                                      const Images& images, std::span<const std::byte> found) {
  if (std::memcmp(found.data(), images.after.data(), found.size()) == 0) return std::nullopt;
  const auto [wrong, right] = std::ranges::mismatch(found, images.after);
  const auto position = static_cast<std::uint64_t>(wrong - found.begin());
  const PlannedTransfer& moved = case_near(position, plan, direction);
  const auto origin = origin_of(position, moved, direction);
  const bool is_read = direction == Direction::read;
  WrongByte byte{.file_offset = is_read ? origin : position,
                 .memory_offset = is_read ? position : origin,
                 .expected = std::to_integer<std::uint8_t>(*right),
                 .found = std::to_integer<std::uint8_t>(*wrong),
                 .count = std::transform_reduce(wrong, found.end(), right, std::uint64_t{0},
                                                std::plus{}, std::not_equal_to{})};
  if (byte.file_offset) *byte.file_offset += plan.file_start;

  const std::string place = origin ? fmt::format("file offset {} and memory offset {}",
                                                 *byte.file_offset, *byte.memory_offset)
                                   : fmt::format("{} offset {}", is_read ? "memory" : "file",
                                                 byte.file_offset.value_or(position));
  const char* const cause = !origin                             ? "was overwritten, beside"
                            : *wrong == images.before[position] ? "never arrived, in"
                                                                : "was changed, in";
  return Mismatch{
      byte,
      fmt::format("the byte at {} is 0x{:02x}, not 0x{:02x}. It {} a transfer of {}. "
                  "Wrong bytes in all: {}",
                  place, byte.found, byte.expected, cause, describe(plan, moved), byte.count)};
}

std::string describe(const TransferPlan& plan, const PlannedTransfer& moved) {
  return fmt::format("{}{} byte{} at file offset {} and memory offset {}",
                     moved.count > 1 ? fmt::format("{} rows of ", moved.count) : "", moved.length,
                     moved.length == 1 ? "" : "s", plan.file_start + moved.file.offset,
                     moved.memory.offset);
}

std::vector<Result> check_routes(const std::filesystem::path& folder, Device device,
                                 std::uint64_t longest, const Engine& engine) {
  constexpr std::uint64_t copies = 5;  // Three images, the buffer, and what was found.
  require_host_memory(copies * edge_case_plan(longest, true).memory_size);
  const FolderSupport support = support_of(folder);
  StatusLine status;
  const auto check = [&](Route route, const AccessMode& mode) -> Result {
    const std::string name =
        fmt::format("{} {}, {}", to_string(route), transfer::verb(mode.direction), mode.name);
    if (const char* reason = reason_to_skip(route, device)) return {name, Status::skipped, reason};
    status.show(name);
    Result result{.name = name, .notes = support.notes};
    const bool with_rows = route != Route::pinned;
    RouteCheck{folder, device, engine, route, mode, edge_case_plan(longest, with_rows)}.run(result);
    if (result.status != Status::passed || !support.passes_4_gib) return result;

    TransferPlan far = edge_case_plan(far_longest, with_rows);
    far.file_start = far_start;
    RouteCheck{folder, device, engine, route, mode, std::move(far)}.run(result);
    return result;
  };

  const EngineOptions& wanted = engine.options();
  std::vector<Result> results;
  for (std::size_t number = 0; number < transfer::route_count; ++number) {
    const auto route = static_cast<Route>(number);
    if (route == Route::automatic) continue;
    if (wanted.route != Route::automatic && wanted.route != route) continue;
    for (const AccessMode& mode : access_modes) {
      if (!exists(route, mode)) continue;
      if (wanted.cache != Cache::automatic && wanted.cache != mode.cache) continue;
      results.push_back(check(route, mode));
    }
  }
  return results;
}

}  // namespace headrace::cli::verify
