#include "storage/inflated_source.hpp"

#include <zlib.h>

#include <algorithm>
#include <new>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/size.hpp"
#include "storage/local/blocks.hpp"

namespace headrace::storage {

class InflatedSource::Inflater {
 public:
  explicit Inflater(const InflatedSource& source) : source_{&source}, unread_{source.compressed_} {
    if (::inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc{};
  }
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { ::inflateEnd(&stream_); }

  [[nodiscard]] std::uint64_t position() const noexcept { return stream_.total_out; }

  void read(const Segment& segment, ReadMode mode, IoContext& io) {
    while (position() < segment.offset) {
      skipped_.resize(64 * base::kib);
      fill(skipped_.data(), std::min(skipped_.size(), segment.offset - position()), mode, io);
    }
    fill(segment.memory, segment.length, mode, io);
  }

 private:
  void fill(std::byte* memory, std::size_t size, ReadMode mode, IoContext& io) {
    stream_.next_out = reinterpret_cast<Bytef*>(memory);
    stream_.avail_out = static_cast<uInt>(size);
    while (stream_.avail_out > 0) {
      if (stream_.avail_in == 0 && unread_.length > 0) fetch(mode, io);
      const int result = ::inflate(&stream_, Z_NO_FLUSH);
      if (result == Z_MEM_ERROR) throw std::bad_alloc{};
      if (result == Z_OK || (result == Z_STREAM_END && stream_.avail_out == 0)) continue;
      throw Error{
          {.code = ErrorCode::bad_format,
           .operation = "load",
           .path = source_->name(),
           .cause = fmt::format("the compressed bytes of {} are damaged ({})", source_->what_,
                                stream_.msg != nullptr ? stream_.msg : "they end early"),
           .hint = "Get a new copy of the file"}};
    }
  }

  /// The input buffer starts small, since a listing wants only the first bytes.
  void fetch(ReadMode mode, IoContext& io) {
    input_.resize(std::min(std::clamp(4 * input_.size(), block_size, base::mib), unread_.length));
    const Segment next{unread_.offset, input_.data(), input_.size()};
    source_->file_->read({&next, 1}, mode, io);
    unread_ = {next.end(), unread_.length - next.length};
    stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
    stream_.avail_in = static_cast<uInt>(input_.size());
  }

  const InflatedSource* source_;
  Range unread_;
  z_stream stream_{};
  std::vector<std::byte> input_;
  std::vector<std::byte> skipped_;
};

InflatedSource::InflatedSource(std::shared_ptr<const Source> file, Range compressed,
                               std::uint64_t size, std::string what)
    : file_{std::move(file)},
      compressed_{compressed},
      size_{size},
      last_wanted_{size},
      what_{std::move(what)} {}

InflatedSource::~InflatedSource() = default;

// The stream's last byte is tested, since listing the archive has cached its first ones.
bool InflatedSource::is_cached(std::span<const Segment> /*segments*/) const {
  const Segment last{compressed_.end() - 1, nullptr, 1};
  return file_->is_cached({&last, 1});
}

void InflatedSource::read(std::span<const Segment> segments, ReadMode mode, IoContext& io) const {
  if (traits().needs_server) mode = ReadMode::cached;  // Its first fetches are short.
  const std::scoped_lock lock{mutex_};
  auto inflater = std::move(inflater_);  // So that one which fails is not used again.
  for (const Segment& segment : segments) {
    if (!inflater || segment.offset < inflater->position()) {
      inflater = std::make_unique<Inflater>(*this);
    }
    inflater->read(segment, mode, io);
  }
  if (inflater && inflater->position() < last_wanted_) inflater_ = std::move(inflater);
}

}  // namespace headrace::storage
