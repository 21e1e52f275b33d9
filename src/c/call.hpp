#pragma once

#include <pthread.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <source_location>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/error.hpp>
#include <headrace/headrace.h>
#include <headrace/model.hpp>
#include <headrace/options.hpp>
#include <headrace/transfer.hpp>

struct headrace_stream {
  headrace::StreamView view;
  std::optional<headrace::Stream> owner{};
};

struct headrace_transfer {
  headrace::Transfer transfer;
};

// What all C functions share: checks of their arguments, and the turning of exceptions into
// statuses.
namespace headrace::c {

/// Thrown for a bad argument. `guard` adds the name of the function to the message.
struct Refusal {
  std::string cause;
  headrace_status status = HEADRACE_ERROR_INVALID_ARGUMENT;
};

/// Makes the exception that is being handled this thread's last failure.
headrace_status record_failure(const std::source_location& function) noexcept;

/// Runs the body of a C function. Thread cancellation is disabled meanwhile, since it unwinds the
/// stack, which would end the process in a `noexcept` function.
template <typename Body>
headrace_status guard(const Body& body,
                      std::source_location function = std::source_location::current()) noexcept {
  int cancel_state = 0;
  ::pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
  headrace_status status = HEADRACE_OK;
  try {
    body();
  } catch (...) {
    status = record_failure(function);
  }
  ::pthread_setcancelstate(cancel_state, nullptr);
  return status;
}

[[noreturn]] void refuse_null(std::string_view name);
[[noreturn]] void refuse_value(std::string_view name, long long value);

template <typename Value>
Value& required(Value* pointer, std::string_view name) {
  if (pointer == nullptr) refuse_null(name);
  return *pointer;
}

inline std::string_view text(const char* pointer, std::string_view name) {
  return &required(pointer, name);
}

/// Where a result goes. It is cleared first, so that a failure leaves nothing stale.
template <typename Value>
Value& output(Value* pointer, std::string_view name) {
  return required(pointer, name) = Value{};
}

/// Refuses null unless the list is empty, and a count that no memory could hold.
void check_list(const void* first, std::size_t count, std::size_t item_size, std::string_view name);

template <typename Item>
std::span<Item> list(Item* first, std::size_t count, std::string_view name) {
  check_list(first, count, sizeof(Item), name);
  return {first, count};
}

inline std::span<std::byte> bytes(void* memory, std::size_t size, std::string_view name) {
  return list(static_cast<std::byte*>(memory), size, name);
}

inline std::span<const std::byte> bytes(const void* memory, std::size_t size,
                                        std::string_view name) {
  return list(static_cast<const std::byte*>(memory), size, name);
}

/// Copies the members of a struct that both the caller and this version of the library know.
/// The struct starts with its size.
void copy_known(std::span<std::byte> known, const void* given, std::string_view name);

/// The caller's struct in this version's layout. Members that it lacks are zero, and null lacks
/// all.
template <typename Growable>
Growable current(const Growable* given, std::string_view name) {
  static_assert(std::has_unique_object_representations_v<Growable>,
                "C leaves padding unset, so a later version could not tell its members from it");
  Growable known{};
  if (given != nullptr) copy_known(std::as_writable_bytes(std::span{&known, 1}), given, name);
  return known;
}

/// `current` for a list, whose structs lie as far apart as they are long in the caller's version.
template <typename Growable>
std::vector<Growable> current_list(const Growable* first, std::size_t count,
                                   std::string_view name) {
  check_list(first, count, sizeof *first, name);
  std::vector<Growable> known;
  const auto* next = reinterpret_cast<const std::byte*>(first);
  while (known.size() < count) {
    known.push_back(current(reinterpret_cast<const Growable*>(next), name));
    if (known.back().struct_size != known.front().struct_size) {
      throw Refusal{"the `struct_size` of `" + std::string{name} + "` is not the same in all"};
    }
    next += known.back().struct_size;
  }
  return known;
}

/// Refuses the flags of a later version. `name` is that of the struct which has them.
void check_flags(std::uint64_t given, std::uint64_t known, std::string_view name);

inline Device device_from(int device) {
  if (device < HEADRACE_HOST) refuse_value("device", device);
  return device == HEADRACE_HOST ? Device::host() : Device::cuda(device);
}

inline int number_of(Device device) noexcept {
  return device.is_host() ? HEADRACE_HOST : device.index();
}

inline std::optional<StreamView> view_of(const headrace_stream* stream) noexcept {
  return stream != nullptr ? std::optional{stream->view} : std::nullopt;
}

const Model& model_of(const headrace_model* model);

TransferOptions options_from(const headrace_transfer_options* options);

/// For `headrace_report_destroy` to free.
headrace_report* new_report(Report report);

/// `guard` for a function with one result, which `body` returns.
template <typename Value, typename Body>
headrace_status guard_result(
    Value* result, std::string_view name, const Body& body,
    std::source_location function = std::source_location::current()) noexcept {
  const auto store = [&] {
    Value& cleared = output(result, name);
    cleared = body();
  };
  return guard(store, function);
}

/// `guard` for a blocking transfer. `body` returns its report, which the caller may not want.
template <typename Body>
headrace_status guard_report(
    headrace_report** report, const Body& body,
    std::source_location function = std::source_location::current()) noexcept {
  if (report == nullptr) return guard(body, function);
  return guard_result(report, "report", [&] { return new_report(body()); }, function);
}

/// `guard` for an asynchronous transfer, which `body` starts and returns.
template <typename Body>
headrace_status guard_transfer(
    headrace_transfer** transfer, const Body& body,
    std::source_location function = std::source_location::current()) noexcept {
  return guard_result(
      transfer, "transfer", [&] { return new headrace_transfer{body()}; }, function);
}

}  // namespace headrace::c
