#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <headrace/buffer.hpp>
#include <headrace/dtype.hpp>
#include <headrace/stream.hpp>

#include "base/clock.hpp"
#include "compute/matmul/blas.hpp"

namespace headrace::compute::matmul {

struct Types {
  DType factor{};  ///< As the arithmetic takes them.
  DType sum{};
  DType result{};
};

/// Converts dense sums to the result's type, into lines of the result.
struct Conversion {
  const std::byte* sums = nullptr;
  std::byte* result = nullptr;
  std::uint64_t lines = 0;
  std::uint64_t length = 0;
  std::uint64_t result_stride = 0;
};

/// Does the arithmetic of numbered steps, in order, on the host or on a stream of a GPU. One thread
/// starts them, and another may ask about those that have been started.
class Processor {
 public:
  /// A step may start only when the one this many before it has been timed.
  static constexpr std::uint64_t most_pending = 8;

  /// Loads the device's BLAS.
  Processor(Device device, Types types, bool tf32);

  [[nodiscard]] Device device() const noexcept { return stream_.device(); }
  [[nodiscard]] const Types& types() const noexcept { return types_; }

  void start(std::uint64_t step, const Gemm& gemm, const std::optional<Conversion>& conversion);
  [[nodiscard]] bool is_done(std::uint64_t step) const;

  /// How long a step took. Call it as soon as `is_done` says so.
  [[nodiscard]] double seconds_of(std::uint64_t step) const;

  /// Returns when no step touches memory any more.
  void quiesce() const noexcept;

 private:
  struct StepEvents {
    Event start;
    Event end;
    base::Clock::time_point queued_at{};
  };

  void convert(std::uint64_t step, const Conversion& conversion);

  Types types_;
  Stream stream_;
  Blas blas_;
  std::vector<StepEvents> events_;
  Buffer kernel_arguments_;  // For each pending step's conversion.
};

}  // namespace headrace::compute::matmul
