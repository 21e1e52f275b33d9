#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <headrace/argument.hpp>
#include <headrace/error.hpp>

#include "base/arena.hpp"
#include "compute/kernels/signature.hpp"

// Checks arguments against parameters, and lays them out as the driver takes them.
namespace headrace::compute {

class PackedArguments {
 public:
  /// An array that is passed by its address, which is yet to be checked or replaced.
  struct Pointer {
    std::size_t index;
    detail::Array array;
  };

  /// Throws `SignatureError` and `out_of_range`.
  PackedArguments(const Signature& signature, std::span<const Argument> arguments);
  PackedArguments(const PackedArguments&) = delete;
  PackedArguments& operator=(const PackedArguments&) = delete;

  [[nodiscard]] std::span<const Pointer> pointers() const noexcept { return pointers_; }

  /// Throws `invalid_argument` if it is not aligned as its elements must be.
  void set_address(std::size_t index, const void* address);

  [[nodiscard]] void** places() noexcept { return places_.data(); }

  /// The error for a fault of one argument.
  [[nodiscard]] ErrorDetails fault(std::size_t index, std::string cause, std::string hint) const;

 private:
  void add(const Argument& argument);

  const Signature* signature_;
  base::Arena<1024> arena_;
  std::pmr::vector<void*> places_ = arena_.vector<void*>();
  std::pmr::vector<Pointer> pointers_ = arena_.vector<Pointer>();
};

/// The bytes that `value` puts at the start of a variable. `type` is a pointer to the variable,
/// with the variable's size. Throws as `PackedArguments` does.
[[nodiscard]] std::vector<std::byte> pack_variable(const std::string& name, const Parameter& type,
                                                   const Argument& value);

}  // namespace headrace::compute
