#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <headrace/device.hpp>

namespace headrace {

/// What a transfer did.
struct Report {
  std::uint64_t bytes = 0;
  /// From the call until the last byte was in place, waits for the stream and the device included.
  double seconds = 0;
  /// Where the caller's memory is.
  Device target{};
  /// Bytes by route name. They add up to `stored_bytes`. Later versions may add names.
  std::map<std::string, std::uint64_t, std::less<>> routes{};
  /// The bytes of a read that were found in the page cache. For scattered rows it is an estimate.
  std::uint64_t cached_bytes = 0;
  /// The bytes of a model that agreed with their stored checksums. The rest were not checked.
  std::uint64_t verified_bytes = 0;
  /// Why a faster way was passed over, in words for people.
  std::vector<std::string> notes{};
  /// With `TransferOptions::checksum`: the CRC-32C of the caller's memory.
  std::optional<std::uint32_t> crc32c{};
  /// The size of `bytes` as they were moved: less for a compressed model, and otherwise the same.
  std::uint64_t stored_bytes = 0;
};

}  // namespace headrace
