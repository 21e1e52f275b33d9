#include "transfer/routes/choice.hpp"

#include "base/size.hpp"

namespace headrace::transfer {

Route staging_route(Route forced, std::span<const Piece> pieces) noexcept {
  if (forced == Route::staged || forced == Route::packed) return forced;
  // Eight copies to a chunk are still large enough to keep the link busy.
  return count_rows(pieces) <= 8 ? Route::staged : Route::packed;
}

bool fits_in_cache(std::uint64_t bytes, bool is_to_host, std::uint64_t available) noexcept {
  return bytes <= available / (is_to_host ? 2 : 1);
}

bool writes_direct(Cache cache, bool is_durable) noexcept {
  return cache == Cache::bypass || (cache == Cache::automatic && is_durable);
}

bool pinning_pays(const Budget& budget, std::uint64_t bytes, std::uint64_t rows) noexcept {
  // The driver pins and unpins under one lock, at the speed at which four to six threads copy.
  const bool is_faster = budget.threads <= 4 || budget.side_size > 0;
  return is_faster && bytes >= 128 * base::mib && bytes / rows >= 256 * base::kib;
}

}  // namespace headrace::transfer
