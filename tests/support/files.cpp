#include "support/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <random>
#include <stdexcept>

namespace support {

namespace fs = std::filesystem;

Bytes random_bytes(std::size_t size, std::uint64_t seed) {
  std::mt19937_64 random{seed};
  Bytes bytes(size);
  for (std::size_t at = 0; at < size; at += sizeof(std::uint64_t)) {
    const std::uint64_t word = random();
    std::memcpy(&bytes[at], &word, std::min(sizeof word, size - at));
  }
  return bytes;
}

Bytes contents_of(const fs::path& path) {
  Bytes bytes(fs::file_size(path));
  std::ifstream{path}.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
  return bytes;
}

void make_cold(const fs::path& path) {
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  ::sync_file_range(
      file, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
  ::posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
  ::close(file);
}

double cached_share(const fs::path& path) {
  const std::size_t size = fs::file_size(path);
  const auto page = static_cast<std::size_t>(::getpagesize());
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  void* const view = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0);
  std::vector<unsigned char> pages((size + page - 1) / page);
  ::mincore(view, size, pages.data());
  ::munmap(view, size);
  ::close(file);
  const auto cached =
      std::ranges::count_if(pages, [](unsigned flags) { return (flags & 1U) != 0; });
  return static_cast<double>(cached) / static_cast<double>(pages.size());
}

Folder::Folder(const fs::path& parent) {
  std::string name = parent / "headrace-test-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) throw std::runtime_error{"cannot make " + name};
  path_ = name;
}

Folder::~Folder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path Folder::write(std::string_view name, std::span<const std::byte> bytes) const {
  return write(name, {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

fs::path Folder::write(std::string_view name, std::string_view text) const {
  fs::path path = path_ / name;
  fs::create_directories(path.parent_path());
  if (!(std::ofstream{path} << text << std::flush))
    throw std::runtime_error{"cannot write a test file"};
  return path;
}

std::vector<std::string> Folder::names() const {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator{path_}) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

bool Folder::is_on_disk() const {
  const fs::path path = write("is-on-disk", random_bytes(65536));
  make_cold(path);
  const bool is_cold = cached_share(path) == 0;
  fs::remove(path);
  return is_cold;
}

}  // namespace support
