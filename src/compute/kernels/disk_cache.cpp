#include "compute/kernels/disk_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include <fmt/core.h>

#include "base/crc.hpp"
#include "base/descriptor.hpp"
#include "base/text.hpp"
#include "platform/system_files.hpp"

namespace headrace::compute {
namespace {

namespace fs = std::filesystem;

/// Starts the name of each of the cache's files, so that pruning spares all others in the folder.
constexpr std::string_view prefix = "headrace-";

std::string digest(std::string_view text) {
  using base::crc::Polynomial;
  const auto bytes = std::as_bytes(std::span{text});
  return fmt::format("{:08x}{:08x}", base::crc::checksum(Polynomial::castagnoli, bytes),
                     base::crc::checksum(Polynomial::zip, bytes));
}

std::string name_for(std::string_view text, std::string_view extension) {
  return fmt::format("{}{}{}", prefix, digest(text), extension);
}

/// Touches the file too, since pruning removes the least recently used first.
std::string read(const fs::path& path) {
  ::utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  return platform::SystemFiles{}.read(path.native());
}

void append_part(std::string& record, std::string_view part) {
  record += fmt::format("{}\n{}", part.size(), part);
}

std::optional<std::string_view> take_part(std::string_view& record) {
  const std::size_t end = record.find('\n');
  const auto size = base::parse_integer<std::size_t>(record.substr(0, end));
  if (end == std::string_view::npos || !size || *size >= record.size() - end) return std::nullopt;
  const std::string_view part = record.substr(end + 1, *size);
  record.remove_prefix(end + 1 + *size);
  return part;
}

}  // namespace

DiskCache DiskCache::from_environment() {
  std::error_code error;
  if (const char* const chosen = std::getenv("HEADRACE_KERNEL_CACHE")) {
    return DiskCache{fs::absolute(chosen, error)};
  }
  for (const auto& [variable, below] : {std::pair{"XDG_CACHE_HOME", "headrace/kernels"},
                                        std::pair{"HOME", ".cache/headrace/kernels"}}) {
    const char* const home = std::getenv(variable);
    if (home != nullptr && *home == '/') return DiskCache{fs::path{home} / below};
  }
  return DiskCache{{}};
}

// A record is the digest of the rest, the whole key, and the parts. So neither damage nor two keys
// with one digest can give the wrong code.
std::optional<std::vector<std::string>> DiskCache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string text = read(folder_ / name_for(key, ".code"));
  std::string_view record = text;
  const auto stored = take_part(record);
  if (stored != digest(record) || take_part(record) != key) return std::nullopt;
  std::vector<std::string> parts;
  while (const auto part = take_part(record)) parts.emplace_back(*part);
  return parts;
}

void DiskCache::keep(std::string_view key, std::span<const std::string> parts) const {
  if (folder_.empty()) return;
  std::string rest;
  append_part(rest, key);
  for (const std::string& part : parts) append_part(rest, part);
  std::string record;
  append_part(record, digest(rest));
  if (write(folder_ / name_for(key, ".code"), record + rest)) prune();
}

std::optional<fs::path> DiskCache::file_with(std::string_view source) const {
  if (folder_.empty()) return std::nullopt;
  const fs::path path = folder_ / name_for(source, ".cu");
  return read(path) == source || write(path, source) ? std::optional{path} : std::nullopt;
}

bool DiskCache::write(const fs::path& path, std::string_view bytes) const {
  std::error_code error;
  fs::create_directories(folder_, error);
  std::string temporary = path.native() + ".XXXXXX";
  const base::Descriptor reserved{::mkostemp(temporary.data(), O_CLOEXEC)};
  if (!reserved) return false;
  const bool is_whole = (std::ofstream{temporary, std::ios::binary} << bytes << std::flush).good();
  if (is_whole && ::rename(temporary.c_str(), path.c_str()) == 0) return true;
  fs::remove(temporary, error);
  return false;
}

void DiskCache::prune() const {
  struct File {
    fs::file_time_type used;
    std::uint64_t size;
    fs::path path;
  };
  std::vector<File> files;
  std::error_code error;
  for (fs::directory_iterator at{folder_, error}; at != fs::directory_iterator{};
       at.increment(error)) {
    if (!at->path().filename().native().starts_with(prefix)) continue;
    const std::string extension = at->path().extension();
    if (extension != ".code" && extension != ".cu") continue;
    File file{.used = at->last_write_time(error), .size = at->file_size(error), .path = *at};
    if (!error) files.push_back(std::move(file));
  }
  std::ranges::sort(files, std::greater{}, &File::used);
  std::uint64_t total = 0;
  for (const File& file : files) {
    total += file.size;
    if (total > limit_) fs::remove(file.path, error);
  }
}

}  // namespace headrace::compute
