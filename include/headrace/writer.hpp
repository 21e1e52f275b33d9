#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include <headrace/engine.hpp>
#include <headrace/export.hpp>
#include <headrace/tensor.hpp>

namespace headrace {

/// Rows to append. Their memory is of any kind, dense, in C order, and exactly of their size.
struct Rows {
  DType dtype{};
  Shape shape{};  ///< The first axis counts the rows. With no axis, it is one row of one number.
  std::span<const std::byte> memory{};
  std::string_view numpy_type{};  ///< For `DType::opaque`, as in `TensorInfo`.
};

struct WriterOptions {
  /// The most bytes of rows to buffer, on their own device, until they are written. At least 4 KiB.
  std::uint64_t write_behind = std::uint64_t{512} << 20;
  /// As in `SaveOptions`. What `on_progress` throws fails the writer.
  std::optional<Route> route{};
  std::optional<Cache> cache{};
  std::function<void(Progress)> on_progress{};
};

/// Streams rows to a `.npy` file, which appears at its path only on `commit`. Until then the
/// path keeps what it had. For one thread at a time. A moved-from writer may only be assigned to or
/// destroyed.
///
/// The path may be that of the array being read. Writes bypass the page cache unless `cache` is
/// `keep`. The header is padded to 4 KiB.
class HEADRACE_API Writer {
 public:
  /// Throws for a path that does not end in ".npy", or cannot be replaced.
  explicit Writer(const std::filesystem::path& path, const WriterOptions& options = {},
                  const Engine& engine = default_engine());
  Writer(Writer&& other) noexcept;
  Writer& operator=(Writer&& other) noexcept;
  ~Writer();

  /// Takes a copy of the rows after the earlier work on `stream`, by default their GPU's default
  /// stream, and writes it in the background. GPU memory is copied by that stream, so later work
  /// there may change it, and the host waits only while `write_behind` is used up. Host memory is
  /// copied before the call returns.
  ///
  /// The first rows set the type and the shape of a row. Others are refused with
  /// `invalid_argument`, which leaves the writer as it was. Any other error, which may be that of
  /// an earlier append, fails the writer for good.
  void append(const Rows& rows, std::optional<StreamView> stream = {});

  /// The bytes that have been written so far, and those that have been appended.
  [[nodiscard]] Progress progress() const noexcept;

  /// Waits for the writes, and puts the file in place as `File::commit` does. If nothing was
  /// appended it holds an empty float64 array.
  Report commit();

 private:
  class HEADRACE_HIDDEN State;

  std::unique_ptr<State> state_;
};

}  // namespace headrace
