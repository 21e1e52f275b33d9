#include "arrays/joined_source.hpp"

#include <algorithm>
#include <utility>

#include "base/size.hpp"
#include "storage/local/local_file.hpp"
#include "storage/local/page_cache.hpp"

namespace headrace::arrays {

JoinedSource::JoinedSource(SharedFiles files, std::vector<std::uint64_t> rows)
    : AssembledSource{std::move(files)},
      rows_{std::move(rows)},
      has_read_(array().files().size()) {}

storage::Version JoinedSource::version() const {
  for (std::size_t file = 0; file < has_read_.size(); ++file) {
    if (has_read_[file].load()) array().files()[file].require_unchanged();
  }
  return {.size = (rows_.empty() ? array().rows() : rows_.size()) * array().row_bytes()};
}

JoinedSource::FileSegment JoinedSource::locate(const storage::Segment& segment) const {
  const std::uint64_t row_bytes = array().row_bytes();
  const std::uint64_t position = segment.offset / row_bytes;
  const std::uint64_t within = segment.offset % row_bytes;
  const std::uint64_t row = rows_.empty() ? position : rows_[position];
  const std::size_t file = array().file_of(row);
  const auto& [info, encoding] = array().files()[file].tensor;
  const bool has_windows = !encoding.strides.empty();
  const std::uint64_t stride =
      has_windows ? encoding.strides.front() * bits_of(info.dtype) / 8 : row_bytes;
  const std::uint64_t rows = rows_.empty() && !has_windows ? array().start_of(file + 1) - row : 1;
  return {file,
          {.offset = info.offset + ((row - array().start_of(file)) * stride) + within,
           .memory = segment.memory,
           .length = std::min(segment.length, (rows * row_bytes) - within)}};
}

bool JoinedSource::is_cached(std::span<const storage::Segment> segments) const {
  constexpr std::size_t samples = 8;
  for (std::size_t i = 0; i < samples; ++i) {
    const storage::Segment& segment = segments[segments.size() * i / samples];
    const FileSegment sample =
        locate({.offset = segment.offset + (segment.length * i / samples), .length = 1});
    if (!array().files()[sample.file].source->is_cached({&sample.segment, 1})) return false;
  }
  return true;
}

/// A file keeps only its own few reads in flight, which would leave the disk's queue shallow.
void JoinedSource::announce(std::span<const FileSegment> segments) const {
  for (const auto& [file, segment] : segments) {
    const storage::LocalFile* const local = array().files()[file].source->local();
    if (local == nullptr || segment.length >= base::mib) continue;
    storage::page_cache::prefetch(*local->open(), {segment.offset, segment.length});
  }
}

void JoinedSource::read(std::span<const storage::Segment> segments, storage::ReadMode mode,
                        storage::IoContext& io) const {
  std::vector<FileSegment> stored;
  for (storage::Segment rest : segments) {
    while (rest.length > 0) rest = rest.after(stored.emplace_back(locate(rest)).segment.length);
  }
  std::ranges::sort(stored, {}, [](const FileSegment& each) {
    return std::pair{each.file, each.segment.offset};
  });
  if (mode == storage::ReadMode::fill_cache && !stored.empty() &&
      stored.front().file != stored.back().file) {
    announce(stored);
  }
  std::vector<storage::Segment> of_file;
  for (auto next = stored.begin(); next != stored.end(); of_file.clear()) {
    const std::size_t file = next->file;
    for (; next != stored.end() && next->file == file; ++next) of_file.push_back(next->segment);
    if (!has_read_[file].load()) has_read_[file].store(true);
    array().files()[file].source->read(of_file, mode, io);
  }
}

}  // namespace headrace::arrays
