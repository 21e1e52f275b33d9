#include "convert/new_folder.hpp"

#include <unistd.h>

#include <utility>

#include "base/system_error.hpp"
#include "storage/local/io.hpp"

namespace headrace::cli::convert {
namespace {

namespace fs = std::filesystem;

fs::path hidden_beside(const fs::path& target) {
  constexpr std::size_t longest = 200;  // The whole name must stay within 255 bytes.
  return target.parent_path() /
         (".headrace-convert-" + target.filename().native().substr(0, longest));
}

void require_success(std::error_code error, std::string_view operation, const fs::path& path) {
  if (error) throw base::system_error(error.value(), operation, path.native());
}

}  // namespace

NewFolder::NewFolder(fs::path target)
    : target_{std::move(target)}, hidden_{hidden_beside(target_)} {
  // The leftovers that are removed below must not be those of wherever a link leads.
  if (fs::is_symlink(hidden_.path())) {
    throw base::system_error(EEXIST, "make the folder", hidden_.path().native());
  }
  if (!hidden_.try_lock()) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "write",
                 .path = target_,
                 .cause = "another conversion is writing it",
                 .hint = "Wait for that one to end"}};
  }
  removes_hidden_.emplace([this] { ::rmdir(hidden_.path().c_str()); });
  for (const fs::path& left : fs::directory_iterator{hidden_.path()}) {
    if (left.filename().native().starts_with(".headrace-")) fs::remove_all(left);
  }
  content_ = fs::path{scratch_.emplace(hidden_.path(), Scratch::Kind::folder).path()} / "new";
}

fs::path NewFolder::place_of(const fs::path& entry) const {
  fs::path path = content_ / entry;
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  require_success(error, "make the folder", (target_ / entry).parent_path());
  return path;
}

void NewFolder::commit() const {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator{content_}) {
    if (entry.is_directory()) storage::sync_folder(entry.path());
  }
  storage::sync_folder(content_);
  std::error_code error;
  if (const fs::file_status empty = fs::status(target_, error); fs::is_directory(empty)) {
    fs::permissions(content_, empty.permissions());
  }
  // This fails if anything has come into the target meanwhile.
  fs::rename(content_, target_, error);
  require_success(error, "replace", target_);
  storage::sync_folder(target_.parent_path());
}

}  // namespace headrace::cli::convert
