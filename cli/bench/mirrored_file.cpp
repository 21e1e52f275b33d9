#include "bench/mirrored_file.hpp"

#include <fcntl.h>

#include <utility>

#include <headrace/error.hpp>

#include "base/system_error.hpp"
#include "bench/hardware_limits.hpp"
#include "bench/trial.hpp"
#include "storage/local/page_cache.hpp"
#include "test_data.hpp"

namespace headrace::cli::bench {
namespace {

constexpr unsigned setup_threads = 8;

std::optional<Scratch> scratch_if_folder(const std::filesystem::path& path, Scratch::Kind kind) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored)) return std::nullopt;
  return std::optional<Scratch>{std::in_place, path, kind};
}

/// Messages name a scratch file by its folder, which is what the user knows.
storage::OpenFile open_raw(const std::string& path, const std::optional<Scratch>& scratch) {
  if (!scratch) return {path, O_RDONLY};
  base::Descriptor descriptor{::open(scratch->path().c_str(), O_RDWR | O_CLOEXEC)};
  if (!descriptor) throw base::system_error(errno, "open a scratch file in", path);
  return {std::move(descriptor), path};
}

/// Set-up avoids the default engine, since the environment may force its route.
Engine plain_engine() { return Engine{{.threads = setup_threads}}; }

}  // namespace

MirroredFile::MirroredFile(Pairing pairing, Scratch::Kind kind)
    : pairing_{std::move(pairing)},
      scratch_{scratch_if_folder(pairing_.path, kind)},
      raw_{open_raw(pairing_.path, scratch_)} {}

bool MirroredFile::has_disk() const {
  return raw_.file_system() != storage::FileSystem::memory && raw_.direct();
}

File MirroredFile::open(const Engine& engine) const {
  return scratch_ ? File{scratch_->path(), Mode::update, engine}
                  : File{pairing_.path, Mode::read, engine};
}

void MirroredFile::reserve(std::uint64_t size) {
  memory_ = {};
  memory_ = allocate_within_means(size, pairing_.device);
  fill(memory_, 0);  // Takes the pages, so that the next file sees what is left.
  if (!scratch_ || ::fallocate(raw_.buffered().get(), 0, 0, static_cast<off_t>(size)) == 0) return;
  if (errno == EOPNOTSUPP) return;
  throw base::system_error(errno, "make room for a scratch file in", pairing_.path.native());
}

void MirroredFile::fill_file() {
  if (scratch_) write_random(open(plain_engine()), memory_.size());
}

void MirroredFile::checksum_file() { in_file_ = sums_of(raw_, memory_.size(), setup_threads); }

bool MirroredFile::set_cache_state(CacheState state) {
  if (state == CacheState::cold) {
    make_cold(raw_);
    return has_disk();
  }
  const auto is_warm = [&] { return storage::page_cache::holds(raw_, {0, memory_.size()}); };
  if (is_warm()) return true;
  make_cold(raw_);  // Small pages left in the cache would prevent huge ones.
  const File file = open(plain_engine());
  // A kernel that reclaims proactively drops pages in bursts, whatever room it has.
  for (int attempt = 0; attempt < 5; ++attempt) {
    const Report report = file.read(memory_, 0, {.cache = Cache::keep});
    if (report.cached_bytes >= memory_.size() / 10 * 9 || is_warm()) return true;
  }
  return false;
}

void MirroredFile::prepare_read() {
  fill(memory_, 0xa5);
  in_memory_.assign(in_file_.size(), sums_of(memory().first(storage::block_size), 1).front());
}

void MirroredFile::prepare_write() {
  constexpr std::size_t step = base::mib;
  Buffer buffer{setup_threads * step, Device::host()};
  const std::uint64_t seed = ++writes_prepared_ << 48;  // Above all seeds of `write_random`.
  time_in_parallel(setup_threads, memory_.size(), step, [&](unsigned thread, storage::Range range) {
    const auto part = buffer.span().subspan(thread * step, range.length);
    fill_random(part, seed + range.offset);
    copy(memory().subspan(range.offset), part);
  });
  in_memory_ = sums_of(memory_, setup_threads);
}

void MirroredFile::check_read(std::uint64_t moved) const {
  throw_if_fault(find_fault(in_file_, in_memory_, sums_of(memory_, setup_threads), moved));
}

void MirroredFile::check_write(std::uint64_t moved) {
  const BlockSums before = std::exchange(in_file_, sums_of(raw_, memory_.size(), setup_threads));
  throw_if_fault(find_fault(in_memory_, before, in_file_, moved));
}

void MirroredFile::throw_if_fault(const std::optional<std::string>& fault) const {
  if (!fault) return;
  throw Error{{.code = ErrorCode::file_changed,
               .operation = "measure",
               .path = pairing_.path,
               .cause = "the memory and the file differ after a transfer: " + *fault,
               .hint = "If nothing else is writing to the file, please report this"}};
}

}  // namespace headrace::cli::bench
