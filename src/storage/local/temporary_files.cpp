#include "storage/local/temporary_files.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <string_view>

#include <fmt/core.h>

#include "base/per_process.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "platform/system_files.hpp"
#include "storage/local/open_file.hpp"

namespace headrace::storage {
namespace {

constexpr std::string_view temporary_prefix = ".headrace-";
constexpr std::string_view temporary_suffix = ".tmp";
constexpr std::size_t temporary_digits = 16;  // Half for the machine, and half at random.

/// The start of all names from this machine. Its containers share both boot ID and locks.
const std::string& own_prefix() {
  static const auto* const prefix = new base::Lazy<std::string>;
  return prefix->get([] {
    const std::string boot = platform::SystemFiles{}.read("/proc/sys/kernel/random/boot_id");
    const auto machine = boot.empty() ? std::random_device{}() : std::hash<std::string>{}(boot);
    return fmt::format("{}{:08x}", temporary_prefix, static_cast<std::uint32_t>(machine));
  });
}

/// The name of the file whose lock covers this one. Empty unless `name` is a temporary file's.
std::string lock_name_of(std::string_view name) {
  if (!name.starts_with(temporary_prefix) || !name.ends_with(temporary_suffix)) return {};
  constexpr std::size_t stem_size = temporary_prefix.size() + temporary_digits;
  if (name.find_first_not_of("0123456789abcdef", temporary_prefix.size()) != stem_size) return {};
  const std::string_view number =
      name.substr(stem_size, name.size() - temporary_suffix.size() - stem_size);
  if (!number.empty() && !(number[0] == '-' && base::parse_integer<std::size_t>(number.substr(1))))
    return {};
  return fmt::format("{}{}", name.substr(0, stem_size), temporary_suffix);
}

/// Gives 0 or the errno. The lock is on a byte that no file reaches, since ranks that write one
/// file together lock their parts of it.
int lock_last_byte(const LockDescriptor& file, short type) {
  struct flock byte{};
  byte.l_type = type;
  byte.l_whence = SEEK_SET;
  byte.l_start = std::numeric_limits<off_t>::max() - 1;
  byte.l_len = 1;
  return base::uninterrupted([&] { return ::fcntl(file.get(), F_OFD_SETLK, &byte); }) == 0 ? 0
                                                                                           : errno;
}

bool is_held_by_another(int lock_error) { return lock_error == EAGAIN || lock_error == EACCES; }

void remove_if_left(const std::filesystem::path& path, const std::filesystem::path& lock_file) {
  using Clock = std::chrono::system_clock;
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return;
  LockDescriptor file;
  constexpr int flags = O_RDONLY | O_NOFOLLOW | O_NONBLOCK;
  // A group's lock file may have been removed as a leftover before the rest of the group.
  if (!file.open(lock_file, flags) && (errno != ENOENT || !file.open(path, flags))) return;
  const int lock_error = lock_last_byte(file, F_RDLCK);
  if (is_held_by_another(lock_error)) return;

  const bool would_see_lock =
      lock_error == 0 && (file_system_of(file.get()) != FileSystem::other ||
                          path.filename().native().starts_with(own_prefix()));
  const bool is_stale = status.st_mtime < Clock::to_time_t(Clock::now() - std::chrono::days{1});
  if (would_see_lock || is_stale) ::unlink(path.c_str());
}

/// Spreads the cost of searching a large folder over the calls for it. Threads may share one.
class SearchSchedule {
 public:
  [[nodiscard]] bool is_due(const std::filesystem::path& folder) {
    const std::scoped_lock lock{mutex_};
    const auto entry = calls_to_skip_.find(folder);
    if (entry == calls_to_skip_.end()) return true;
    if (--entry->second == 0) calls_to_skip_.erase(entry);
    return false;
  }

  void record(const std::filesystem::path& folder, std::size_t entries) {
    if (entries < small_folder) return;
    const std::scoped_lock lock{mutex_};
    calls_to_skip_[folder] = entries / entries_per_call;
  }

 private:
  static constexpr std::size_t small_folder = 256;
  static constexpr std::size_t entries_per_call = 16;

  std::mutex mutex_;
  std::map<std::filesystem::path, std::size_t> calls_to_skip_;
};

}  // namespace

std::filesystem::path temporary_name_in(const std::filesystem::path& folder) {
  return folder / fmt::format("{}{:08x}{}", own_prefix(), std::random_device{}(), temporary_suffix);
}

std::filesystem::path name_locked_by(const std::filesystem::path& lock_file, std::size_t number) {
  return lock_file.parent_path() /
         fmt::format("{}-{}{}", lock_file.stem().native(), number, temporary_suffix);
}

bool mark_in_use(const LockDescriptor& file) {
  return !is_held_by_another(lock_last_byte(file, F_WRLCK));
}

void remove_leftovers(const std::filesystem::path& folder) {
  static auto* const schedule = new base::PerProcess<SearchSchedule>;
  if (!schedule->get().is_due(folder)) return;
  // Not std::filesystem, which would build a path for each entry.
  const auto close = [](DIR* stream) { ::closedir(stream); };
  const std::unique_ptr<DIR, decltype(close)> entries{::opendir(folder.c_str()), close};
  if (!entries) return;
  std::size_t count = 0;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream.
  for (; const dirent* const entry = ::readdir(entries.get()); ++count) {
    const std::string lock_name = lock_name_of(entry->d_name);
    if (!lock_name.empty()) remove_if_left(folder / entry->d_name, folder / lock_name);
  }
  schedule->get().record(folder, count);
}

}  // namespace headrace::storage
