#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <headrace/counters.hpp>
#include <headrace/error.hpp>
#include <headrace/file.hpp>
#include <headrace/matmul.hpp>

#include "compute/matmul/schedule.hpp"
#include "cuda/peers.hpp"
#include "storage/source.hpp"
#include "tensors/load/running_checksum.hpp"

namespace headrace::compute::matmul {

/// An input or the result of a matmul: a file or memory, whose patches the engine moves.
struct StoredMatrix {
  std::string name{};  ///< For messages: a quoted path, or what the caller calls it.
  DType dtype{};
  Shape shape{};
  std::uint64_t bytes = 0;
  bool is_fortran_order = false;
  bool is_big_endian = false;
  /// Null unless there is a stored checksum to check. Copies share it.
  std::shared_ptr<tensors::RunningChecksum> checksum{};

  std::shared_ptr<storage::Source> source{};
  storage::Version version{};                     ///< Of an input, when its header was read.
  std::vector<storage::Identity> joined_files{};  ///< Those that `source` puts together.
  std::uint64_t offset = 0;
  std::span<std::byte> memory{};  ///< Empty for a file.
  Device device{};                ///< Whose memory that is.
  Device user{};                  ///< The GPU that knows the memory, if any does.

  [[nodiscard]] bool is_file() const noexcept { return !source->traits().is_memory; }

  /// The length of a row in C order, or of a column in Fortran order.
  [[nodiscard]] std::uint64_t line_length() const noexcept;

  /// Whether arithmetic on `where`, in `type`, can use it as it lies.
  [[nodiscard]] bool is_usable_in_place(Device where, DType type) const noexcept;

  /// Reads a patch densely into `destination`, as `type`. With `options.verify` it counts towards
  /// the checksum, so that must be set for only one read of each element.
  [[nodiscard]] Transfer start_read(const Patch& patch, std::byte* destination, DType type,
                                    const TransferOptions& options, const Engine& engine) const;

  /// Writes a dense patch from `origin`. The caller must do nothing but wait for it.
  [[nodiscard]] Transfer start_write(const Patch& patch, std::byte* origin,
                                     const TransferOptions& options, const Engine& engine) const;
};

/// These throw for anything but a matrix or vector of a floating type. Errors call memory `name`.
[[nodiscard]] StoredMatrix open_input(const MatmulInput& input, const char* name);
[[nodiscard]] StoredMatrix in_memory(const Matrix& matrix, const char* name);

/// Throws if the output shares bytes with the input, even through a mapping of a file.
void require_apart(const StoredMatrix& output, const StoredMatrix& input);

/// Throws if the path is an input's, is named for another format, or has a file that a result must
/// not replace: any but a `.npy` or an empty one.
void require_usable_output(const std::filesystem::path& output, const StoredMatrix& a,
                           const StoredMatrix& b);

/// Makes a bfloat16 product float32, and notes that in the report.
void widen_for_npy(TensorInfo& product, Report& report);

/// Gives an empty file a `.npy` header and room for the elements, which read as zeros.
[[nodiscard]] StoredMatrix start_npy(const File& file, const TensorInfo& result);

[[nodiscard]] Error refusal(std::string cause, std::string hint,
                            ErrorCode code = ErrorCode::invalid_argument);

/// Moves patches between a GPU's tiles and an array on that GPU or a peer, which the engine would
/// send through the host.
class GpuCopy {
 public:
  /// For tiles of `type` on `device`. The matrix must outlive it.
  GpuCopy(const StoredMatrix& matrix, Device device, DType type);

  [[nodiscard]] bool is_possible() const noexcept { return stream_.has_value(); }

  /// Why an array on another GPU cannot be copied directly.
  [[nodiscard]] const std::optional<std::string>& note() const noexcept { return note_; }

  /// The patch is dense in `tile`. When it returns or throws, the copies have ended.
  [[nodiscard]] Report move(Direction direction, const Patch& patch, std::byte* tile) const;

 private:
  const StoredMatrix* matrix_;
  cuda::Crossing crossing_ = cuda::Crossing::relayed;
  std::optional<Stream> stream_;
  std::optional<std::string> note_;
};

}  // namespace headrace::compute::matmul
