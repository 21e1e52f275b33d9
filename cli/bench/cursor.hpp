#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <headrace/counters.hpp>

#include "storage/local/blocks.hpp"
#include "test_data.hpp"

// Which requests a workload makes. All pure.
namespace headrace::cli::bench {

/// Requests grow from `least` to `most` by `step`, and start again.
struct RequestSizes {
  std::uint64_t least = 0;
  std::uint64_t most = least;
  std::uint64_t step = least;

  [[nodiscard]] bool vary() const noexcept { return least != most; }
};

struct Pattern {
  /// Its length is a multiple of `sizes.most`.
  storage::Range region{};
  RequestSizes sizes{};
  unsigned read_percent = 100;
  bool is_random = false;
  /// Random offsets are drawn freely from the multiples of this. With 0, requests of one size cover
  /// the region exactly once in a pass.
  std::uint64_t alignment = 0;
  std::uint64_t seed = 0;
};

struct Io {
  Direction direction{};
  storage::Range range{};
  std::size_t slot = 0;  ///< Which of its worker's cursors gave it.
};

/// Iterates over the requests of a pattern. A pass asks for as many bytes as the region has.
class Cursor {
 public:
  explicit Cursor(const Pattern& pattern) noexcept;

  /// Nothing at the end of a pass.
  [[nodiscard]] std::optional<Io> next() noexcept;

  /// Starts another pass, in another order if that is random.
  void rewind() noexcept;

 private:
  [[nodiscard]] std::uint64_t offset_for(std::uint64_t length) noexcept;

  Pattern pattern_;
  RandomWords random_;
  std::uint64_t order_ = 0;
  std::uint64_t done_ = 0;
  std::uint64_t size_ = 0;
};

/// Cuts `whole` into `parts` adjacent ranges of whole units, as evenly as possible. A last partial
/// unit is left out.
[[nodiscard]] std::vector<storage::Range> share_out(storage::Range whole, std::uint64_t unit,
                                                    unsigned parts);

}  // namespace headrace::cli::bench
