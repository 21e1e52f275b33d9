#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <headrace/array.hpp>
#include <headrace/buffer.hpp>
#include <headrace/export.hpp>

namespace headrace {

struct BatchOptions {
  std::uint64_t size = 1;  ///< The rows in a batch.
  /// Gives the rows in an order that depends only on `seed`, the epoch and the number of rows.
  bool shuffle = false;
  std::uint64_t seed = 0;

  /// Each rank takes its own part of the epoch, and all have equally many batches. For that, the
  /// last batches may be smaller than `size`, though never empty.
  std::uint64_t rank = 0;
  std::uint64_t ranks = 1;
  /// Gives only full batches, and leaves out the rows at the end of the epoch's order.
  bool drop_last = false;

  Device device{};
  /// What to cast each array to on the way. Empty, or one for each.
  std::vector<std::optional<DType>> dtypes{};
  /// The most bytes in batches that have not been handed out. It always allows two batches.
  std::uint64_t read_ahead = std::uint64_t{256} << 20;
  /// As in `ChunkOptions`: a batch may be dropped as soon as the work on it is queued there.
  std::optional<StreamView> stream{};
  /// As in `TransferOptions`.
  std::optional<Route> route{};
  std::optional<Cache> cache{};
  bool verify = true;
  Casting casting = Casting::checked;
};

/// The same rows of each array. It owns its memory, and may outlive its stream.
struct Batch {
  std::vector<std::uint64_t> rows{};  ///< Their numbers.
  std::vector<Buffer> memory{};       ///< For each array: dense, in C order and little-endian.
};

/// Where a stream is. It is the same on all ranks, and all that a checkpoint needs.
struct BatchPosition {
  std::uint64_t epoch = 0;
  std::uint64_t batch = 0;  ///< How many of the epoch's batches have been handed out.

  friend bool operator==(const BatchPosition&, const BatchPosition&) = default;
};

/// Reads ahead of its consumer. Its destructor cancels those reads. For one thread at a time. A
/// moved-from stream may only be assigned to or destroyed.
class HEADRACE_API BatchStream {
 public:
  BatchStream(BatchStream&& other) noexcept;
  BatchStream& operator=(BatchStream&& other) noexcept;
  ~BatchStream();

  /// The batches that this rank has in an epoch.
  [[nodiscard]] std::uint64_t size() const noexcept;

  /// Waits until the next batch is complete. Nothing at the end of the epoch. A batch that fails is
  /// never skipped: the next call fails too, or gives it. The error may come some batches early.
  [[nodiscard]] std::optional<Batch> next();

  [[nodiscard]] BatchPosition position() const noexcept;

  /// Starts an epoch, or resumes one. Throws `out_of_range` for a batch beyond `size`.
  void seek(BatchPosition position);

 private:
  friend BatchStream batches(std::span<const StoredArray>, const BatchOptions&);
  class HEADRACE_HIDDEN State;
  HEADRACE_HIDDEN explicit BatchStream(std::unique_ptr<State> state) noexcept;

  std::unique_ptr<State> state_;
};

/// Iterates over aligned batches of some arrays, from the start of epoch 0, on the first array's
/// engine. Throws `invalid_argument` if the arrays differ in length, or if without `drop_last` a
/// rank would have fewer rows than batches.
[[nodiscard]] HEADRACE_API BatchStream batches(std::span<const StoredArray> arrays,
                                               const BatchOptions& options);

}  // namespace headrace
