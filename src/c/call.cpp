#include "c/call.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <limits>
#include <new>
#include <system_error>

#include <fmt/core.h>

namespace headrace::c {
namespace {

/// It allocates nothing, so it can report a lack of memory, and still works in `atexit` handlers.
struct Failure {
  std::array<char, 8192> message;
  int system_error;
};
thread_local Failure last_failure{};

constexpr headrace_status status_of(ErrorCode code) noexcept {
  switch (code) {
    case ErrorCode::invalid_argument: return HEADRACE_ERROR_INVALID_ARGUMENT;
    case ErrorCode::out_of_range: return HEADRACE_ERROR_OUT_OF_RANGE;
    case ErrorCode::not_found: return HEADRACE_ERROR_NOT_FOUND;
    case ErrorCode::permission_denied: return HEADRACE_ERROR_PERMISSION_DENIED;
    case ErrorCode::out_of_memory: return HEADRACE_ERROR_OUT_OF_MEMORY;
    case ErrorCode::no_space: return HEADRACE_ERROR_NO_SPACE;
    case ErrorCode::io: return HEADRACE_ERROR_IO;
    case ErrorCode::file_changed: return HEADRACE_ERROR_FILE_CHANGED;
    case ErrorCode::no_device: return HEADRACE_ERROR_NO_DEVICE;
    case ErrorCode::device: return HEADRACE_ERROR_DEVICE;
    case ErrorCode::unsupported: return HEADRACE_ERROR_UNSUPPORTED;
    case ErrorCode::cancelled: return HEADRACE_ERROR_CANCELLED;
    case ErrorCode::bad_format: return HEADRACE_ERROR_BAD_FORMAT;
    case ErrorCode::no_tensor: return HEADRACE_ERROR_NO_TENSOR;
    case ErrorCode::bad_checksum: return HEADRACE_ERROR_BAD_CHECKSUM;
  }
  return HEADRACE_ERROR_INTERNAL;
}

/// "headrace_copy", from "headrace_status headrace_copy(void*, ...)".
std::string_view name_of(const std::source_location& function) noexcept {
  std::string_view name = function.function_name();
  name = name.substr(0, name.find('('));
  return name.substr(name.rfind(' ') + 1);
}

}  // namespace

headrace_status record_failure(const std::source_location& function) noexcept {
  auto& [message, system_error] = last_failure;
  system_error = 0;
  const auto fail = [&](headrace_status status, const char* cause) {
    const std::string_view name = name_of(function);
    std::snprintf(last_failure.message.data(), last_failure.message.size(), "cannot call %.*s: %s.",
                  static_cast<int>(name.size()), name.data(), cause);  // NOLINT(*-stringview-*)
    return status;
  };
  try {
    throw;
  } catch (const Error& error) {
    std::snprintf(message.data(), message.size(), "%s", error.what());
    system_error = error.details().system_error;
    return status_of(error.code());
  } catch (const Refusal& refusal) {
    return fail(refusal.status, refusal.cause.c_str());
  } catch (const std::bad_alloc&) {
    return fail(HEADRACE_ERROR_OUT_OF_MEMORY, "the host's memory ran out");
  } catch (const std::system_error& error) {
    system_error = error.code().value();
    return fail(HEADRACE_ERROR_IO, error.what());
  } catch (const std::exception& error) {
    return fail(HEADRACE_ERROR_INTERNAL, error.what());
  } catch (...) {
    return fail(HEADRACE_ERROR_INTERNAL, "it met an exception of no known type");
  }
}

void refuse_null(std::string_view name) { throw Refusal{fmt::format("`{}` is null", name)}; }

void refuse_value(std::string_view name, long long value) {
  throw Refusal{fmt::format("`{}` is {}, which is none of its values", name, value)};
}

void check_list(const void* first, std::size_t count, std::size_t item_size,
                std::string_view name) {
  if (first == nullptr && count > 0) refuse_null(name);
  if (count > std::size_t{std::numeric_limits<std::ptrdiff_t>::max()} / item_size) {
    throw Refusal{fmt::format("`{}` cannot be {} long; was that negative?", name, count)};
  }
}

void copy_known(std::span<std::byte> known, const void* given, std::string_view name) {
  constexpr std::size_t largest = 4096;  // A larger size is probably uninitialised.
  std::size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  if (size == 0 || size > largest || size % sizeof size != 0) {
    throw Refusal{
        fmt::format("the `struct_size` of `{}` is {}. Set it to the struct's sizeof", name, size)};
  }
  const std::span all{static_cast<const std::byte*>(given), size};
  const std::size_t shared = std::min(size, known.size());
  if (std::ranges::any_of(all.subspan(shared), [](std::byte set) { return set != std::byte{}; })) {
    throw Refusal{
        fmt::format("`{}` sets a member that this library does not know. Install a later one",
                    name),
        HEADRACE_ERROR_UNSUPPORTED};
  }
  std::memcpy(known.data(), given, shared);
}

void check_flags(std::uint64_t given, std::uint64_t known, std::string_view name) {
  if ((given & ~known) == 0) return;
  throw Refusal{
      fmt::format("`{}` sets a flag that this library does not know. Install a later one", name),
      HEADRACE_ERROR_UNSUPPORTED};
}

}  // namespace headrace::c

using namespace headrace;

const char* headrace_status_name(headrace_status status) {
  if (status == HEADRACE_OK) return "ok";
  if (status == HEADRACE_ERROR_INTERNAL) return "internal";
  for (int index = 0; index < HEADRACE_ERROR_INTERNAL - 1; ++index) {
    const auto code = static_cast<ErrorCode>(index);
    if (c::status_of(code) == status) return to_string(code).data();  // NOLINT(*-stringview-*)
  }
  return "unknown";
}

const char* headrace_error_message() { return c::last_failure.message.data(); }

int headrace_error_errno() { return c::last_failure.system_error; }
