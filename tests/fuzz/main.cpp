#include <cstddef>
#include <cstdint>

#include <headrace/error.hpp>

#include "fuzz.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  headrace::fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
} catch (const headrace::Error&) {
  return 0;
}
