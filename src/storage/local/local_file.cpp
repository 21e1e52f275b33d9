#include "storage/local/local_file.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <mutex>
#include <utility>
#include <vector>

#include <headrace/error.hpp>

namespace headrace::storage {
namespace {

/// The size of the largest group whose files all stay open. Each may take four descriptors, and the
/// program needs some too. Each may also take two mappings, of which a process has about 65,000.
std::size_t most_files_kept_open() noexcept {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<std::size_t>(limit.rlim_cur / 8, 16, 4096);
}

/// Keeps the handles of the last few files that were opened on demand, since consecutive tasks
/// share their file.
///
/// Descriptors and registrations with cuFile have a cache each. Dropping a registration calls the
/// driver, which the threads of queued transfers must not do when they open another file.
template <typename Handle>
class HandleCache {
 public:
  using Shared = std::shared_ptr<const Handle>;

  static HandleCache& instance() {
    static auto* const caches = new base::PerProcess<HandleCache>;  // Workers outlive statics.
    return caches->get();
  }

  /// The file's handle, from `make` if it has none here.
  [[nodiscard]] Shared get(const LocalFile* file, const auto& make) {
    std::unique_lock lock{mutex_};
    const auto found = std::ranges::find(files_, file, &CachedFile::first);
    if (found != files_.end() && found->second) return found->second;
    lock.unlock();
    Shared made = make();
    put(file, made);
    return made;
  }

  /// A null `handle` only removes the file.
  void put(const LocalFile* file, Shared handle) {
    CachedFile evicted;  // Closing can be slow, so it happens after the unlocking.
    const std::scoped_lock lock{mutex_};
    const auto place = std::ranges::find(files_, file, &CachedFile::first);
    if (place == files_.end() && !handle) return;
    evicted = std::exchange(place == files_.end() ? files_[next_++ % capacity] : *place,
                            {file, std::move(handle)});
  }

 private:
  using CachedFile = std::pair<const LocalFile*, Shared>;
  static constexpr std::size_t capacity = 16;

  std::mutex mutex_;
  std::vector<CachedFile> files_ = std::vector<CachedFile>(capacity);
  std::size_t next_ = 0;
};

}  // namespace

LocalFile::LocalFile(const std::filesystem::path& path, int flags)
    : name_{path}, kept_{std::make_shared<OpenFile>(name_, flags)} {
  if ((flags & O_CREAT) == 0) return;
  std::error_code ignored;
  new_entry_in_ = std::filesystem::canonical(path, ignored).parent_path();
}

LocalFile::LocalFile(const std::filesystem::path& path, std::unique_ptr<Replacement> replacement)
    : name_{path},
      replacement_{std::move(replacement)},
      kept_{std::make_shared<OpenFile>(replacement_->create(), name_)} {}

LocalFile::~LocalFile() {
  if (kept_) return;
  HandleCache<OpenFile>::instance().put(this, nullptr);
  HandleCache<Registration>::instance().put(this, nullptr);
}

Version LocalFile::version() const {
  // A transfer asks each of its files several times, so a closed one is not opened for that.
  if (!kept_ && !is_writable_ && leads_to(origin_.path, identity_, origin_.version))
    return origin_.version;
  return open()->version();
}

void LocalFile::set_group_size(std::size_t count) {
  if (!kept_ || count <= most_files_kept_open()) return;
  if (replacement_) replacement_->share_lock(kept_->buffered());
  origin_ = {std::filesystem::absolute(name_), kept_->birth(), kept_->version()};
  HandleCache<OpenFile>::instance().put(this, std::exchange(kept_, nullptr));
}

std::shared_ptr<const OpenFile> LocalFile::reopen() const {
  const std::string path = replacement_ ? replacement_->path().native() : origin_.path;
  try {
    auto again =
        std::make_shared<OpenFile>(open_regular(path, is_writable_ ? O_RDWR : O_RDONLY), name_);
    // A new file often gets the inode number of the one that it replaces.
    if (again->identity() == identity_ && again->birth() == origin_.birth &&
        (is_writable_ || again->version() == origin_.version)) {
      return again;
    }
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_found && error.code() != ErrorCode::invalid_argument) throw;
  }
  throw Error{{.code = ErrorCode::file_changed,
               .operation = is_writable_ ? "write" : "read",
               .path = name_,
               .cause = "it was changed, replaced or removed while it was closed, as one of too "
                        "many files to keep open",
               .hint = "Start again, or raise `ulimit -n` so that the files stay open"}};
}

std::shared_ptr<const OpenFile> LocalFile::open() const {
  // This pointer owns nothing, so that small reads share no reference count.
  if (kept_) return {std::shared_ptr<void>{}, kept_.get()};
  return HandleCache<OpenFile>::instance().get(this, [&] { return reopen(); });
}

std::span<const std::byte> LocalFile::lasting_mapping() const {
  if (!kept_ || kept_->file_system() == FileSystem::other) return {};
  return kept_->mapping().pages();
}

std::shared_ptr<const LocalFile::Registration> LocalFile::register_with_cufile(
    Device device) const {
  const auto file = open();
  // cuFile opens a file again by the name that /proc shows for the descriptor. For a file that was
  // opened with no name, /proc shows none even once it has one.
  const auto duplicate = [&](int flags) {
    return replacement_ ? file->reopen_as(temporary_name(), flags) : file->reopen(flags);
  };
  auto made = std::make_shared<Registration>();
  try {
    base::Descriptor descriptor = duplicate(O_DIRECT);
    if (!descriptor) descriptor = duplicate(0);
    made->handle = std::make_unique<cuda::CuFileHandle>(device, std::move(descriptor), name_);
  } catch (const Error&) {
    made->refusal = std::current_exception();
  }
  return made;
}

std::shared_ptr<const cuda::CuFileHandle> LocalFile::cufile(Device device) const {
  const auto make = [&] { return register_with_cufile(device); };
  const auto held =
      kept_ ? registration_.get(make) : HandleCache<Registration>::instance().get(this, make);
  if (held->refusal) std::rethrow_exception(held->refusal);
  return {held, held->handle.get()};
}

void LocalFile::begin_write() {
  const auto refuse = [&](const char* cause) {
    return Error{{.code = ErrorCode::permission_denied,
                  .operation = "write",
                  .path = name(),
                  .cause = cause,
                  .hint = "Open it with a mode that allows writing"}};
  };
  if (!is_writable_) throw refuse("it was opened for reading only");
  int count = writes_in_flight_.load();
  while (count != sealed && !writes_in_flight_.compare_exchange_weak(count, count + 1)) {
  }
  if (count == sealed) throw refuse("it has been committed");
}

void LocalFile::write(std::span<const Segment> segments, WriteMode mode, IoContext& io) {
  const auto file = open();
  storage::write(*file, segments, mode, io, small_page_writes_);
  if (kept_) return;
  // The kernel may forget that writing back a page failed once its file is closed.
  constexpr unsigned write_and_wait =
      SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  if (::sync_file_range(file->buffered().get(), 0, 0, write_and_wait) != 0 && errno != ENOSYS) {
    throw base::system_error(errno, "write", name_);
  }
}

void LocalFile::sync() {
  const auto file = open();
  if (base::uninterrupted([&] { return ::fdatasync(file->buffered().get()); }) != 0) {
    sync_error_.store(errno);
  }
  if (const int error = sync_error_.load()) throw base::system_error(error, "sync", name_);
  if (new_entry_in_.empty() || is_entry_synced_.load()) return;
  sync_folder(new_entry_in_);
  is_entry_synced_.store(true);
}

void LocalFile::end_write(bool is_whole) noexcept {
  if (!is_whole) has_failed_write_.store(true);
  --writes_in_flight_;
}

void LocalFile::commit(Withstands withstands) {
  const auto refuse = [&](const char* cause, const char* hint) {
    return Error{{.code = ErrorCode::invalid_argument,
                  .operation = "commit",
                  .path = name(),
                  .cause = cause,
                  .hint = hint}};
  };
  constexpr const char* start_again = "Open it with the mode `replace`, and write it all";
  if (!replacement_) throw refuse("it was not opened to be replaced", start_again);
  if (int count = 0; !writes_in_flight_.compare_exchange_strong(count, sealed)) {
    throw count == sealed ? refuse("a commit has been made or tried already", start_again)
                          : refuse("a write is still in flight", "Wait for it first");
  }
  dropped_writes_->collect_ended();
  dropped_writes_->close();
  if (has_failed_write_.load()) throw refuse("a write to it failed or was cancelled", start_again);
  replacement_->publish(open()->buffered(), withstands);
}

bool LocalFile::awaits_commit() const noexcept {
  return replacement_ && writes_in_flight_.load() != sealed;
}

void LocalFile::prepare_to_close() const {
  if (awaits_commit()) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "close",
                 .path = name(),
                 .cause = "the new file has not been committed",
                 .hint = "Call commit() to put it in place, or discard() to drop it"}};
  }
  dropped_writes_->collect_ended();
  dropped_writes_->close();
}

}  // namespace headrace::storage
