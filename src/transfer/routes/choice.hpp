#pragma once

#include <cstdint>
#include <span>

#include <headrace/options.hpp>

#include "transfer/budget.hpp"
#include "transfer/plan/piece.hpp"

// The rules by which chunks are routed. All pure.
namespace headrace::transfer {

/// How a chunk crosses the link from a staging slot: `staged` or `packed`.
[[nodiscard]] Route staging_route(Route forced, std::span<const Piece> pieces) noexcept;

/// Whether a cold read of `bytes` can stay cached. A host destination needs as much again.
[[nodiscard]] bool fits_in_cache(std::uint64_t bytes, bool is_to_host,
                                 std::uint64_t available) noexcept;

/// Whether a write passes the page cache by.
[[nodiscard]] bool writes_direct(Cache cache, bool is_durable) noexcept;

/// Whether pinning cached huge pages in place beats copying them.
[[nodiscard]] bool pinning_pays(const Budget& budget, std::uint64_t bytes,
                                std::uint64_t rows) noexcept;

}  // namespace headrace::transfer
