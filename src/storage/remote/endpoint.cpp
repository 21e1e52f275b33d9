#include "storage/remote/endpoint.hpp"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <ctime>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/text.hpp"
#include "storage/remote/aws.hpp"
#include "storage/remote/variables.hpp"

namespace headrace::storage::remote {
namespace {

bool has_control_character(std::string_view text) {
  return std::ranges::any_of(text, [](unsigned char byte) { return byte < ' ' || byte == 0x7f; });
}

template <typename Number>
Number number_in(const char* setting, Number usual, Number least, Number most,
                 const std::string& name) {
  const std::string text = variable({setting});
  if (text.empty()) return usual;
  Number value{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc{} && *stop == '\0' && value >= least && value <= most) return value;
  throw unusable(name, fmt::format("{} is {}", setting, base::quote(text)),
                 fmt::format("Give a number from {} to {}", least, most));
}

std::optional<std::vector<long>> statuses_to_retry() {
  const std::string list = variable({"http.status_codes"});
  if (list.empty()) return std::nullopt;
  std::vector<long> statuses;
  for (const std::string_view entry : base::split(list, ',')) {
    if (const auto status = base::parse_integer<long>(entry)) statuses.push_back(*status);
  }
  return statuses;
}

RetryPolicy retry_policy_for(const std::string& name) {
  const RetryPolicy usual;
  const double seconds =
      number_in("HEADRACE_HTTP_TIMEOUT", usual.timeout.count(), 0.01, 3600.0, name);
  return {.timeout = std::chrono::duration<double>{seconds},
          .attempts = number_in("HEADRACE_HTTP_ATTEMPTS", usual.attempts, 1U, 100U, name),
          .statuses = statuses_to_retry()};
}

/// Such a URL gets no further credentials, since servers refuse two kinds at once.
bool has_own_credentials(const base::Url& url) {
  const std::string query = base::lower_case(url.query);
  const auto has = [&](const char* text) { return query.find(text) != std::string::npos; };
  return !url.user.empty() || has("signature=") || has("&sig=") || has("?sig=");
}

/// The system's file is named, since the libcurl that a process has loaded, such as Julia's, may
/// know another or none.
std::string default_ca_file() {
  std::string named = variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  if (!named.empty()) return named;
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (::access(path, R_OK) == 0) return path;
  }
  return {};
}

}  // namespace

Endpoint::Endpoint(const base::Url& url)
    : url_{url}, name_{base::without_secrets(url.text())}, retry_policy_{retry_policy_for(name_)} {
  if (url.host.empty()) throw unusable(name_, "the URL names no host or bucket", "");
  if (url.is_s3()) {
    if (!url.user.empty()) {
      throw unusable(name_, "an s3 URL cannot hold a key",
                     "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    }
    aws_ = AwsSettings::from_environment(name_);
    require_general_bucket(url, *aws_, name_);
    key_source_ = KeySource::for_settings(*aws_);
    ca_file_ = aws_->ca_file;
    address_ = address_of(url, *aws_);
  } else {
    if (has_control_character(url.text())) {
      throw unusable(name_, "the URL holds a control character", "Check for a line's end");
    }
    if (url.has_unclear_host()) {
      throw unusable(name_, "the URL's password holds a '/', '?' or '#', or its port is no number",
                     "In a password, write those as %2F, %3F and %23");
    }
    if (!has_own_credentials(url)) token_ = bearer_token_for(url, name_);
    hub_ = hub_origins();
    // As a browser does, with spaces and letters beyond ASCII.
    address_ = url.scheme + "://" + url.user + url.host +
               base::percent_encode(url.path + url.query, "%/?:@!$&'()*+,;=[]");
  }
  if (has_control_character(aws_ ? aws_->key_id + aws_->session_token : token_.value)) {
    throw unusable(name_, "a key or token holds a control character", "Copy it again, as one line");
  }
  if (ca_file_.empty()) ca_file_ = default_ca_file();
}

void Endpoint::move_to_region(const std::string& region) {
  aws_.value().region = region;
  address_ = address_of(url_, *aws_);
}

bool Endpoint::is_own(const base::Url& url) const {
  return url.origin() == base::parse_url(address_).value().origin();
}

bool Endpoint::is_resolver(const std::string& address) const {
  const base::Url url = base::parse_url(address).value();
  return includes(hub_, url) && url.path.find("/resolve/") != std::string::npos;
}

Call Endpoint::unsigned_call(const std::string& address) const {
  // Ranges count the bytes as they are sent. Proxies rewrite this header, so it is never signed.
  Call call{.address = address,
            .headers = {"Accept-Encoding: identity"},
            .ca_file = ca_file_,
            .timeout = retry_policy_.timeout};
  base::Url url = base::parse_url(address).value();
  if (has_own_credentials(url)) return call;
  if (!url_.user.empty() && is_own(url)) {
    url.user = url_.user;
    call.address = url.text();
  }
  if (includes(token_.origins, url))
    call.headers.push_back("Authorization: Bearer " + token_.value);
  return call;
}

Call Endpoint::call(const std::string& address, Range range) const {
  Call call = unsigned_call(address);
  const std::string bytes = fmt::format("bytes={}-{}", range.offset, range.end() - 1);
  const base::Url url = base::parse_url(address).value();
  std::optional<AwsSettings> signer =
      is_own(url) && !has_own_credentials(url) ? aws_ : std::nullopt;
  if (signer && key_source_) call.key = key_source_->current();
  if (signer && call.key) {
    signer->key_id = call.key->key_id;
    signer->secret = call.key->secret;
    signer->session_token = call.key->session_token;
  }
  if (signer && !signer->key_id.empty()) {
    const auto headers = signed_headers(url, bytes, *signer, std::time(nullptr));
    call.headers.insert(call.headers.end(), headers.begin(), headers.end());
  } else {
    call.headers.push_back("Range: " + bytes);
  }
  return call;
}

Call Endpoint::resolving_call(const std::string& address) const {
  Call call = unsigned_call(address);
  call.wants_content = false;
  return call;
}

std::string Endpoint::key_failure() const {
  const std::string failure = key_source_ ? key_source_->failure() : "";
  if (failure.empty()) return {};
  return fmt::format("Getting an AWS key failed: {}. `aws sts get-caller-identity` may tell more",
                     base::printable(failure));
}

std::string Endpoint::access_hint() const {
  if (std::string failure = key_failure(); !failure.empty()) return failure;
  if (aws_) {
    return aws_->key_id.empty() && !(key_source_ && key_source_->current())
               ? "No AWS key was found. Set one, as `aws configure export-credentials` does. A "
                 "role "
                 "or single sign-on needs botocore in Python, and a credential_process elsewhere"
               : "Check the AWS key and its rights, this machine's clock, and the object's name";
  }
  if (!token_.value.empty()) return "Check the token and its rights";
  if (has_own_credentials(url_)) return "Check that the URL is whole, and has not expired";
  if (includes(hub_, url_)) {
    return "Check the repository's name. If it is private or gated, set HF_TOKEN, and leave "
           "HF_HUB_DISABLE_IMPLICIT_TOKEN unset";
  }
  return fmt::format(
      "{}If it needs a token, set HEADRACE_BEARER_TOKEN, and list {} in HEADRACE_BEARER_ORIGINS",
      url_.query.empty() ? "" : "Check that the URL is whole, and has not expired. ",
      base::printable(url_.origin()));
}

}  // namespace headrace::storage::remote
