#include "transfer/copy.hpp"

#include <algorithm>
#include <compare>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/size.hpp"
#include "cuda/peers.hpp"
#include "storage/memory_source.hpp"
#include "transfer/access.hpp"

// One side of a copy plays the file, and the other the caller's memory. Tasks are cut at multiples
// of their size in the file, so pageable memory plays that part: each of its huge pages, and each
// of its page tables, is then faulted in by one thread.
namespace headrace::transfer {
namespace {

using Reach = storage::MemorySource::Reach;

/// One side of one copy.
struct Side {
  std::span<const std::byte> memory;
  std::size_t copy = 0;
  bool is_destination = false;

  [[nodiscard]] std::uintptr_t start() const noexcept { return base::address_of(memory.data()); }
  [[nodiscard]] std::uintptr_t end() const noexcept { return start() + memory.size(); }

  [[nodiscard]] std::string name(std::size_t copies) const {
    const char* const part = is_destination ? "destination" : "source";
    return copies == 1 ? fmt::format("the {}", part) : fmt::format("{} {}", part, copy);
  }
};

Error refused_copy(std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "copy",
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

/// The sides that are not empty, by address. Throws if two sizes differ.
std::vector<Side> sides_of(std::span<const Copy> copies) {
  std::vector<Side> sides;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const Side to{copies[i].destination, i, true};
    const Side from{copies[i].source, i, false};
    if (to.memory.size() != from.memory.size()) {
      throw refused_copy(
          fmt::format("{} has {} bytes, but {} has {}", to.name(copies.size()), to.memory.size(),
                      from.name(copies.size()), from.memory.size()),
          "Give them one size");
    }
    if (!to.memory.empty()) sides.insert(sides.end(), {to, from});
  }
  std::ranges::sort(sides, {}, [](const Side& it) {
    return std::tuple{it.start(), it.copy, !it.is_destination};
  });
  return sides;
}

/// Tasks run in any order, so only sources may share memory.
void require_apart(std::span<const Side> sorted, std::size_t copies) {
  const Side* furthest = nullptr;
  for (const Side& side : sorted) {
    if (furthest != nullptr && furthest->end() > side.start() &&
        (furthest->is_destination || side.is_destination)) {
      throw refused_copy(fmt::format("{} overlaps {}", furthest->name(copies), side.name(copies)),
                         "Give each destination memory of its own");
    }
    if (furthest == nullptr || side.end() > furthest->end()) furthest = &side;
  }
}

/// What the copies of one request have in common.
struct CopyKind {
  Direction direction = Direction::read;
  Device device;  ///< Of the side that plays the caller's memory.
  Reach reach = Reach::cpu;

  friend auto operator<=>(const CopyKind&, const CopyKind&) = default;
};

CopyKind kind_of(const Copy& copy) {
  Placement to;
  Placement from;
  to.add(copy.destination.data(), copy.destination.size(), Direction::read);
  from.add(copy.source.data(), copy.source.size(), Direction::write);
  const auto reach_on_host = [](const Placement& host, Device other) {
    return host.user().is_host() || other.is_host() ? Reach::cpu : Reach::dma;
  };
  if (to.target().is_host()) {
    return {Direction::write, from.target(), reach_on_host(to, from.target())};
  }
  if (from.target().is_host()) {
    return {Direction::read, to.target(), reach_on_host(from, to.target())};
  }
  const auto crossing = cuda::crossing_between(to.target(), from.target(), copy.source.data());
  return {Direction::read, to.target(),
          crossing == cuda::Crossing::relayed ? Reach::driver : Reach::dma};
}

Piece piece_of(const Copy& copy, Direction direction, std::size_t index) {
  std::byte* memory = copy.destination.data();
  auto* file = const_cast<std::byte*>(copy.source.data());
  if (direction == Direction::write) std::swap(memory, file);
  // The tag keeps neighbours apart, since the driver refuses a copy that spans two allocations.
  return {.offset = base::address_of(file),
          .memory = memory,
          .length = copy.source.size(),
          .tag = static_cast<std::uint32_t>(index)};
}

}  // namespace

Transfer start_copies(const Engine& engine, std::span<const Copy> copies,
                      std::optional<StreamView> stream, Caller caller) {
  const auto asked_at = base::Clock::now();
  require_apart(sides_of(copies), copies.size());
  std::map<CopyKind, std::vector<Piece>> kinds;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (copies[i].source.empty()) continue;
    const CopyKind kind = kind_of(copies[i]);
    kinds[kind].push_back(piece_of(copies[i], kind.direction, i));
  }
  if (kinds.empty()) kinds.try_emplace(CopyKind{});  // A transfer needs a request.

  std::vector<Request> requests;
  for (auto& [kind, pieces] : kinds) {
    const std::shared_ptr<storage::Source> memory =
        std::make_shared<storage::MemorySource>(kind.reach);
    Request request{kind.direction, {&memory, 1}, detail::Access::runtime(engine).ledger, asked_at};
    request.set_extents(std::move(pieces));
    requests.push_back(std::move(request));
  }
  // An engine's own route and cache are meant for files.
  const TransferOptions options{.stream = stream, .route = Route::automatic, .cache = Cache::keep};
  return detail::Access::start(engine, requests, options, caller);
}

}  // namespace headrace::transfer
