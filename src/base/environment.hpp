#pragma once

#include <string_view>

namespace headrace::base {

/// Sets a variable of the environment for its own lifetime, unless that is set already. Unlike
/// `setenv`, which may free the list of variables under a reader, this is safe while other threads
/// call `getenv`.
class DefaultVariable {
 public:
  DefaultVariable(const char* name, std::string_view value);
  DefaultVariable(const DefaultVariable&) = delete;
  DefaultVariable& operator=(const DefaultVariable&) = delete;
  ~DefaultVariable();

 private:
  char* entry_ = nullptr;  // Null if the variable was set already.
};

}  // namespace headrace::base
