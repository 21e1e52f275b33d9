#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Test files, made and read back with no help from the library.
namespace support {

using Bytes = std::vector<std::byte>;

Bytes random_bytes(std::size_t size, std::uint64_t seed = 1);
Bytes contents_of(const std::filesystem::path& path);

/// Writes the file out and drops it from the page cache.
void make_cold(const std::filesystem::path& path);

/// The share of the file's pages that is cached, from 0 to 1.
double cached_share(const std::filesystem::path& path);

/// A new folder that is removed with all it holds. By default it is on the disk of the working
/// folder, since /tmp may live in memory.
class Folder {
 public:
  explicit Folder(const std::filesystem::path& parent = std::filesystem::current_path());
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

  // NOLINTBEGIN(modernize-use-nodiscard)
  std::filesystem::path write(std::string_view name, std::span<const std::byte> bytes) const;
  std::filesystem::path write(std::string_view name, std::string_view text) const;
  // NOLINTEND(modernize-use-nodiscard)

  /// Sorted.
  [[nodiscard]] std::vector<std::string> names() const;

  /// Whether files here can be cold.
  [[nodiscard]] bool is_on_disk() const;

 private:
  std::filesystem::path path_;
};

}  // namespace support
