#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <span>
#include <utility>

#include "storage/io_context.hpp"
#include "storage/local/blocks.hpp"
#include "storage/local/open_file.hpp"

namespace headrace::storage {

struct WriteMode {
  /// Whole blocks pass the page cache by. Partial ones never do: reading, changing and writing a
  /// block would undo another writer's part of it.
  bool is_direct = false;
  /// From this offset on, the file had no bytes before the transfer.
  std::uint64_t fresh_from = 0;
};

/// The ways to write a local file. As with reads, what a fast way cannot do is left to a plain
/// buffered call. Threads may share one.
class FileWriter {
 public:
  /// `new_entry_in` is the folder whose entry for the file may not be durable yet, if any.
  FileWriter(const OpenFile& file, std::filesystem::path new_entry_in)
      : file_{&file}, folder_{std::move(new_entry_in)} {}

  /// Throws `no_space` if a write up to `end` would pass `ulimit -f`, and so raise SIGXFSZ.
  void require_allowed(std::uint64_t end) const;

  /// Grows the file to `end`, and sets blocks aside for the `ranges`, so that threads can write
  /// them side by side. Throws `no_space`, with the file unchanged, if they clearly cannot fit.
  void reserve(std::span<const Range> ranges, std::uint64_t end) const;

  void write(std::span<const Segment> segments, WriteMode mode, IoContext& io);

  /// Makes all finished writes durable. Once it has failed it always fails, since the kernel
  /// reports a lost page only once.
  void sync();

 private:
  void write_direct(const Segment& segment, IoContext& io) const;
  void write_cached(const Segment& segment, std::uint64_t fresh_from);
  bool write_mapped(const Segment& segment);

  const OpenFile* file_;
  std::filesystem::path folder_;
  std::atomic<bool> is_folder_synced_{false};
  std::atomic<int> sync_error_{0};
  std::atomic<int> small_page_writes_{0};  // In a row.
};

/// Makes a folder's entries durable, as far as the folder can be opened and its system has a way.
void sync_folder(const std::filesystem::path& folder);

}  // namespace headrace::storage
