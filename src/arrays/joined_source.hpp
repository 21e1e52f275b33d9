#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "arrays/assembled_source.hpp"

namespace headrace::arrays {

/// Whole rows of an array that `has_dense_rows`. A task of the engine has one source, so only this
/// lets rows from many files share one.
class JoinedSource final : public AssembledSource {
 public:
  /// From here on, a row is worth a system call, or if it is cold a request of GPUDirect Storage
  /// and a DMA, of its own.
  static constexpr std::uint64_t long_row = 64 * base::kib;

  /// The rows of the list, or with an empty list all. They have one or more bytes.
  JoinedSource(SharedFiles array, std::vector<std::uint64_t> rows);

  /// Throws `file_changed` if a file that has been read has changed since the array was opened.
  /// The engine asks after its last task, so each file is checked once, and not by the caller.
  [[nodiscard]] storage::Version version() const override;
  [[nodiscard]] bool is_cached(std::span<const storage::Segment> segments) const override;
  void read(std::span<const storage::Segment> segments, storage::ReadMode mode,
            storage::IoContext& io) const override;

 private:
  struct FileSegment {
    std::size_t file;
    storage::Segment segment;
  };

  /// Where the start of a segment is stored, as far as that is one run of a file.
  [[nodiscard]] FileSegment locate(const storage::Segment& segment) const;
  [[nodiscard]] bool copy_from_mappings(std::span<const FileSegment> segments) const;
  void announce(std::span<const FileSegment> segments) const;

  std::vector<std::uint64_t> rows_;
  mutable std::vector<std::atomic<bool>> has_read_;  // By file.
};

}  // namespace headrace::arrays
