#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::verify {

enum class Status { passed, failed, skipped };

/// The first byte that is not what it should be. One that lay beside the ranges that were to be
/// moved has an offset only on the side that was written.
struct WrongByte {
  std::optional<std::uint64_t> file_offset{};
  std::optional<std::uint64_t> memory_offset{};
  std::uint8_t expected = 0;
  std::uint8_t found = 0;
  std::uint64_t count = 0;  ///< Of all the wrong bytes.
};

/// How one check ended.
struct Result {
  std::string name{};
  Status status = Status::passed;
  std::string detail{};  ///< What was proved, what went wrong, or why it was skipped.
  std::map<std::string, std::uint64_t, std::less<>> routes{};  ///< Bytes by route name.
  std::optional<WrongByte> wrong_byte{};
  std::vector<std::string> notes{};
};

/// Is told what is about to be checked.
using Announce = std::function<void(std::string_view)>;

}  // namespace headrace::verify
