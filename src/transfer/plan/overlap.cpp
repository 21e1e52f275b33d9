#include "transfer/plan/overlap.hpp"

#include <algorithm>
#include <queue>
#include <span>

namespace headrace::transfer {
namespace {

constexpr auto starts_before = [](const Stripe& left, const Stripe& right) {
  return left.space != right.space ? left.space < right.space : left.start < right.start;
};

/// Yields sorted stripes, and what is left of those that were put back, in order of their starts.
class Sweep {
 public:
  explicit Sweep(std::span<const Stripe> sorted) : fresh_{sorted} {}

  [[nodiscard]] const Stripe* peek() const {
    if (is_begun_next()) return &begun_.top();
    return fresh_.empty() ? nullptr : &fresh_.front();
  }

  Stripe pop() {
    const Stripe stripe = *peek();
    if (is_begun_next()) {
      begun_.pop();
    } else {
      fresh_ = fresh_.subspan(1);
    }
    return stripe;
  }

  void put_back(const Stripe& rest) { begun_.push(rest); }

 private:
  struct StartsAfter {
    bool operator()(const Stripe& one, const Stripe& other) const {
      return starts_before(other, one);
    }
  };

  [[nodiscard]] bool is_begun_next() const {
    return !begun_.empty() && (fresh_.empty() || starts_before(begun_.top(), fresh_.front()));
  }

  std::span<const Stripe> fresh_;
  std::priority_queue<Stripe, std::vector<Stripe>, StartsAfter> begun_;
};

}  // namespace

std::optional<Overlap> find_overlap(std::vector<Stripe> stripes) {
  if (!std::ranges::is_sorted(stripes, starts_before)) std::ranges::sort(stripes, starts_before);
  Sweep sweep{stripes};
  while (sweep.peek() != nullptr) {
    Stripe stripe = sweep.pop();
    if (stripe.count > 1 && stripe.stride < stripe.length) {
      return Overlap{stripe.space, stripe.start + stripe.stride};
    }
    const Stripe* const next = sweep.peek();
    if (next == nullptr || next->space != stripe.space) continue;
    // Of the rows that start at or before the next stripe, only the last can reach it.
    const std::uint64_t passed =
        stripe.count == 1
            ? 1
            : std::min(stripe.count, ((next->start - stripe.start) / stripe.stride) + 1);
    if (stripe.start + ((passed - 1) * stripe.stride) + stripe.length > next->start) {
      return Overlap{stripe.space, next->start};
    }
    stripe.start += passed * stripe.stride;
    stripe.count -= passed;
    if (stripe.count > 0) sweep.put_back(stripe);
  }
  return std::nullopt;
}

}  // namespace headrace::transfer
