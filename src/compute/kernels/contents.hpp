#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/error.hpp>

// Lists the kernels and variables of compiled code, without the driver. The driver takes an image
// with no size, so these parsers also protect it from one that is truncated.
namespace headrace::compute {

enum class CodeFormat { source, ptx, cubin, fatbin };

/// A kernel's parameter as compiled code describes it, with no C++ type.
struct RawParameter {
  enum class Holds { unknown, integer, real };

  std::size_t size = 0;
  Holds holds = Holds::unknown;  ///< An address counts as an integer.
};

struct KernelEntry {
  std::string symbol;
  std::vector<RawParameter> parameters{};
  /// For PTX: one of the program's own variables that it may use.
  std::string variable_used{};
};

struct Contents {
  std::vector<KernelEntry> entries{};
  std::vector<std::string> variables{};  ///< Their symbols.
  bool is_compressed = false;            ///< Then only the driver can list the above.
  std::vector<int> cubin_chips{};        ///< Compute capabilities, as 90 for 9.0.
  std::vector<int> ptx_chips{};
  int ptx_version = 0;  ///< As 88 for 8.8.
};

[[nodiscard]] CodeFormat format_of(std::string_view code) noexcept;

/// These throw `bad_format`.
[[nodiscard]] Contents read_contents(std::string_view image);
[[nodiscard]] Contents read_ptx(std::string_view text);
[[nodiscard]] Contents read_cubin(std::string_view image);
[[nodiscard]] Contents read_fatbin(std::string_view image);

[[nodiscard]] bool is_ptx(std::string_view text) noexcept;

[[nodiscard]] Error bad_code(std::string cause);

/// The error for code that a GPU of compute capability `chip` cannot run under a driver of CUDA
/// `driver_version` (as 12040 for 12.4), if that is why it did not load.
[[nodiscard]] std::optional<Error> mismatch(const Contents& contents, int chip, int driver_version);

}  // namespace headrace::compute
