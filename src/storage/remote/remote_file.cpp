#include "storage/remote/remote_file.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <limits>
#include <mutex>
#include <system_error>
#include <vector>

#include "base/per_process.hpp"
#include "base/text.hpp"
#include "storage/inflated_source.hpp"
#include "storage/io_context.hpp"
#include "storage/local/local_file.hpp"
#include "storage/local/path.hpp"
#include "storage/remote/range_read.hpp"

namespace headrace::storage {
namespace {

/// The last value that any thread has left.
template <typename Value>
class Latest {
 public:
  explicit Latest(Value value = {}) : value_{std::move(value)} {}

  [[nodiscard]] Value get() {
    const std::scoped_lock lock{mutex_};
    return value_;
  }
  void set(Value value) {
    const std::scoped_lock lock{mutex_};
    value_ = std::move(value);
  }

 private:
  std::mutex mutex_;
  Value value_;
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

}  // namespace

struct RemoteFile::State {
  explicit State(const base::Url& url) : endpoint{url}, opened{remote::open_object(endpoint)} {}

  remote::Endpoint endpoint;
  remote::Opened opened;
  base::PerProcess<Latest<std::string>> shortcut;  // Where redirects last led.
  base::PerProcess<Latest<std::shared_ptr<const ReadAhead>>> ahead;
};

RemoteFile::RemoteFile(const base::Url& url) : state_{std::make_unique<State>(url)} {}

RemoteFile::~RemoteFile() = default;

const std::string& RemoteFile::name() const noexcept { return state_->endpoint.name(); }

Identity RemoteFile::identity() const noexcept {
  constexpr std::uint64_t no_device = std::numeric_limits<std::uint64_t>::max() - 1;
  return {no_device, std::hash<std::string>{}(state_->endpoint.address())};
}

Version RemoteFile::version() const {
  const remote::Pin& pin = state_->opened.pin;
  return {pin.size, std::hash<std::string>{}(pin.tag.empty() ? pin.modified : pin.tag)};
}

void RemoteFile::read(std::span<const Segment> segments, ReadMode /*mode*/, IoContext& io) const {
  const remote::Opened& opened = state_->opened;
  if (segments.size() != 1 || segments.front().length > ReadAhead::size / 2 ||
      segments.front().end() <= opened.start.size() || segments.front().end() > opened.pin.size) {
    return fetch(segments, io, nullptr);
  }
  const Segment& wanted = segments.front();
  std::shared_ptr<const ReadAhead> ahead = state_->ahead.get().get();
  if (!ahead || !ahead->holds(wanted)) {
    std::vector<std::byte> bytes(std::min(ReadAhead::size, opened.pin.size - wanted.offset));
    const Segment whole{wanted.offset, bytes.data(), bytes.size()};
    fetch({&whole, 1}, io, nullptr);
    ahead = std::make_shared<const ReadAhead>(ReadAhead{wanted.offset, std::move(bytes)});
    state_->ahead.get().set(ahead);
  }
  std::copy_n(ahead->bytes.data() + (wanted.offset - ahead->offset), wanted.length, wanted.memory);
}

void RemoteFile::fetch(std::span<const Segment> segments, IoContext& io,
                       const std::function<bool()>& is_abandoned) const {
  const remote::Opened& opened = state_->opened;
  const std::vector<Segment> wanted = fill_from(opened.start, segments);
  Latest<std::string>& shortcut = state_->shortcut.get(opened.address);
  const std::string address = shortcut.get();
  std::deque<remote::RangeRead> reads;
  std::vector<remote::Exchange*> exchanges;
  for (const remote::Batch& batch : remote::batches_of(wanted)) {
    exchanges.push_back(&reads.emplace_back(state_->endpoint, address, opened.pin, batch));
  }
  if (!is_abandoned) {
    remote::run(exchanges);
  } else if (!remote::run(exchanges, is_abandoned)) {
    throw Error{{.code = ErrorCode::cancelled,
                 .operation = "read",
                 .path = name(),
                 .cause = "it was cancelled"}};
  }
  for (const remote::RangeRead& read : reads) {
    if (read.address() != address) shortcut.set(read.address());
    if (!read.setback().empty()) io.note("a request was repeated: " + read.setback());
  }
}

std::optional<std::string> RemoteFile::warning() const {
  const remote::Opened& opened = state_->opened;
  const bool has_version = !opened.pin.tag.empty() || !opened.pin.modified.empty();
  if (has_version || opened.start.size() == opened.pin.size) return std::nullopt;
  return "the server of " + base::quote(name()) +
         " gives no ETag or date, so a replacement of the same size would go unnoticed";
}

bool needs_server(const Source& source) noexcept {
  const auto* const inflated = dynamic_cast<const InflatedSource*>(&source);
  return is_remote(inflated != nullptr ? inflated->file() : source);
}

std::shared_ptr<Source> open_for_reading(const std::filesystem::path& path) {
  if (const auto url = base::parse_url(path.native())) return std::make_shared<RemoteFile>(*url);
  return std::make_shared<LocalFile>(without_file_scheme(path), O_RDONLY);
}

}  // namespace headrace::storage
