#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <source_location>
#include <stdexcept>
#include <string>
#include <string_view>

#include <headrace/export.hpp>

namespace headrace {

enum class ErrorCode {
  invalid_argument,   ///< The request makes no sense. No byte has moved.
  out_of_range,       ///< A range leaves the file or the memory. No byte has moved.
  not_found,          ///< The path does not exist.
  permission_denied,  ///< The file may not be read, or may not be written.
  out_of_memory,      ///< Host or GPU memory ran out.
  no_space,           ///< The disk is full, or a quota or size limit was reached.
  io,                 ///< The operating system failed otherwise.
  file_changed,       ///< Someone else changed the file while it was being read.
  no_device,          ///< The GPU that was asked for cannot be used.
  device,             ///< The CUDA driver or cuFile failed.
  unsupported,        ///< A forced route, a type or a cast cannot work, or a value overflows.
  cancelled,          ///< The transfer was cancelled.
  bad_format,         ///< The file is not what it should be, is damaged, or passes a limit.
  no_tensor,          ///< The model has no tensor of that name.
  bad_checksum,       ///< A tensor's bytes are not those that were saved.
};

/// The enumerator's name, such as "not_found".
[[nodiscard]] HEADRACE_API std::string_view to_string(ErrorCode code) noexcept;

struct ErrorDetails {
  ErrorCode code{};
  std::string operation{};                ///< What was tried, as a verb phrase: "read".
  std::string path{};                     ///< Empty when no file is concerned.
  std::optional<std::uint64_t> offset{};  ///< Where in the file it failed.
  std::string cause{};
  std::string hint{};    ///< What to try. May be empty.
  int system_error = 0;  ///< The errno behind the failure, or 0.
};

/// What Headrace throws, std::bad_alloc aside. `what()` is one line that holds all the details.
class HEADRACE_API Error : public std::runtime_error {
 public:
  explicit Error(ErrorDetails details,
                 std::source_location where = std::source_location::current());

  [[nodiscard]] ErrorCode code() const noexcept { return details_->code; }
  [[nodiscard]] const ErrorDetails& details() const noexcept { return *details_; }
  [[nodiscard]] const std::source_location& where() const noexcept { return where_; }

 private:
  std::shared_ptr<const ErrorDetails> details_;  // Shared, so that copying never throws.
  std::source_location where_;
};

}  // namespace headrace
