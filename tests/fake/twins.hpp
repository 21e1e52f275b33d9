#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

// Host twins of kernels: what the fake driver runs in their place.
namespace fake {

struct Triple {
  unsigned x, y, z;
};

inline constexpr int shared_bytes_at_most = 163 * 1024;
inline constexpr int threads_per_multiprocessor = 2048;

struct Twin {
  std::string_view name;  ///< As in the source: "scale<float>".
  /// Copies the arguments, as a launch does, and gives the work.
  std::function<void()> (*bind)(void** arguments, Triple grid, Triple block);
};

std::span<const Twin> built_in_twins();
std::span<const Twin> test_twins();

/// A variable of the tests' kernels. Empty if there is none of that name.
std::span<std::byte> test_variable(std::string_view name);

}  // namespace fake
