#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/dtype.hpp>

#include "compute/kernels/contents.hpp"

// A kernel's types come from a mangled name, and their sizes from its compiled code.
namespace headrace::compute {

struct Parameter {
  enum class Kind {
    pointer,
    numbers,  ///< One, or a vector such as `int4`.
    record,   ///< A struct or an enum: only its size is known.
    integer,  ///< An integer or an address, which PTX does not tell apart.
    untyped,
  };

  std::string text{};
  Kind kind = Kind::untyped;
  std::size_t size = 0;
  /// Of its numbers, or of those that it points to. `opaque` if there are none.
  DType element = DType::opaque;
  unsigned lanes = 1;
  bool is_const = false;  ///< Of what it points to.
  bool is_char = false;   ///< Plain `char`, which stands for bytes of either sign.
};

struct Signature {
  std::string text;
  std::vector<Parameter> parameters;
};

/// The C++ for a mangled name. Any other stays as it is.
[[nodiscard]] std::string demangle(const std::string& symbol);

/// What users call the kernel or variable of that symbol: "image::blur<float>".
[[nodiscard]] std::string source_name(const std::string& symbol);

/// From a type as the demangler writes it. The size is left 0.
[[nodiscard]] Parameter parse_type(std::string_view type);

/// `declaration` ends with the parameters in brackets, as the demangler writes them. If it does
/// not, or they are not those of the entry, only the entry's raw parameters are used.
[[nodiscard]] Signature signature_of(const KernelEntry& entry, std::string_view declaration);

}  // namespace headrace::compute
