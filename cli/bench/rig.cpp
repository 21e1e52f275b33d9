#include "bench/rig.hpp"

#include <fcntl.h>

#include <utility>

#include <headrace/error.hpp>

#include "base/system_error.hpp"
#include "bench/ceilings.hpp"
#include "bench/destination.hpp"
#include "bench/parallel.hpp"
#include "bench/random_data.hpp"
#include "storage/local/page_cache.hpp"

namespace headrace::bench {
namespace {

constexpr unsigned helping_threads = 8;

std::optional<ScratchFile> scratch_if_folder(const std::filesystem::path& path,
                                             ScratchFile::Naming naming) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored)) return std::nullopt;
  return std::optional<ScratchFile>{std::in_place, path, naming};
}

/// Messages name a scratch file by its folder, which is what the user knows.
storage::OpenFile open_raw(const std::string& path, const std::optional<ScratchFile>& scratch) {
  if (!scratch) return {path, O_RDONLY};
  base::Descriptor descriptor{::open(scratch->path().c_str(), O_RDWR | O_CLOEXEC)};
  if (!descriptor) throw base::system_error(errno, "open a scratch file in", path);
  return {std::move(descriptor), path};
}

/// Not the default engine, whose route the environment may force.
Engine plain_engine() { return Engine{{.threads = helping_threads}}; }

}  // namespace

Rig::Rig(Pairing pairing, ScratchFile::Naming naming)
    : pairing_{std::move(pairing)},
      scratch_{scratch_if_folder(pairing_.path, naming)},
      raw_{open_raw(pairing_.path, scratch_)} {}

bool Rig::has_disk() const {
  return raw_.file_system() != storage::FileSystem::memory && raw_.direct();
}

File Rig::open(const Engine& engine) const {
  return scratch_ ? File{scratch_->path(), Mode::update, engine}
                  : File{pairing_.path, Mode::read, engine};
}

void Rig::reserve(std::uint64_t size) {
  memory_ = {};
  memory_ = allocate_within_means(size, pairing_.device);
  fill(memory_, 0);  // So that the next rig sees what is left.
  if (!scratch_ || ::fallocate(raw_.buffered().get(), 0, 0, static_cast<off_t>(size)) == 0) return;
  if (errno == EOPNOTSUPP) return;
  throw base::system_error(errno, "make room for a scratch file in", pairing_.path.native());
}

void Rig::fill_file() {
  if (scratch_) write_random(open(plain_engine()), memory_.size());
}

void Rig::learn_file() { in_file_ = sums_of(raw_, memory_.size(), helping_threads); }

bool Rig::bring_to(State state) {
  if (state == State::cold) {
    make_cold(raw_);
    return has_disk();
  }
  const auto is_warm = [&] { return storage::page_cache::holds(raw_, {0, memory_.size()}); };
  if (is_warm()) return true;
  make_cold(raw_);  // What is left of small requests would keep it off huge pages.
  const File file = open(plain_engine());
  // A kernel that reclaims proactively drops pages in bursts, whatever room it has.
  for (int attempt = 0; attempt < 5; ++attempt) {
    const Report report = file.read(memory_, 0, {.cache = Cache::keep});
    if (report.cached_bytes >= memory_.size() / 10 * 9 || is_warm()) return true;
  }
  return false;
}

void Rig::prepare_read() {
  fill(memory_, 0xa5);
  in_memory_.assign(in_file_.size(), sums_of(memory().first(storage::block_size), 1).front());
}

void Rig::prepare_write() {
  constexpr std::size_t step = base::mib;
  Buffer room{helping_threads * step, Device::host()};
  const std::uint64_t seed = ++fillings_ << 48;  // Beyond the offsets that seed `write_random`.
  time_in_parallel(helping_threads, memory_.size(), step,
                   [&](unsigned thread, storage::Range range) {
                     const auto part = room.span().subspan(thread * step, range.length);
                     fill_random(part, seed + range.offset);
                     copy(memory().subspan(range.offset), part);
                   });
  in_memory_ = sums_of(memory_, helping_threads);
}

void Rig::check_read(std::uint64_t moved) const {
  require_no(find_fault(in_file_, in_memory_, sums_of(memory_, helping_threads), moved));
}

void Rig::check_write(std::uint64_t moved) {
  const BlockSums before = std::exchange(in_file_, sums_of(raw_, memory_.size(), helping_threads));
  require_no(find_fault(in_memory_, before, in_file_, moved));
}

void Rig::require_no(const std::optional<std::string>& fault) const {
  if (!fault) return;
  throw Error{{.code = ErrorCode::file_changed,
               .operation = "measure",
               .path = pairing_.path,
               .cause = "the memory and the file differ after a transfer: " + *fault,
               .hint = "If nothing else is writing to the file, please report this"}};
}

}  // namespace headrace::bench
