#include "compute/kernels/image.hpp"

#include <array>

#include <fmt/core.h>

#include "base/text.hpp"

namespace headrace::compute {
namespace {

using cuda::check;

CUmodule load(const cuda::ContextScope& cuda, const Image& image) {
  std::array<char, 2048> log{};
  std::array options{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  std::array<void*, 2> values{log.data(), cuda::as_pointer(log.size() - 1)};
  CUmodule module = nullptr;
  const CUresult result = cuda->module_load_with(&module, image.code().c_str(), options.size(),
                                                 options.data(), values.data());
  switch (result) {
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_INVALID_PTX:
    case CUDA_ERROR_INVALID_SOURCE:
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION: break;
    default: check(result, "load the kernels"); return module;
  }
  const int chip = cuda::compute_capability(image.device());
  const int version = cuda::driver_version();
  if (const auto error = mismatch(image.contents(), chip, version)) throw Error{*error};
  const std::string_view said{log.data()};
  throw Error{{.code = ErrorCode::bad_format,
               .operation = "load the kernels",
               .cause = said.empty() ? cuda::describe(result)
                                     : base::printable(said.substr(0, said.find('\n'))),
               .hint = fmt::format("Check that they are whole, and built for sm_{} by CUDA {} or "
                                   "earlier",
                                   chip, version / 1000)}};
}

std::vector<KernelEntry> entries_by_driver(const Image& image) {
  const cuda::ContextScope cuda{image.device()};
  if (cuda->module_functions == nullptr || cuda->function_parameter == nullptr) {
    throw Error{{.code = ErrorCode::unsupported,
                 .operation = "load the kernels",
                 .cause = "the fatbin is compressed, and only driver 550 and later can list one",
                 .hint = "Update the driver, or build it with `nvcc --no-compress`"}};
  }
  constexpr const char* operation = "list the kernels";
  unsigned count = 0;
  check(cuda->module_function_count(&count, image.handle()), operation);
  std::vector<CUfunction> functions(count);
  if (count > 0) check(cuda->module_functions(functions.data(), count, image.handle()), operation);
  std::vector<KernelEntry> entries;
  for (CUfunction function : functions) {
    const char* symbol = nullptr;
    check(cuda->function_name(&symbol, function), operation);
    KernelEntry& entry = entries.emplace_back(KernelEntry{.symbol = symbol});
    check(cuda->module_function(&function, image.handle(), symbol), operation);  // Loads it.
    for (std::size_t offset = 0, size = 0;; entry.parameters.push_back({.size = size})) {
      const CUresult result =
          cuda->function_parameter(function, entry.parameters.size(), &offset, &size);
      if (result == CUDA_ERROR_INVALID_VALUE) break;
      check(result, operation);
    }
  }
  return entries;
}

}  // namespace

Image::Image(std::string code, Contents contents, Device device)
    : code_{std::move(code)},
      contents_{std::move(contents)},
      device_{device},
      handle_{nullptr, Unload{device}} {
  if (contents_.is_compressed) contents_.entries = entries_by_driver(*this);
}

CUmodule Image::handle() const {
  const cuda::ContextScope cuda{device_};  // It throws in a forked child, before the lock.
  const std::scoped_lock lock{mutex_};
  if (!handle_) handle_.reset(load(cuda, *this));
  return handle_.get();
}

void Image::Unload::operator()(CUmodule module) const noexcept {
  // The driver waits for queued kernels by itself. Synchronising the context first would ruin any
  // CUDA graph that is being captured.
  cuda::release_on(device, [&](const auto& cuda) { cuda->module_unload(module); });
}

}  // namespace headrace::compute
