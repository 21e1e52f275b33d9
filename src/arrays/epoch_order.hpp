#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

// The order in which an epoch gives the rows. It does no I/O, and keeps nothing for each row.
//
// Checkpoints rely on this order, so it must not change between versions.
namespace headrace::arrays {

/// A random order of the numbers below `size`, any one of which is computed by itself.
///
/// It is a Feistel network over the next power of two. A result that is too large goes through the
/// network again, which keeps it a bijection.
class Permutation {
 public:
  Permutation(std::uint64_t size, std::uint64_t key) noexcept;

  [[nodiscard]] std::uint64_t operator[](std::uint64_t position) const noexcept;

  /// The same for many positions, in place, which is faster.
  void apply(std::span<std::uint64_t> positions) const;

 private:
  void run_network(std::span<std::uint64_t> numbers) const noexcept;

  std::uint64_t size_;
  std::uint64_t key_;
  unsigned bits_;
};

/// How to shuffle rows that are decoded block by block. The rows of each file are cut into *units*
/// of whole blocks. The units are shuffled, and then the rows within each *window* of a few units.
struct ShuffleWindows {
  std::uint64_t unit_rows = 1;
  std::uint64_t units = 1;                   ///< In a window.
  std::vector<std::uint64_t> file_starts{};  ///< The first row of each file, and the last's end.
};

class EpochOrder {
 public:
  /// Without `windows`, any row may come anywhere.
  EpochOrder(std::uint64_t rows, std::uint64_t seed, std::uint64_t epoch,
             std::optional<ShuffleWindows> windows);

  /// Replaces each position in the epoch with the row that comes there. With windows, ascending
  /// positions are quick, and a step back walks through the units from the first.
  void find_rows(std::span<std::uint64_t> positions);

 private:
  [[nodiscard]] std::uint64_t row_in_window(std::uint64_t position);
  void enter_window(std::uint64_t number, std::uint64_t position);

  std::uint64_t key_;
  std::optional<ShuffleWindows> windows_;
  std::vector<std::uint64_t> file_units_{0};  // The first unit of each file, and the last's end.
  Permutation outer_;                         // Of the units, or without windows of the rows.

  // The current window.
  std::uint64_t window_ = 0;
  std::vector<std::uint64_t> first_rows_;  // Of its units.
  std::vector<std::uint64_t> positions_;   // Of its units before their rows are mixed, and its end.
  Permutation inner_{0, 0};
};

}  // namespace headrace::arrays
