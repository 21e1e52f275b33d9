#include "base/shared_library.hpp"

#include <dlfcn.h>

#include <fmt/core.h>

#include "base/text.hpp"

namespace headrace::base {

SharedLibrary::SharedLibrary(const char* name) : handle_{::dlopen(name, RTLD_LAZY | RTLD_LOCAL)} {
  if (handle_ == nullptr) problem_ = printable(::dlerror());
}

SharedLibrary::Symbol SharedLibrary::required(const char* name) {
  if (problem_.empty() && ::dlsym(handle_, name) == nullptr) {
    problem_ = fmt::format("it lacks {}", name);
  }
  return optional(name);
}

SharedLibrary::Symbol SharedLibrary::optional(const char* name) const noexcept {
  return Symbol{handle_ == nullptr ? nullptr : ::dlsym(handle_, name)};
}

}  // namespace headrace::base
