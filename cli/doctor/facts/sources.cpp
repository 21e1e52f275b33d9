#include "doctor/facts/sources.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>

#include "base/descriptor.hpp"
#include "base/size.hpp"
#include "base/system_error.hpp"
#include "doctor/text.hpp"

namespace headrace::cli::doctor {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t largest_file = 64 * base::mib;  // /proc/kallsyms has some 20.
constexpr int most_symbolic_links = 40;

void push_reversed(Names& stack, std::string_view path) {
  const auto names = base::split(path, '/');
  stack.insert(stack.end(), names.rbegin(), names.rend());
}

/// A target that means the same wherever the tree is unpacked.
std::string relative_target(const std::string& folder, const fs::path& target) {
  if (target.is_relative()) return target.native();
  return target.lexically_relative(folder + "/").native();
}

}  // namespace

std::optional<std::string> read_regular(const std::string& path, std::size_t limit) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  const base::Descriptor file{::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  if (!file) return std::nullopt;
  if (std::cmp_greater(status.st_size, limit)) {
    ::lseek(file.get(), -static_cast<off_t>(limit), SEEK_END);
  }
  std::string text;
  std::array<char, 16 * base::kib> part{};
  while (text.size() < limit) {
    const ssize_t count =
        base::uninterrupted([&] { return ::read(file.get(), part.data(), part.size()); });
    if (count < 0) return std::nullopt;
    if (count == 0) break;
    text.append(part.data(), static_cast<std::size_t>(count));
  }
  return text;
}

std::optional<std::string> MachineFiles::resolve(std::string_view path) {
  Names ahead;
  push_reversed(ahead, path);
  std::string here;
  for (int links = 0; !ahead.empty();) {
    const std::string name = std::move(ahead.back());
    ahead.pop_back();
    if (name == "..") here.erase(std::min(here.rfind('/'), here.size()));
    if (name == "." || name == "..") continue;
    std::string next = here + "/" + name;
    struct stat status{};
    if (::lstat((root_ + next).c_str(), &status) != 0) return std::nullopt;
    // A bundle keeps /proc/self as a folder, since the process id means nothing there.
    const bool is_self = root_.empty() && next == "/proc/self";
    if (!S_ISLNK(status.st_mode) || is_self) {
      const bool is_folder = S_ISDIR(status.st_mode) || is_self;
      seen_.try_emplace(
          next, SnapshotEntry{is_folder ? SnapshotEntry::Kind::folder : SnapshotEntry::Kind::file});
      here = std::move(next);
      continue;
    }
    std::error_code error;
    const fs::path target = fs::read_symlink(root_ + next, error);
    if (error || ++links > most_symbolic_links) return std::nullopt;
    seen_.try_emplace(next,
                      SnapshotEntry{SnapshotEntry::Kind::link, relative_target(here, target)});
    if (target.is_absolute()) here.clear();
    push_reversed(ahead, target.native());
  }
  return here.empty() ? "/" : here;
}

Names MachineFiles::list(std::string_view folder, std::string_view prefix) {
  Names names;
  const auto real = resolve(folder);
  if (!real) return names;
  std::error_code error;
  for (fs::directory_iterator entry{root_ + *real, error}; !error && entry != end(entry);
       entry.increment(error)) {
    std::string name = entry->path().filename().native();
    if (name.starts_with(prefix) && exists(*real + "/" + name)) names.push_back(std::move(name));
  }
  std::ranges::sort(names);
  return names;
}

std::optional<std::string> MachineFiles::read(std::string_view path, Excerpt excerpt) {
  const auto real = resolve(path);
  if (!real) return std::nullopt;
  auto text = read_regular(root_ + *real, largest_file);
  // The kernel's files are text, so one with a null byte is garbled.
  if (!text || contains(*text, {"\0", 1})) {
    if (const auto entry = seen_.find(*real);
        entry != seen_.end() && entry->second.kind == SnapshotEntry::Kind::file) {
      seen_.erase(entry);
    }
    return std::nullopt;
  }
  if (excerpt != nullptr) text = excerpt(*text);
  seen_[*real] = {SnapshotEntry::Kind::file, *text};
  return text;
}

std::optional<std::string> MachineFiles::peek(std::string_view path, std::size_t limit) const {
  const auto real = MachineFiles{root_}.resolve(path);
  return real ? read_regular(root_ + *real, limit) : std::nullopt;
}

std::string MachineFiles::line(std::string_view path) {
  const std::string text = read(path).value_or("");
  return std::string{base::trim(std::string_view{text}.substr(0, text.find('\n')))};
}

void Observations::add_lines(std::string_view text) {
  for (std::string_view line : base::split(text.substr(0, text.rfind('\n') + 1), '\n')) {
    if (line.ends_with('\r')) line.remove_suffix(1);
    const std::size_t equals = line.find('=');
    if (equals == std::string_view::npos) continue;
    values[std::string{line.substr(0, equals)}] = unescape(line.substr(equals + 1));
  }
}

std::string Observations::line(std::string_view key, std::string_view value) {
  return std::string{key} + "=" + escape(value, {"\r\n\0", 3}) + "\n";
}

std::string Observations::text(std::string_view key) const {
  const auto found = values.find(key);
  return found == values.end() ? "" : found->second;
}

std::optional<bool> Observations::flag(std::string_view key) const {
  const auto value = number<int>(key);
  return value ? std::optional{*value != 0} : std::nullopt;
}

}  // namespace headrace::cli::doctor
