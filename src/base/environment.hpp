#pragma once

#include <string_view>

namespace headrace::base {

/// Sets a variable of the environment unless it is set. Unlike `setenv`, which may free the list
/// of variables under a reader, this is safe while other threads call `getenv`.
void set_default_variable(const char* name, std::string_view value);

}  // namespace headrace::base
