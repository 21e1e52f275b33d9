#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <headrace/counters.hpp>
#include <headrace/device.hpp>
#include <headrace/stream.hpp>

#include "cuda/context.hpp"
#include "cuda/kernels.hpp"
#include "transfer/gds/gate.hpp"
#include "transfer/plan/extents.hpp"
#include "transfer/request/request.hpp"
#include "transfer/run/staging.hpp"

// How each route of a GPU takes a task across PCIe.
namespace headrace::transfer {

/// Queues DMA between rows in GPU memory and pinned memory where they lie back to back, in as few
/// copies as their places allow. A read goes to the GPU.
class StagedCopies {
 public:
  StagedCopies(Direction direction, StreamView stream) noexcept
      : direction_{direction}, stream_{stream} {}

  /// What is added between two flushes must be in one allocation of pinned memory.
  void add(std::span<const Piece> pieces, std::byte* staging);
  void flush();

 private:
  void add_run(const Piece& run, std::byte* staging);

  Direction direction_;
  StreamView stream_;
  Piece run_;  // Dense in memory, and not yet queued.
  std::byte* staging_ = nullptr;
};

/// The `staged` route's crossing of PCIe, for one task.
void copy_staged(Direction direction, std::span<const Piece> pieces, std::byte* staging,
                 StreamView stream);

/// Whether the pieces make one run of memory, which needs no kernel.
[[nodiscard]] bool is_one_run_of_memory(std::span<const Piece> pieces) noexcept;

/// The `packed` route's crossing of PCIe for rows that lie apart in GPU memory: one DMA through
/// the worker's scratch, and a kernel. The mapped `arguments` must be left alone until that has
/// run.
void copy_packed(Direction direction, std::span<const Piece> pieces, std::byte* staging,
                 std::span<std::byte> arguments, WorkerStream& worker);

/// The `pinned` route's crossing of PCIe, for a read from pages that its files keep pinned.
void copy_from_pinned_pages(const SourceSet& sources, std::span<const Piece> pieces,
                            StreamView stream);

/// Moves the whole blocks of a task through cuFile, and gives the edges that are left. cuFile
/// would send those through host memory unannounced, and its writes of partial blocks can race. The
/// worker's stream and the arguments are free again when it returns.
[[nodiscard]] std::vector<Piece> move_by_cufile(const CuFilePath& path, const Request& request,
                                                std::span<const Piece> pieces,
                                                std::span<std::byte> arguments,
                                                WorkerStream& worker);

}  // namespace headrace::transfer
