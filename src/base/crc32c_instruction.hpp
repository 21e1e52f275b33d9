#pragma once

#include <cstdint>

// What each CPU family offers for CRC-32C: `has_instruction`, and `step` over eight bytes, which
// only functions marked HEADRACE_CRC_TARGET may call.

#if defined(__x86_64__)

#include <nmmintrin.h>

#define HEADRACE_CRC_TARGET __attribute__((target("sse4.2")))

namespace headrace::base::crc {
inline bool has_instruction() noexcept { return __builtin_cpu_supports("sse4.2"); }
HEADRACE_CRC_TARGET inline std::uint32_t step(std::uint32_t state, std::uint64_t word) noexcept {
  return static_cast<std::uint32_t>(_mm_crc32_u64(state, word));
}
}  // namespace headrace::base::crc

#elif defined(__aarch64__)

#include <asm/hwcap.h>
#include <sys/auxv.h>

#define HEADRACE_CRC_TARGET

namespace headrace::base::crc {
inline bool has_instruction() noexcept { return (::getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }
inline std::uint32_t step(std::uint32_t state, std::uint64_t word) noexcept {
  // In assembly, since compilers disagree on how one function may enable the intrinsic.
  asm(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(state) : "r"(word));
  return state;
}
}  // namespace headrace::base::crc

#else
#error "Headrace runs on x86-64 and aarch64"
#endif
