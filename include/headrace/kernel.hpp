#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <source_location>
#include <span>
#include <string>
#include <utility>

#include <headrace/argument.hpp>
#include <headrace/device.hpp>
#include <headrace/error.hpp>
#include <headrace/export.hpp>
#include <headrace/stream.hpp>

namespace headrace {

namespace compute {
class Function;
}

/// One to three sizes. `x` varies fastest.
struct Dimensions {
  // NOLINTNEXTLINE(*-explicit-*)
  constexpr Dimensions(std::uint64_t width, std::uint64_t height = 1,
                       std::uint64_t depth = 1) noexcept
      : x{width}, y{height}, z{depth} {}

  friend constexpr bool operator==(const Dimensions&, const Dimensions&) noexcept = default;

  std::uint64_t x, y, z;
};

/// Give `threads`, `block`, both, or `grid` and `block`. With a size of 0, no thread runs.
struct LaunchOptions {
  /// At least so many threads in all. The last blocks may have more, so the kernel must check its
  /// index. Without `block`, the block's size is the one that fills the GPU best.
  std::optional<Dimensions> threads{};
  std::optional<Dimensions> grid{};
  std::optional<Dimensions> block{};
  /// Dynamic shared memory for each block, up to all that the GPU has.
  std::size_t shared_bytes = 0;
  /// By default the default stream.
  std::optional<StreamView> stream{};
};

/// The arguments do not fit the kernel's signature, which the message shows. Its code is
/// `invalid_argument`.
class HEADRACE_API SignatureError : public Error {
 public:
  // Not inherited, since nvcc 13.0 crashes on an inherited default `source_location`.
  explicit SignatureError(ErrorDetails details,
                          std::source_location where = std::source_location::current())
      : Error{std::move(details), where} {}
};

/// A kernel of a `Module`, whose code it keeps alive. It is thread-safe.
class HEADRACE_API Kernel {
 public:
  /// Checks the arguments and queues the kernel. Their memory must live until it has run.
  /// Throws `SignatureError`, `out_of_range` for a number or a size that does not fit,
  /// `invalid_argument` for memory that the GPU cannot reach, and `no_device`.
  template <typename... Arguments>
  void operator()(const LaunchOptions& options, Arguments&&... arguments) const {
    launch(options, std::array<Argument, sizeof...(Arguments)>{Argument(arguments)...});
  }

  void launch(const LaunchOptions& options, std::span<const Argument> arguments) const;

  /// Such as "scale(const float*, float*, int)".
  [[nodiscard]] const std::string& signature() const noexcept;
  [[nodiscard]] Device device() const noexcept;

  /// The registers of each thread. This and the next two load the code, and so throw `no_device`.
  [[nodiscard]] std::size_t registers() const;
  /// The shared memory that each block declares, without a launch's dynamic part.
  [[nodiscard]] std::size_t shared_bytes() const;
  /// The share of a multiprocessor's warps that blocks of this size can fill at once, from 0 to 1.
  /// Throws `out_of_range` for sizes that a launch would refuse.
  [[nodiscard]] double occupancy(Dimensions block, std::size_t dynamic_shared_bytes = 0) const;

 private:
  friend class Module;
  explicit Kernel(std::shared_ptr<const compute::Function> function) noexcept
      : function_{std::move(function)} {}

  std::shared_ptr<const compute::Function> function_;
};

}  // namespace headrace
