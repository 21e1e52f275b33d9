#pragma once

// What a test of the engine needs, by short names.

#include <cstring>

#include <gtest/gtest.h>

#include <headrace/headrace.hpp>

#include "base/size.hpp"
#include "support/checks.hpp"
#include "support/files.hpp"
#include "support/gpu.hpp"
#include "support/io_faults.hpp"
#include "support/reference_crc.hpp"

namespace headrace {

using namespace std::chrono_literals;
using namespace support;
using base::gib;
using base::kib;
using base::mib;

inline std::span<const std::byte> part(const Bytes& bytes, std::size_t offset, std::size_t length) {
  return std::span{bytes}.subspan(offset, length);
}

/// Under a sanitizer, std::ranges::copy takes one check per byte.
inline void put(std::span<const std::byte> source, std::byte* destination) {
  std::memmove(destination, source.data(), source.size());
}

}  // namespace headrace
