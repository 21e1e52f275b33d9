#include "base/system_error.hpp"

#include <string>
#include <system_error>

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
