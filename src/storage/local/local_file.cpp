#include "storage/local/local_file.hpp"

#include <fcntl.h>

#include <utility>

#include <headrace/error.hpp>

#include "storage/local/read.hpp"

namespace headrace::storage {
namespace {

std::filesystem::path folder_of_new_entry(const std::filesystem::path& path, int flags) {
  if ((flags & O_CREAT) == 0) return {};
  std::error_code ignored;
  return std::filesystem::canonical(path, ignored).parent_path();
}

}  // namespace

LocalFile::LocalFile(const std::filesystem::path& path, int flags)
    : file_{path.native(), flags}, writer_{file_, folder_of_new_entry(path, flags)} {}

LocalFile::LocalFile(const std::filesystem::path& path, std::unique_ptr<Replacement> replacement)
    : replacement_{std::move(replacement)},
      file_{replacement_->create(), path.native()},
      writer_{file_, {}} {}

bool LocalFile::is_cached(std::span<const Segment> segments) const {
  return storage::is_cached(file_, segments);
}

void LocalFile::read(std::span<const Segment> segments, ReadMode mode, IoContext& io) const {
  storage::read(file_, segments, mode, io);
}

// cuFile opens a file again by the name that /proc shows for the descriptor. For a file that was
// opened with no name, /proc shows none even once it has one.
base::Descriptor LocalFile::reopen_for_cufile(int flags) const {
  return replacement_ ? file_.reopen_as(temporary_name(), flags) : file_.reopen(flags);
}

const cuda::CuFileHandle& LocalFile::cufile(Device device) const {
  const Registration& registration = registration_.get([&]() -> Registration {
    try {
      base::Descriptor descriptor = reopen_for_cufile(O_DIRECT);
      if (!descriptor) descriptor = reopen_for_cufile(0);
      return {std::make_unique<cuda::CuFileHandle>(device, std::move(descriptor), name()), nullptr};
    } catch (const Error&) {
      return {nullptr, std::current_exception()};
    }
  });
  if (registration.refusal) std::rethrow_exception(registration.refusal);
  return *registration.handle;
}

void LocalFile::begin_write() {
  const auto refuse = [&](const char* cause) {
    return Error{{.code = ErrorCode::permission_denied,
                  .operation = "write",
                  .path = name(),
                  .cause = cause,
                  .hint = "Open it with a mode that allows writing"}};
  };
  if (!file_.is_writable()) throw refuse("it was opened for reading only");
  int count = writes_in_flight_.load();
  while (count != sealed && !writes_in_flight_.compare_exchange_weak(count, count + 1)) {
  }
  if (count == sealed) throw refuse("it has been committed");
}

void LocalFile::end_write(bool is_whole) noexcept {
  if (!is_whole) has_failed_write_.store(true);
  --writes_in_flight_;
}

std::filesystem::path LocalFile::temporary_name() const {
  return replacement_->name(file_.buffered());
}

void LocalFile::inherit_permissions(const Permissions& previous) const {
  replacement_->inherit_permissions(previous);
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
  replacement_->publish(file_.buffered(), withstands);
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
