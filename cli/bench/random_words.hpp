#pragma once

#include <cstdint>

namespace headrace::bench {

/// SplitMix64. Unlike the standard's distributions, it gives the same numbers everywhere.
class RandomWords {
 public:
  explicit RandomWords(std::uint64_t seed) noexcept : state_{scramble(seed + 1)} {}

  [[nodiscard]] std::uint64_t next() noexcept { return scramble(state_ += 0x9e3779b97f4a7c15U); }

 private:
  static std::uint64_t scramble(std::uint64_t value) noexcept {
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9U;
    value = (value ^ (value >> 27)) * 0x94d049bb133111ebU;
    return value ^ (value >> 31);
  }

  std::uint64_t state_;
};

}  // namespace headrace::bench
