#pragma once

#include <memory>
#include <span>
#include <vector>

#include <headrace/counters.hpp>
#include <headrace/export.hpp>
#include <headrace/extent.hpp>
#include <headrace/options.hpp>
#include <headrace/report.hpp>
#include <headrace/transfer.hpp>

namespace headrace {

/// Runs transfers. It starts threads and pins memory on first need, and uses no CPU when idle.
/// Copies name the same engine, which stops when the last of them, and of its files and transfers,
/// is gone. It is thread-safe.
///
/// URLs have up to 32 threads of their own, depending on `staging_limit`, so a slow server does not
/// hold up a disk. After `fork`, the child can move host memory with the same engines and files.
/// GPU memory and the parent's transfers give errors there. At exit, reads are cancelled and writes
/// are finished, unless they make no progress for 10 seconds.
class HEADRACE_API Engine {
 public:
  /// Throws `invalid_argument` for options that cannot work.
  explicit Engine(EngineOptions options = {});

  /// Moves any number of extents, over any number of files, as one transfer. Their memory is all
  /// on one GPU or all on the host. The list is copied, and empty extents are skipped.
  ///
  /// Before any byte moves, these throw `out_of_range` for an extent that leaves its allocation or,
  /// in a read, its file, and `invalid_argument` for destinations that overlap. The borders of
  /// pageable memory are unknown, and so unchecked.
  // NOLINTBEGIN(modernize-use-nodiscard): the report is optional reading.
  Report read(std::span<const Extent> extents, const TransferOptions& options = {}) const;
  Report write(std::span<const ConstExtent> extents, const TransferOptions& options = {}) const;
  // NOLINTEND(modernize-use-nodiscard)
  Transfer read_async(std::span<const Extent> extents, const TransferOptions& options = {}) const;
  Transfer write_async(std::span<const ConstExtent> extents,
                       const TransferOptions& options = {}) const;

  /// The options in force, with `threads` worked out.
  [[nodiscard]] const EngineOptions& options() const noexcept;

  /// One entry for each route, device and direction that has been used.
  [[nodiscard]] std::vector<Counters> counters() const;

 private:
  friend detail::Access;
  class HEADRACE_HIDDEN State;
  HEADRACE_HIDDEN explicit Engine(std::shared_ptr<State> state) noexcept;

  std::shared_ptr<State> state_;
};

/// The engine of files that name none. It is made on first use from
/// `EngineOptions::from_environment`.
[[nodiscard]] HEADRACE_API const Engine& default_engine();

}  // namespace headrace
