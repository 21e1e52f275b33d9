#include "storage/local/replacement.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <tuple>
#include <utility>

#include "base/per_process.hpp"
#include "base/system_error.hpp"
#include "storage/local/io.hpp"
#include "storage/local/open_file.hpp"
#include "storage/local/temporary_files.hpp"

namespace headrace::storage {
namespace {

constexpr mode_t owner_only = S_IRUSR | S_IWUSR;

/// Absolute, so that a change of the working folder cannot move the target.
std::filesystem::path checked_target(const std::filesystem::path& path) {
  refuse_irregular(path.native());
  std::error_code error;
  auto target = std::filesystem::absolute(path, error);
  if (error || !target.has_filename()) throw base::system_error(ENOENT, "replace", path.native());
  // What the final rename would refuse is better refused before the file is written.
  struct stat status{};
  if (::lstat(target.c_str(), &status) != 0 && errno != ENOENT) {
    throw base::system_error(errno, "replace", path.native());
  }
  return target;
}

bool link_as(const base::Descriptor& file, const std::filesystem::path& name) {
  return ::linkat(AT_FDCWD, file.proc_path().c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) ==
         0;
}

}  // namespace

Replacement::Replacement(const std::filesystem::path& target)
    : target_{checked_target(target)}, creator_{::getpid()} {}

Replacement::~Replacement() {
  if (creator_ == ::getpid()) remove_name();
}

void Replacement::check(bool has_succeeded) const {
  if (!has_succeeded) throw base::system_error(errno, "replace", target_.native());
}

void Replacement::remove_name() noexcept {
  // NFS renames a file that is removed while open, so the file is closed first.
  in_use_.close();
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
  temporary_.clear();
}

base::Descriptor Replacement::create() {
  remove_leftovers(folder());
  permissions_ = Permissions::of(target_);
  base::Descriptor file{::open(folder().c_str(), O_RDWR | O_CLOEXEC | O_TMPFILE, DEFFILEMODE)};
  if (file) {
    if (!permissions_) permissions_ = Permissions::of(file.proc_path());
    ::fchmod(file.get(), owner_only);
    return file;
  }
  if (!permissions_) {
    // Only a new file shows what the umask and the folder give. Others may open that one while it
    // has those permissions, and read it ever after, so the data goes into another.
    file = create_named(DEFFILEMODE);
    permissions_ = Permissions::of(temporary_);
    file = {};
    remove_name();
  }
  return create_named(owner_only);
}

base::Descriptor Replacement::create_named(mode_t mode) {
  while (true) {
    auto name = temporary_name_in(folder());
    base::Descriptor file{::open(name.c_str(), O_RDWR | O_CLOEXEC | O_CREAT | O_EXCL, mode)};
    if (!file && errno == EEXIST) continue;
    check(static_cast<bool>(file));
    temporary_ = std::move(name);
    // Until the lock is taken, another process may remove the file as a leftover.
    if (!in_use_.open(temporary_, O_RDWR | O_NOFOLLOW)) {
      check(errno == ENOENT);
    } else if (mark_in_use(in_use_) && ::access(temporary_.c_str(), F_OK) == 0) {
      return file;
    }
    remove_name();
  }
}

void Replacement::lock_nameless(const base::Descriptor& file) {
  check(in_use_.open(file.proc_path(), O_RDWR) && mark_in_use(in_use_));
}

void Replacement::link_nameless(const base::Descriptor& file) {
  while (temporary_.empty()) {
    auto name = temporary_name_in(folder());
    const bool is_linked = link_as(file, name);
    check(is_linked || errno == EEXIST);
    if (is_linked) temporary_ = std::move(name);
  }
}

std::filesystem::path Replacement::name(const base::Descriptor& file) {
  const std::scoped_lock lock{mutex_};
  if (is_published_) return target_;
  if (temporary_.empty()) {
    lock_nameless(file);
    link_nameless(file);
  }
  return temporary_;
}

std::shared_ptr<Replacement> Replacement::folder_lock() const {
  struct LockFiles {
    std::mutex mutex;
    std::map<std::filesystem::path, std::weak_ptr<Replacement>> by_folder;
  };
  static auto* const all = new base::PerProcess<LockFiles>;  // Saves go on during the exit.
  auto& [mutex, by_folder] = all->get();
  const std::scoped_lock lock{mutex};
  std::erase_if(by_folder, [](const auto& each) { return each.second.expired(); });
  if (auto existing = by_folder[folder()].lock()) return existing;
  auto made = std::make_shared<Replacement>(target_);
  std::ignore = made->create_named(owner_only);
  by_folder[folder()] = made;
  return made;
}

void Replacement::share_lock(const base::Descriptor& file) {
  lock_file_ = folder_lock();
  auto name = name_locked_by(lock_file_->temporary_, lock_file_->sharers_++);
  check(temporary_.empty() ? link_as(file, name)
                           : std::rename(temporary_.c_str(), name.c_str()) == 0);
  temporary_ = std::move(name);
  in_use_.close();
}

std::filesystem::path Replacement::path() {
  const std::scoped_lock lock{mutex_};
  return is_published_ ? target_ : temporary_;
}

void Replacement::inherit_permissions(const Permissions& previous) {
  const std::scoped_lock lock{mutex_};
  permissions_ = previous;
}

void Replacement::publish(const base::Descriptor& file, Withstands withstands) {
  const std::scoped_lock lock{mutex_};
  const bool is_durable = withstands == Withstands::power_cut;
  const bool is_nameless = temporary_.empty();
  // The new permissions may forbid opening the file to lock it, so the lock is taken first. The
  // name is given only after fsync, so that a kill during that long wait leaves nothing behind.
  if (is_nameless) lock_nameless(file);
  if (auto replaced = Permissions::of(target_)) permissions_ = std::move(replaced);
  if (permissions_) permissions_->apply_to(file, target_.native());
  if (is_durable) check(base::uninterrupted([&] { return ::fsync(file.get()); }) == 0);
  if (is_nameless) link_nameless(file);
  check(std::rename(temporary_.c_str(), target_.c_str()) == 0);
  is_published_ = true;
  temporary_.clear();
  in_use_.close();
  lock_file_.reset();
  if (is_durable) sync_folder(folder());
}

}  // namespace headrace::storage
