#pragma once

#include <string>

namespace headrace::base {

/// A library loaded at run time. It is never unloaded, since its threads may outlive any owner.
class SharedLibrary {
 public:
  /// An address that converts to the function pointer that it is assigned to.
  class Symbol {
   public:
    explicit Symbol(void* address) noexcept : address_{address} {}

    template <typename Function>
    operator Function*() const noexcept {  // NOLINT(*-explicit-*)
      return reinterpret_cast<Function*>(address_);
    }

   private:
    void* address_;
  };

  explicit SharedLibrary(const char* name);

  [[nodiscard]] bool is_loaded() const noexcept { return handle_ != nullptr; }

  /// Why the library did not load, or the first required symbol that it lacks. Empty if all is
  /// well.
  [[nodiscard]] const std::string& problem() const noexcept { return problem_; }

  [[nodiscard]] Symbol required(const char* name);
  [[nodiscard]] Symbol optional(const char* name) const noexcept;

 private:
  void* handle_;
  std::string problem_;
};

}  // namespace headrace::base
