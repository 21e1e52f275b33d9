#include "storage/remote/opening.hpp"

#include <array>
#include <cerrno>
#include <utility>

#include "base/text.hpp"
#include "storage/remote/download.hpp"

namespace headrace::storage::remote {
namespace {

constexpr std::uint64_t start_size = 64 * base::kib;

/// From a server that has no ranges, an object up to this size is kept whole.
constexpr std::uint64_t largest_whole = 16 * base::mib;

/// A body with neither a length nor chunks ends with its connection, and looks whole when cut.
bool is_chunked(const Reply& reply) {
  return base::lower_case(reply.header("transfer-encoding")) == "chunked";
}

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
      opened_.pin = Pin::of(reply, sent.total);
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
    if (reply.status == 416 && !reply.breakdown) return conclude_unsatisfied(reply);
    if (reply.has_content() && !reply.breakdown) {
      if (!reply.is_partial()) opened_.pin = Pin::of(reply, opened_.start.size());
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

  Opened finish() && {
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

}  // namespace

Pin Pin::of(const Reply& reply, std::uint64_t size) {
  const std::string tag = reply.header("etag");
  return {.size = size,
          .tag = tag,
          .modified = tag.empty() ? reply.header("last-modified") : "",
          .coding = reply.coding()};
}

Opened open_object(Endpoint& endpoint) {
  Opening opening{endpoint};
  run(std::array<Exchange*, 1>{&opening});
  return std::move(opening).finish();
}

}  // namespace headrace::storage::remote
