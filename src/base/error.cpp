#include <string>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/url.hpp"

namespace headrace {
namespace {

std::string describe(const ErrorDetails& details) {
  std::string text = "cannot " + details.operation;
  if (!details.path.empty()) text += fmt::format(" {}", base::quote(details.path));
  if (details.offset) text += fmt::format(" at offset {}", *details.offset);
  text += fmt::format(": {}.", details.cause);
  if (!details.hint.empty()) text += fmt::format(" {}.", details.hint);
  return text;
}

ErrorDetails without_secrets(ErrorDetails details) {
  details.path = base::without_secrets(details.path);
  return details;
}

}  // namespace

std::string_view to_string(ErrorCode code) noexcept {
  switch (code) {
    case ErrorCode::invalid_argument: return "invalid_argument";
    case ErrorCode::out_of_range: return "out_of_range";
    case ErrorCode::not_found: return "not_found";
    case ErrorCode::permission_denied: return "permission_denied";
    case ErrorCode::out_of_memory: return "out_of_memory";
    case ErrorCode::no_space: return "no_space";
    case ErrorCode::io: return "io";
    case ErrorCode::file_changed: return "file_changed";
    case ErrorCode::no_device: return "no_device";
    case ErrorCode::device: return "device";
    case ErrorCode::unsupported: return "unsupported";
    case ErrorCode::cancelled: return "cancelled";
    case ErrorCode::bad_format: return "bad_format";
    case ErrorCode::no_tensor: return "no_tensor";
    case ErrorCode::bad_checksum: return "bad_checksum";
  }
  return "unknown";
}

Error::Error(ErrorDetails details, std::source_location where)
    : std::runtime_error{describe(details)},
      details_{std::make_shared<const ErrorDetails>(without_secrets(std::move(details)))},
      where_{where} {}

}  // namespace headrace

namespace headrace::base {
namespace {

struct Meaning {
  ErrorCode code;
  std::string_view hint;
};

Meaning meaning_of(int number) {
  switch (number) {
    case ENOENT:
    case ENOTDIR: return {ErrorCode::not_found, "Check the path"};
    case ELOOP:
    case ENAMETOOLONG: return {ErrorCode::invalid_argument, "Check the path"};
    case EISDIR: return {ErrorCode::invalid_argument, "Name a file inside it"};
    case EACCES:
    case EPERM:
      return {ErrorCode::permission_denied,
              "Check the permissions of the file and of the folders above it"};
    case EROFS: return {ErrorCode::permission_denied, "Choose a file system that can be written"};
    case ENOSPC:
    case EDQUOT: return {ErrorCode::no_space, "Free some space, or choose another disk"};
    case EFBIG: return {ErrorCode::no_space, "Check `ulimit -f` and the file system's size limit"};
    case ENOMEM: return {ErrorCode::out_of_memory, "Free some memory, or move less at a time"};
    case EMFILE:
    case ENFILE: return {ErrorCode::io, "Close some files, or raise `ulimit -n`"};
    case EFAULT:
      return {ErrorCode::io, "Check that the memory is alive, large enough and not read-only"};
    case EIO: return {ErrorCode::io, "Check the disk, and the kernel's log with `dmesg`"};
    default: return {ErrorCode::io, ""};
  }
}

}  // namespace

Error system_error(int number, std::string_view operation, std::string_view path,
                   std::optional<std::uint64_t> offset, std::source_location where) {
  const Meaning meaning = meaning_of(number);
  return Error{{.code = meaning.code,
                .operation = std::string{operation},
                .path = std::string{path},
                .offset = offset,
                .cause = std::generic_category().message(number),
                .hint = std::string{meaning.hint},
                .system_error = number},
               where};
}

}  // namespace headrace::base
