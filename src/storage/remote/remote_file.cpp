// An object behind HTTP or S3 as a source, which `open_url` gives.

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <limits>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "base/per_process.hpp"
#include "base/text.hpp"
#include "storage/io_context.hpp"
#include "storage/local/path.hpp"
#include "storage/remote/download.hpp"
#include "storage/remote/interruption.hpp"

namespace headrace::storage::remote {
namespace {

/// What tells one version of an object from another.
struct ObjectVersion {
  std::uint64_t size = 0;
  std::string tag{};       ///< Its ETag, if it has one.
  std::string modified{};  ///< Its date, only if it has no ETag.
  std::string coding{};    ///< The Content-Encoding with which it is stored.

  [[nodiscard]] static ObjectVersion of(const Reply& reply, std::uint64_t size) {
    const std::string tag = reply.header("etag");
    return {.size = size,
            .tag = tag,
            .modified = tag.empty() ? reply.header("last-modified") : "",
            .coding = reply.coding()};
  }

  friend bool operator==(const ObjectVersion&, const ObjectVersion&) = default;
};

/// What the first request for an object finds out.
struct Opened {
  ObjectVersion version;
  std::string address;           ///< Where redirects led.
  std::vector<std::byte> start;  ///< Its first bytes, which hold most headers whole.
};

constexpr std::uint64_t start_size = 64 * base::kib;

/// From a server that has no ranges, an object up to this size is kept whole.
constexpr std::uint64_t largest_whole = 16 * base::mib;

/// A body with neither a length nor chunks ends with its connection, and looks whole when cut.
bool is_chunked(const Reply& reply) {
  return base::lower_case(reply.header("transfer-encoding")) == "chunked";
}

/// The first request, a GET since a pre-signed URL allows no HEAD. It moves the endpoint to the
/// bucket's region if that proves to be another.
class Opening final : public Download {
 public:
  explicit Opening(Endpoint& endpoint)
      : Download{endpoint, endpoint.address(), "open"}, endpoint_{&endpoint} {
    start_over();  // Nothing has been resolved yet.
  }

  void begin(const Reply& reply) override {
    // S3 answers with the bucket's listing, which unlike an object has no tag.
    if (endpoint_->lacks_key() && reply.header("etag").empty()) {
      throw error(ErrorCode::not_found, "the URL names a bucket, and no object in it",
                  "Add the object's key", ENOENT);
    }
    opened_.start.clear();
    length_ = base::parse_integer<std::uint64_t>(reply.header("content-length"));
    if (reply.is_partial()) {
      const ContentRange sent = checked_range(reply);
      length_ = sent.range.length;
      opened_.version = ObjectVersion::of(reply, sent.total);
    } else if (length_ ? *length_ > largest_whole : !is_chunked(reply)) {
      throw ranges_ignored();
    } else if (!reply.coding().empty()) {
      throw error(ErrorCode::unsupported, "the server ignores Range, and compresses what it sends",
                  "Download the file first");
    }
  }

  void take(std::span<const std::byte> bytes) override {
    if (opened_.start.size() + bytes.size() > length_.value_or(largest_whole)) {
      throw length_ ? wrong_length() : ranges_ignored();
    }
    opened_.start.insert(opened_.start.end(), bytes.begin(), bytes.end());
  }

  std::optional<Pause> conclude(const Reply& reply) override {
    if (is_resolving()) return Download::conclude(reply);
    if (reply.status == 416 && !reply.transport_error) return conclude_unsatisfied(reply);
    if (reply.has_content() && !reply.transport_error) {
      if (!reply.is_partial()) opened_.version = ObjectVersion::of(reply, opened_.start.size());
      if (!length_ || opened_.start.size() == *length_) return std::nullopt;
      if (!reply.coding().empty()) throw recoded();
    }
    if (!has_moved_ && is_elsewhere(reply)) {
      has_moved_ = true;
      endpoint_->move_to_region(reply.region());
      start_over();
      return Pause{};
    }
    return Download::conclude(reply);
  }

  Opened open() && {
    run(std::array<Download*, 1>{this});
    opened_.address = address();
    return std::move(opened_);
  }

 private:
  [[nodiscard]] Range missing() const noexcept override { return {0, wanted_}; }

  /// Only an empty object lacks a first byte, but some servers refuse any range that passes the
  /// end. Asking for that one byte tells the two apart.
  std::optional<Pause> conclude_unsatisfied(const Reply& reply) {
    const std::string range = reply.header("content-range");
    if (range != "bytes */0" && std::exchange(wanted_, 1) > 1) return Pause{};
    if (range != "bytes */0" && !range.empty()) throw refusal(reply);
    opened_ = {};
    return std::nullopt;
  }

  [[nodiscard]] bool is_elsewhere(const Reply& reply) const {
    return !reply.has_content() && !endpoint_->region().empty() && !reply.region().empty() &&
           reply.region() != endpoint_->region();
  }

  Endpoint* endpoint_;
  std::uint64_t wanted_ = start_size;
  Opened opened_;
  std::optional<std::uint64_t> length_;  // Of the body in flight, if its reply tells.
  bool has_moved_ = false;
};

/// Segments that one request fills, and the range that holds them.
struct MergedRange {
  Range range;
  std::span<const Segment> segments;
  const Sink* sink = nullptr;  ///< If there is one, it gets all the bytes of the range.
};

/// Joins segments that lie close, since a gap costs less than a request. They must ascend by
/// offset, and may overlap. Pure.
std::vector<MergedRange> merge_ranges(std::span<const Segment> segments) {
  // A connection to an object store carries the gap in about a tenth of the time that a request
  // takes to start. The length keeps evenly spaced rows from all going down one connection.
  constexpr std::uint64_t widest_gap = 256 * base::kib;
  constexpr std::uint64_t long_enough = 8 * base::mib;
  std::vector<MergedRange> ranges;
  for (const Segment& segment : segments) {
    MergedRange* const last = ranges.empty() ? nullptr : &ranges.back();
    if (last == nullptr || segment.offset > last->range.end() + widest_gap ||
        last->range.length >= long_enough) {
      ranges.push_back({{segment.offset, segment.length}, {&segment, 1}});
    } else {
      last->range.length = std::max(last->range.end(), segment.end()) - last->range.offset;
      last->segments = {last->segments.data(), last->segments.size() + 1};
    }
  }
  return ranges;
}

/// Fills a merged range from the opened version of an object. After a cut it asks only for the
/// rest.
class RangeRead final : public Download {
 public:
  RangeRead(const Endpoint& endpoint, std::string address, const ObjectVersion& version,
            MergedRange merged)
      : Download{endpoint, std::move(address), "read"}, version_{&version}, rest_{merged} {}

  // There is no If-Match. A server that redirects has tags of its own, and a weak tag never
  // matches. Each reply's own tag proves more, since it needs no server to heed a condition.
  void begin(const Reply& reply) override {
    const auto sent = parse_content_range(reply.header("content-range"));
    const auto length = base::parse_integer<std::uint64_t>(reply.header("content-length"));
    const bool is_partial = reply.is_partial();
    if (reply.coding() != version_->coding) throw recoded();
    const std::uint64_t size = !is_partial ? length.value_or(version_->size)
                               : sent      ? sent->total
                                           : version_->size;
    if (ObjectVersion::of(reply, size) != *version_) throw changed("replaced");
    // The whole object is a right answer to a range that spans it.
    const bool is_whole = rest_.range.offset == 0 && length == rest_.range.length;
    if (!is_partial && !is_whole) throw ranges_ignored();
    promised_ = is_partial ? checked_range(reply).range.length : size;
    if (length && *length != promised_) throw wrong_length();
  }

  void take(std::span<const std::byte> bytes) override {
    if (bytes.size() > promised_) throw wrong_length();
    if (rest_.sink != nullptr) (*rest_.sink)(bytes);
    const Range arrived{rest_.range.offset, bytes.size()};
    for (const Segment& segment : rest_.segments) {
      if (segment.offset >= arrived.end()) break;
      const std::uint64_t first = std::max(segment.offset, arrived.offset);
      const std::uint64_t end = std::min(segment.end(), arrived.end());
      if (first >= end) continue;
      std::memcpy(segment.memory + (first - segment.offset), &bytes[first - arrived.offset],
                  end - first);
    }
    while (!rest_.segments.empty() && rest_.segments.front().end() <= arrived.end()) {
      rest_.segments = rest_.segments.subspan(1);
    }
    promised_ -= bytes.size();
    rest_.range = {arrived.end(), rest_.range.length - bytes.size()};
  }

 private:
  [[nodiscard]] Range missing() const noexcept override { return rest_.range; }

  [[nodiscard]] Error refusal(const Reply& reply) const override {
    if (reply.status == 404 || reply.status == 410) return changed("removed");
    return reply.status == 416 ? changed("replaced") : Download::refusal(reply);
  }

  [[nodiscard]] Error changed(const char* how) const {
    return error(ErrorCode::file_changed, fmt::format("the object was {} after it was opened", how),
                 "Open it again");
  }

  const ObjectVersion* version_;
  MergedRange rest_;
  std::uint64_t promised_ = 0;  // What is left of the body in flight.
};

/// Bytes that were read ahead.
struct ReadAhead {
  static constexpr std::uint64_t size = 256 * base::kib;

  std::uint64_t offset = 0;
  std::vector<std::byte> bytes;

  [[nodiscard]] bool holds(const Segment& segment) const noexcept {
    return segment.offset >= offset && segment.end() <= offset + bytes.size();
  }
};

/// Fills the segments that lie within `start`, and gives the others in ascending order.
std::vector<Segment> fill_from(std::span<const std::byte> start,
                               std::span<const Segment> segments) {
  std::vector<Segment> others;
  for (const Segment& segment : segments) {
    if (segment.length == 0) continue;
    if (segment.end() > start.size()) {
      others.push_back(segment);
    } else {
      std::memcpy(segment.memory, &start[segment.offset], segment.length);
    }
  }
  std::ranges::sort(others, {}, &Segment::offset);
  return others;
}

/// An object in the version that it had when it was opened. A read throws `file_changed` once the
/// server has another.
class RemoteFile final : public Source {
 public:
  explicit RemoteFile(const base::Url& url) : endpoint_{url}, opened_{Opening{endpoint_}.open()} {}

  [[nodiscard]] const std::string& name() const noexcept override { return endpoint_.name(); }
  [[nodiscard]] SourceTraits traits() const noexcept override {
    return {.needs_server = true, .can_stream = true};
  }
  [[nodiscard]] bool is_cached(std::span<const Segment> /*segments*/) const override {
    return false;
  }
  void begin_write() override { std::ignore = local_path(name()); /* It throws. */ }

  [[nodiscard]] Identity identity() const noexcept override {
    constexpr std::uint64_t no_device = std::numeric_limits<std::uint64_t>::max() - 1;
    return {no_device, std::hash<std::string>{}(endpoint_.address())};
  }

  [[nodiscard]] Version version() const override {
    const ObjectVersion& version = opened_.version;
    return {version.size,
            std::hash<std::string>{}(version.tag.empty() ? version.modified : version.tag)};
  }

  [[nodiscard]] std::optional<std::string> warning() const override {
    const bool has_version = !opened_.version.tag.empty() || !opened_.version.modified.empty();
    if (has_version || opened_.start.size() == opened_.version.size) return std::nullopt;
    return "the server of " + base::quote(name()) +
           " gives no ETag or date, so a replacement of the same size would go unnoticed";
  }

  /// With the mode `cached` it reads ahead of a short segment, since an archive's headers are read
  /// a few bytes at a time.
  void read(std::span<const Segment> segments, ReadMode mode, IoContext& io) const override {
    if (mode != ReadMode::cached || segments.size() != 1 ||
        segments.front().length > ReadAhead::size / 2 ||
        segments.front().end() <= opened_.start.size() ||
        segments.front().end() > opened_.version.size) {
      return fetch(segments, io);
    }
    const Segment& wanted = segments.front();
    Recent& recent = recent_.get();
    std::unique_lock lock{recent.mutex};
    std::shared_ptr<const ReadAhead> ahead = recent.ahead;
    lock.unlock();
    if (!ahead || !ahead->holds(wanted)) {
      std::vector<std::byte> bytes(std::min(ReadAhead::size, opened_.version.size - wanted.offset));
      const Segment whole{wanted.offset, bytes.data(), bytes.size()};
      fetch({&whole, 1}, io);
      ahead = std::make_shared<const ReadAhead>(ReadAhead{wanted.offset, std::move(bytes)});
      lock.lock();
      recent.ahead = ahead;
    }
    std::copy_n(ahead->bytes.data() + (wanted.offset - ahead->offset), wanted.length,
                wanted.memory);
  }

  void stream(Range range, const Sink& sink, IoContext& io) const override {
    download({{.range = range, .segments = {}, .sink = &sink}}, io);
  }

 private:
  struct Recent {
    std::mutex mutex;
    std::optional<std::string> address;  ///< Where redirects last led.
    std::shared_ptr<const ReadAhead> ahead;
  };

  void fetch(std::span<const Segment> segments, IoContext& io) const {
    const std::vector<Segment> wanted = fill_from(opened_.start, segments);
    download(merge_ranges(wanted), io);
  }

  void download(const std::vector<MergedRange>& ranges, IoContext& io) const {
    Recent& recent = recent_.get();
    std::unique_lock lock{recent.mutex};
    const std::string address = recent.address.value_or(opened_.address);
    lock.unlock();
    std::deque<RangeRead> reads;
    std::vector<Download*> downloads;
    for (const MergedRange& merged : ranges) {
      downloads.push_back(&reads.emplace_back(endpoint_, address, opened_.version, merged));
    }
    std::optional<Interruption> ends_wait_for_key;
    if (io.is_cancelled()) {
      ends_wait_for_key.emplace([&] {
        if (io.is_cancelled()()) throw cancelled();
      });
    }
    if (!run(downloads, io.is_cancelled())) throw cancelled();
    lock.lock();
    for (const RangeRead& read : reads) {
      if (read.address() != address) recent.address = read.address();
      if (!read.retry_reason().empty()) io.note("a request was repeated: " + read.retry_reason());
    }
  }

  [[nodiscard]] Error cancelled() const {
    return Error{{.code = ErrorCode::cancelled,
                  .operation = "read",
                  .path = name(),
                  .cause = "it was cancelled"}};
  }

  Endpoint endpoint_;
  Opened opened_;
  mutable base::PerProcess<Recent> recent_;
};

}  // namespace

std::shared_ptr<Source> open_url(const base::Url& url) { return std::make_shared<RemoteFile>(url); }

}  // namespace headrace::storage::remote
