#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <span>

#include "storage/io_context.hpp"
#include "storage/local/blocks.hpp"
#include "storage/local/open_file.hpp"

// Reads and writes of a local file, as `Source` describes them. What a fast method cannot do is
// left to a plain buffered call, which either finishes the job or names the true cause.
namespace headrace::storage {

[[nodiscard]] bool is_cached(const OpenFile& file, std::span<const Segment> segments);

void read(const OpenFile& file, std::span<const Segment> segments, ReadMode mode, IoContext& io);

/// Throws `no_space` if a write up to `end` would exceed `ulimit -f`, and so raise SIGXFSZ.
void require_within_size_limit(const std::string& path, std::uint64_t end);

void reserve(const OpenFile& file, std::span<const Range> ranges, std::uint64_t end);

/// `small_page_writes` counts the file's consecutive mapped writes that got no huge pages. After a
/// few, mapping is given up.
void write(const OpenFile& file, std::span<const Segment> segments, WriteMode mode, IoContext& io,
           std::atomic<int>& small_page_writes);

/// Makes a folder's entries durable, if the folder can be opened and its file system supports that.
void sync_folder(const std::filesystem::path& folder);

}  // namespace headrace::storage
