#include <cstring>
#include <vector>

#include <fmt/core.h>

#include <headrace/module.hpp>

#include "c/call.hpp"

using namespace headrace;
using namespace headrace::c;

struct headrace_module {
  Module module;
};

struct headrace_kernel {
  Kernel kernel;
};

namespace {

std::optional<Dimensions> dimensions_from(const std::uint64_t* sizes, std::size_t rank) {
  if (rank > 3) refuse_value("rank", static_cast<long long>(rank));
  if (sizes == nullptr) return std::nullopt;
  return Dimensions{sizes[0], rank > 1 ? sizes[1] : 1, rank > 2 ? sizes[2] : 1};
}

/// It goes through `Value`, since `Argument` would pass a bare `Array` to the kernel as a struct.
Argument array_from(const detail::Array& array) { return Argument{Argument::Value{array}}; }

template <typename Number>
Argument number_from(const void* data) {
  Number number{};
  std::memcpy(&number, data, sizeof number);
  return number;
}

Argument value_from(std::span<const std::byte> value, DType dtype) {
  if (dtype != DType::opaque && bits_of(dtype) != 8 * value.size()) {
    throw Refusal{fmt::format("a value of {} was given {} bytes", to_string(dtype), value.size())};
  }
  const void* const data = &required(value.data(), "data");
  switch (dtype) {
    case DType::boolean: return value.front() != std::byte{};
    case DType::uint8: return number_from<std::uint8_t>(data);
    case DType::uint16: return number_from<std::uint16_t>(data);
    case DType::uint32: return number_from<std::uint32_t>(data);
    case DType::uint64: return number_from<std::uint64_t>(data);
    case DType::int8: return number_from<std::int8_t>(data);
    case DType::int16: return number_from<std::int16_t>(data);
    case DType::int32: return number_from<std::int32_t>(data);
    case DType::int64: return number_from<std::int64_t>(data);
    case DType::float32: return number_from<float>(data);
    case DType::float64: return number_from<double>(data);
    default: return array_from({.data = data, .bytes = value.size(), .dtype = dtype});
  }
}

Argument argument_from(const headrace_argument& given) {
  const DType dtype = given.dtype != nullptr ? parse_dtype(given.dtype) : DType::opaque;
  switch (given.kind) {
    case HEADRACE_ARGUMENT_VALUE: return value_from(bytes(given.data, given.size, "data"), dtype);
    case HEADRACE_ARGUMENT_ARRAY:
    case HEADRACE_ARGUMENT_CONST_ARRAY:
      return array_from({.data = given.data,
                         .dtype = dtype,
                         .is_writable = given.kind == HEADRACE_ARGUMENT_ARRAY});
    default: refuse_value("kind", given.kind);
  }
}

}  // namespace

headrace_status headrace_module_create(const void* code, size_t size, int device,
                                       const headrace_module_options* options,
                                       headrace_module** module) {
  return guard_result(module, "module", [&] {
    const auto given = current(options, "options");
    ModuleOptions known{.device = device_from(device)};
    if (given.architecture != nullptr) known.architecture = given.architecture;
    for (const char* flag : list(given.flags, given.flag_count, "flags")) {
      known.flags.emplace_back(text(flag, "flags"));
    }
    const std::span source = list(static_cast<const char*>(code), size, "code");
    return new headrace_module{Module{{source.data(), source.size()}, known}};
  });
}

headrace_status headrace_module_kernel(const headrace_module* module, const char* name,
                                       headrace_kernel** kernel) {
  return guard_result(kernel, "kernel", [&] {
    return new headrace_kernel{required(module, "module").module.kernel(text(name, "name"))};
  });
}

headrace_status headrace_module_destroy(headrace_module* module) {
  return guard([&] { delete &required(module, "module"); });
}

headrace_status headrace_kernel_launch(const headrace_kernel* kernel,
                                       const headrace_launch_options* launch,
                                       const headrace_argument* arguments, size_t count) {
  return guard([&] {
    const auto given = current(&required(launch, "launch"), "launch");
    std::vector<Argument> known;
    for (const headrace_argument& argument : list(arguments, count, "arguments")) {
      known.push_back(argument_from(argument));
    }
    const LaunchOptions options{.threads = dimensions_from(given.threads, given.rank),
                                .grid = dimensions_from(given.grid, given.rank),
                                .block = dimensions_from(given.block, given.rank),
                                .shared_bytes = given.shared_bytes,
                                .stream = view_of(given.stream)};
    required(kernel, "kernel").kernel.launch(options, known);
  });
}

headrace_status headrace_kernel_destroy(headrace_kernel* kernel) {
  return guard([&] { delete &required(kernel, "kernel"); });
}
