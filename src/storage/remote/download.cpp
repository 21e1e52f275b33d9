#include "storage/remote/download.hpp"

#include <algorithm>
#include <cerrno>
#include <random>
#include <utility>

#include <fmt/core.h>

#include "base/clock.hpp"
#include "base/size.hpp"
#include "base/text.hpp"

namespace headrace::storage::remote {
namespace {

constexpr unsigned most_redirects = 10;

/// A call that brings this much is no failure, however it ends. The calls are bounded all the same,
/// by the length of the range.
constexpr std::uint64_t worthwhile_gain = 64 * base::kib;

/// The Hub renews its quotas every five minutes.
constexpr std::chrono::seconds longest_quota_wait{300};

/// Drawn from the clock, so that forked processes differ.
double jitter() {
  std::minstd_rand engine{static_cast<unsigned>(base::Clock::now().time_since_epoch().count())};
  return std::uniform_real_distribution{}(engine);
}

}  // namespace

Download::Download(const Endpoint& endpoint, std::string address, const char* operation)
    : endpoint_{&endpoint},
      operation_{operation},
      address_{std::move(address)},
      may_have_expired_{address_ != endpoint.address()} {}

Call Download::next_call() {
  const Range range = missing();
  asked_from_ = range.offset;
  Call call =
      is_resolving() ? endpoint_->resolving_call(address_) : endpoint_->call(address_, range);
  key_ = call.key;
  return call;
}

std::optional<Download::Pause> Download::conclude(const Reply& reply) {
  if (missing().length == 0) return std::nullopt;
  if (missing().offset >= asked_from_ + worthwhile_gain) {
    if (reply.transport_error) retry_reason_ = reply.transport_error->cause;
    failures_ = calls_failed_ = keys_refused_ = 0;
    may_have_expired_ = address_ != endpoint_->address();
    return Pause{};
  }
  if (reply.transport_error) return retry(*reply.transport_error);
  if (reply.has_content() && is_resolving()) {
    may_resolve_ = false;  // This address serves the object itself.
    return Pause{};
  }
  if (reply.has_content()) return retry({.cause = "the reply was cut short"});
  if (reply.is_redirect()) {
    follow(reply.redirect);
    return Pause{};
  }
  if (is_worth_retrying(reply)) return retry_refusal(reply);
  if (has_new_key_after(reply)) return Pause{};
  if (!std::exchange(may_have_expired_, false)) throw refusal(reply);
  start_over();
  return Pause{};
}

void Download::start_over() {
  address_ = endpoint_->address();
  may_resolve_ = true;
  redirects_ = 0;
}

std::string Download::redirect_note() const {
  const base::Url url = base::parse_url(address_).value();
  if (endpoint_->is_own(url)) return {};
  return fmt::format(", after a redirect to {}", base::printable(url.origin()));
}

void Download::follow(const std::string& redirect) {
  if (++redirects_ > most_redirects) {
    throw error(ErrorCode::io, fmt::format("it was redirected over {} times", most_redirects), "");
  }
  const auto target = base::parse_url(redirect);
  if (!target || target->is_s3() || target->has_unclear_host()) {
    throw error(ErrorCode::io, "it was redirected to what is no http or https URL", "");
  }
  if (target->scheme == "http" && base::parse_url(address_).value().scheme == "https") {
    throw error(ErrorCode::io, "it was redirected from https to http, which anyone could forge",
                "");
  }
  address_ = target->text();
}

/// A plain denial of a key is final, since a fresh key has the same rights.
bool Download::has_new_key_after(const Reply& reply) {
  constexpr unsigned most_keys_refused = 2;
  const bool lacked_key = !key_ && (reply.status == 401 || reply.status == 403);
  return (lacked_key || reply.refuses_token()) && redirect_note().empty() &&
         ++keys_refused_ <= most_keys_refused && endpoint_->replace_key(key_);
}

bool Download::is_worth_retrying(const Reply& reply) const {
  const auto& statuses = endpoint_->retry_policy().statuses;
  if (!statuses) return reply.is_transient_refusal();
  return std::ranges::find(*statuses, reply.status) != statuses->end();
}

Download::Pause Download::retry_refusal(const Reply& reply) {
  const std::string answer = "the server answered " + reply.describe_status();
  if (const auto renewal = reply.quota_renewal()) {
    const bool is_too_far = *renewal > longest_quota_wait;
    // The header counts whole seconds, so one more makes sure that the time has come.
    return retry(
        {.kind = is_too_far ? TransportError::Kind::permanent : TransportError::Kind::transient,
         .cause = answer,
         .hint = fmt::format("Its rate limit is reached: try again in {} s", renewal->count())},
        *renewal + std::chrono::seconds{1});
  }
  const std::chrono::seconds asked_for{
      base::parse_integer<unsigned>(reply.header("retry-after")).value_or(0)};
  return retry({.cause = answer, .hint = "It is busy or failing: try again later"},
               std::min<Pause>(asked_for, endpoint_->retry_policy().timeout));
}

Download::Pause Download::retry(const TransportError& transport_error, Pause asked_for) {
  const RetryPolicy& retry_policy = endpoint_->retry_policy();
  ++calls_failed_;
  failures_ +=
      transport_error.kind == TransportError::Kind::stall ? 2 : 1;  // A stall has cost its timeout.
  if (transport_error.kind == TransportError::Kind::permanent ||
      failures_ >= retry_policy.attempts) {
    const std::string count =
        calls_failed_ > 1 ? fmt::format(", in the last of {} attempts", calls_failed_) : "";
    throw error(ErrorCode::io, transport_error.cause + redirect_note() + count,
                transport_error.hint, transport_error.system_error);
  }
  // Starting over at once would send a mirror's every failed request to the origin.
  if (failures_ > 1 && std::exchange(may_have_expired_, false)) start_over();
  retry_reason_ = transport_error.cause;
  return std::max(back_off(failures_, jitter()), asked_for);
}

Error Download::refusal(const Reply& reply) const {
  const std::string answer = "the server answered " + reply.describe_status() + redirect_note();
  const std::string region = reply.region();
  if (!region.empty() && !endpoint_->region().empty() && region != endpoint_->region()) {
    return error(ErrorCode::io,
                 fmt::format("{}: the bucket is in the region {}, not {}", answer, region,
                             endpoint_->region()),
                 "Check AWS_REGION and AWS_ENDPOINT_URL");
  }
  if (reply.refuses_token()) {
    std::string hint = endpoint_->key_failure();
    if (hint.empty()) {
      hint = endpoint_->region().empty()
                 ? "Get a URL that is signed anew"
                 : "Set a new key, as `aws configure export-credentials` does, and open it again";
    }
    return error(ErrorCode::permission_denied,
                 "the AWS session token has expired or is wrong: " + answer, std::move(hint),
                 EACCES);
  }
  if (reply.status == 401 || reply.status == 403) {
    return error(
        ErrorCode::permission_denied, "access was denied: " + answer,
        redirect_note().empty()
            ? endpoint_->access_hint()
            : "No key or token follows a redirect there. If that server needs one, use its own URL",
        EACCES);
  }
  if (reply.status == 404 || reply.status == 410) {
    return error(ErrorCode::not_found, "there is no such object: " + answer,
                 "Check the URL. That of a model's folder ends in a slash", ENOENT);
  }
  return error(ErrorCode::io, answer, "");
}

Error Download::error(ErrorCode code, std::string cause, std::string hint, int system_error) const {
  const std::uint64_t offset = missing().offset;
  return Error{{.code = code,
                .operation = operation_,
                .path = endpoint_->name(),
                .offset = offset > 0 ? std::optional{offset} : std::nullopt,
                .cause = std::move(cause),
                .hint = std::move(hint),
                .system_error = system_error}};
}

Error Download::ranges_ignored() const {
  return error(ErrorCode::unsupported, "the server ignores Range, and sends only the whole object",
               "Use a server that has range requests, or download the file first");
}

Error Download::wrong_length() const {
  return error(ErrorCode::io, "the reply's length is not that of its Content-Range",
               "The server or a proxy is at fault");
}

Error Download::recoded() const {
  return error(ErrorCode::unsupported,
               "the server or a proxy changes the Content-Encoding of ranges",
               "Switch its compression off, or download the file first");
}

ContentRange Download::checked_range(const Reply& reply) const {
  const Range asked = missing();
  const auto sent = parse_content_range(reply.header("content-range"));
  if (sent && sent->range.offset == asked.offset && sent->range.end() <= asked.end()) return *sent;
  const std::string given = sent
                                ? fmt::format("is {}-{}", sent->range.offset, sent->range.end() - 1)
                                : "is missing or unreadable";
  throw error(ErrorCode::io,
              fmt::format("the bytes {}-{} were asked for, but the reply's Content-Range {}",
                          asked.offset, asked.end() - 1, given),
              "The server or a proxy is at fault");
}

}  // namespace headrace::storage::remote
