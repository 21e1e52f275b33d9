#include "arrays/joined_source.hpp"

#include <algorithm>
#include <utility>

#include "base/size.hpp"
#include "storage/local/local_file.hpp"
#include "storage/local/page_cache.hpp"

namespace headrace::arrays {
namespace {

/// Up to here, a system call for each row costs less than faults on mappings.
constexpr std::size_t few_rows = 32;

}  // namespace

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

/// Takes rows of all files in one system call, and in the order of their memory, which the kernel
/// then pins as one run. Gives false if the files must read them, and so name any fault.
bool JoinedSource::copy_from_mappings(std::span<const FileSegment> segments) const {
  std::vector<const std::byte*> mappings;
  std::vector<storage::Segment> in_files;
  mappings.reserve(segments.size());
  in_files.reserve(segments.size());
  for (const auto& [file, segment] : segments) {
    const storage::LocalFile* const local = array().files()[file].source->local();
    if (local == nullptr) return false;
    const std::span pages = local->lasting_mapping();
    if (segment.end() > pages.size()) return false;
    mappings.push_back(pages.data());
    in_files.push_back(segment);
  }
  return storage::page_cache::copy_from_mappings(mappings, in_files) == 0;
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
  for (const FileSegment& each : stored) {
    if (!has_read_[each.file].load()) has_read_[each.file].store(true);
  }
  const bool is_many_and_short =
      !rows_.empty() && stored.size() > few_rows && array().row_bytes() < long_row;
  if (mode == storage::ReadMode::cached && is_many_and_short && copy_from_mappings(stored)) return;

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
    array().files()[file].source->read(of_file, mode, io);
  }
}

}  // namespace headrace::arrays
