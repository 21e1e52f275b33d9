#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace headrace::base {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;
inline constexpr std::size_t gib = 1024 * mib;

[[nodiscard]] constexpr std::uint64_t align_down(std::uint64_t value, std::uint64_t unit) noexcept {
  return value - (value % unit);
}

[[nodiscard]] constexpr std::uint64_t divide_up(std::uint64_t value, std::uint64_t unit) noexcept {
  return (value / unit) + (value % unit == 0 ? 0 : 1);
}

[[nodiscard]] constexpr std::uint64_t align_up(std::uint64_t value, std::uint64_t unit) noexcept {
  return divide_up(value, unit) * unit;
}

[[nodiscard]] inline std::uintptr_t address_of(const void* pointer) noexcept {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

/// Reads a size as people type it: "4096", "4k", "16MiB", "1.5 GB". "GB" is decimal; "GiB" and a
/// bare "G" are binary. Throws `invalid_argument`, quoting the text.
[[nodiscard]] std::uint64_t parse_size(std::string_view text);

/// Three digits and a decimal unit: "512 B", "4.29 GB".
[[nodiscard]] std::string format_size(std::uint64_t bytes);

}  // namespace headrace::base
