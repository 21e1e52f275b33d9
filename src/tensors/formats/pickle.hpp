#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Reads Python's pickles, of protocols 1 to 5, as inert data. Where Python would import a name or
// call it, this only notes the name and the arguments.
namespace headrace::tensors::pickle {

inline constexpr std::uint64_t max_size = 100'000'000;
inline constexpr std::size_t max_values = 6'000'000;
inline constexpr std::size_t max_opcodes = 20'000'000;

/// An index into `Pickle::values`.
using Id = std::uint32_t;
inline constexpr Id none = 0;

enum class Kind : std::uint8_t {
  null,
  boolean,
  integer,
  big_integer,
  real,
  string,
  bytes,
  bytearray,
  tuple,
  list,
  dict,
  set,
  frozenset,
  global,      ///< A class, a function or another attribute of a module.
  call,        ///< What calling `callee` would give.
  persistent,  ///< A reference to something outside the pickle, which `arguments` describes.
};

struct Value {
  Kind kind = Kind::null;
  Id callee = none;
  Id arguments = none;
  Id state = none;          ///< What a call's result would be given as its attributes.
  std::int64_t number = 0;  ///< A boolean, an integer, or the bits of a double.
  /// The bytes of a string, which need not be UTF-8; "module.name" for a global; and for a big
  /// integer what Python's `hex` gives.
  std::string text{};
  /// Keys and values alternate. A call has those that would be added to its result.
  std::vector<Id> items{};
};

/// Values may be shared, and may hold themselves.
struct Pickle {
  std::deque<Value> values;
  Id root = none;
  std::size_t size = 0;  ///< The bytes that it took.
};

/// Reads the pickle that starts `bytes`. Gives nothing if they end before it does, and throws
/// `bad_format` if it is malformed or passes a limit.
[[nodiscard]] std::optional<Pickle> read(std::string_view bytes, std::string_view path);

}  // namespace headrace::tensors::pickle
