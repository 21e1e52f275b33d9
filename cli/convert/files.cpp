#include "convert/files.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include <headrace/buffer.hpp>
#include <headrace/file.hpp>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/url.hpp"
#include "convert/comparison.hpp"
#include "storage/remote/hub.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/save/batch.hpp"

namespace headrace::cli::convert {
namespace {

namespace fs = std::filesystem;

/// Host memory needs no route, whatever the environment forces.
const TransferOptions to_host{.route = Route::automatic};

std::set<std::string> all_names(const fs::path& folder) {
  std::error_code error;
  std::set<std::string> names;
  for (fs::directory_iterator entry{folder, error}; !error && entry != end(entry);
       entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  if (error) throw base::system_error(error.value(), "list", folder.native());
  return names;
}

class FolderWalk {
 public:
  FolderWalk(fs::path root, fs::path excluded, RecordFolders records)
      : excluded_{std::move(excluded)}, records_{records}, list_{.root = std::move(root)} {}

  [[nodiscard]] FileList run() && {
    walk({});
    return std::move(list_);
  }

 private:
  void walk(const fs::path& folder) {
    const std::set<std::string> names = all_names(list_.root / folder);
    if (names.empty()) list_.empty_folders.push_back(folder);
    ancestors_.push_back(fs::canonical(list_.root / folder));
    for (const std::string& name : names) visit(folder, name);
    ancestors_.pop_back();
  }

  void visit(const fs::path& folder, const std::string& name) {
    const fs::path entry = folder / name;
    const fs::path path = list_.root / entry;
    std::error_code error;
    if (name.starts_with(".headrace-") || fs::equivalent(path, excluded_, error)) return;
    if (records_ == RecordFolders::leave_out && (name == ".git" || name == ".cache")) {
      return list_.left_out.push_back(entry);
    }
    const fs::file_status status = fs::status(path, error);
    if (fs::is_directory(status) && !leads_back(fs::canonical(path))) return walk(entry);
    if (fs::is_regular_file(status) || (error && error.value() != ELOOP)) {
      return list_.files.push_back({entry, path});
    }
    list_.left_out.push_back(entry);
  }

  [[nodiscard]] bool leads_back(const fs::path& folder) const {
    return std::ranges::any_of(ancestors_, [&](auto& above) { return lies_in(above, folder); });
  }

  fs::path excluded_;
  RecordFolders records_;
  FileList list_;
  std::vector<fs::path> ancestors_;  // The folders that the walk is in.
};

std::optional<FileList> list_on_hub(storage::remote::HubPath place, RecordFolders records) {
  const auto commit = list_commit(place);
  if (!commit) {
    auto cached = list_folder(require_cached(place), {}, records);
    if (cached) cached->caveat = "the Hub was not asked, so only the files in the cache were taken";
    return cached;
  }
  if (std::ranges::count(commit->files, place.path) > 0) return std::nullopt;
  place.revision = commit->hash;
  FileList list{.root = place.text()};
  const std::string folder = place.path.empty() ? "" : place.path + '/';
  for (const std::string& file : commit->files) {
    if (!file.starts_with(folder)) continue;
    const fs::path entry = file.substr(folder.size());
    if (!entry.has_filename() || entry.is_absolute() || file.find('\0') != std::string::npos ||
        std::ranges::count(entry, "..") > 0) {
      throw tensors::format_error(list.root.native(),
                                  "the Hub lists a file outside it: " + base::quote(file),
                                  "Check HF_ENDPOINT, and any proxy");
    }
    place.path = file;
    list.files.push_back({entry, locate_hub_file(place)});
  }
  return list;
}

std::string file_name_of(const fs::path& location) {
  const auto url = base::parse_url(location.native());
  if (!url) return location.filename();
  const std::string name = fs::path{url->path}.filename();
  return url->is_s3() ? name : base::percent_decode(name);
}

/// Fills `memory` as far as the file reaches, which had `size` bytes.
std::span<const std::byte> read_part(const File& file, std::uint64_t size, std::uint64_t offset,
                                     Buffer& memory) {
  const std::span part = memory.span().first(std::min(memory.size(), size - offset));
  if (file.read(part, offset, to_host).bytes == part.size()) return part;
  throw Error{{.code = ErrorCode::file_changed,
               .operation = "read",
               .path = base::without_secrets(file.path().native()),
               .cause = "the file shrank meanwhile",
               .hint = "Try again when nothing is writing to it"}};
}

Buffer buffer_for(std::uint64_t size) {
  return Buffer{std::min(size, tensors::batch_bytes), Device::host()};
}

}  // namespace

std::optional<FileList> list_folder(const fs::path& path, const fs::path& excluded,
                                    RecordFolders records) {
  if (base::is_hub_url(path.native())) {
    return open_first_meaning(storage::remote::parse_hub_url(path.native()),
                              [&](const auto& place) { return list_on_hub(place, records); });
  }
  if (std::error_code ignored; !fs::is_directory(path, ignored)) return std::nullopt;
  const std::optional<fs::path> snapshot = tensors::main_snapshot(path);
  FileList list = FolderWalk{snapshot.value_or(path), excluded, records}.run();
  if (snapshot) list.caveat = "of this cached repository, only the main branch was taken";
  return list;
}

FileList list_model(const fs::path& path) {
  const auto [files, head] = tensors::find_model(path);
  const fs::path& location = files.front();
  FileList list{.files = {{file_name_of(location), location}}};
  const auto url = base::parse_url(location.native());
  if (head.format() == nullptr) {
    for (const std::string& shard : head.as_index().shards) {
      list.files.push_back(
          {shard, url ? fs::path{url->beside(shard).text()} : location.parent_path() / shard});
    }
  }
  if (url && file_name_of(path) != list.files.front().entry) {
    list.caveat = "a server's folder cannot be listed, so only the weights were taken";
  }
  return list;
}

void require_present(const InputFile& file) {
  if (base::is_url(file.location.native())) return;
  if (std::error_code error; !fs::exists(fs::status(file.location, error))) {
    throw base::system_error(error.value(), "follow the link", file.location.native());
  }
}

void copy_content(const fs::path& location, const fs::path& path) {
  const File source{location};
  const File copy{path, Mode::replace};
  const std::uint64_t size = source.size();
  Buffer memory = buffer_for(size);
  for (std::uint64_t offset = 0; offset < size; offset += memory.size()) {
    copy.write(read_part(source, size, offset, memory), offset, to_host);
  }
  copy.commit();
}

void copy_permissions(const fs::path& location, const fs::path& path) {
  if (base::is_url(location.native())) return;
  std::error_code ignored;  // Some file systems have no permissions.
  fs::permissions(path, fs::status(location).permissions() & fs::perms::all, ignored);
}

bool have_same_content(const fs::path& location, const fs::path& path) {
  std::error_code ignored;
  if (fs::equivalent(location, path, ignored)) return true;
  if (!base::is_url(path.native()) && !fs::is_regular_file(path, ignored)) return false;
  const File one{location};
  const File other{path};
  const std::uint64_t size = one.size();
  if (size != other.size()) return false;
  Buffer first = buffer_for(size);
  Buffer second = buffer_for(size);
  for (std::uint64_t offset = 0; offset < size; offset += first.size()) {
    if (!have_same_bytes(read_part(one, size, offset, first),
                         read_part(other, size, offset, second))) {
      return false;
    }
  }
  return true;
}

Error mismatch_error(const fs::path& target, const std::string& what) {
  return Error{{.code = ErrorCode::bad_checksum,
                .operation = "write",
                .path = target,
                .cause = what + " was read back, and differs from the input's",
                .hint = "Keep the input. Unless it changed meanwhile, test the drive with "
                        "`headrace verify --raw`"}};
}

bool lies_in(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

}  // namespace headrace::cli::convert
