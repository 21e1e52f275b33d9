#include "storage/remote/signature.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/shared_library.hpp"
#include "base/text.hpp"

namespace headrace::storage::remote {
namespace {

constexpr std::size_t digest_size = 32;

/// The functions of OpenSSL's that are used. They are the same in every release since 1.1.
struct Crypto {
  void* (*sha256)(const void* data, std::size_t size, void* digest) = nullptr;
  const void* (*sha256_method)() = nullptr;
  void* (*hmac)(const void* method, const void* key, int key_size, const void* data,
                std::size_t size, void* digest, unsigned* digest_size) = nullptr;
};

Error cannot_sign(std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::unsupported,
                .operation = "sign a request for S3",
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

/// Through libcurl first, which finds the copy that it has loaded, of whatever release.
Crypto load_crypto() {
  for (const char* name : {"libcurl.so.4", "libcrypto.so.3", "libcrypto.so.1.1"}) {
    base::SharedLibrary library{name};
    const Crypto found{.sha256 = library.required("SHA256"),
                       .sha256_method = library.required("EVP_sha256"),
                       .hmac = library.required("HMAC")};
    if (library.problem().empty()) return found;
  }
  throw cannot_sign("OpenSSL's libcrypto is not installed",
                    "Install the package openssl, or use a pre-signed URL");
}

const Crypto& crypto() {
  static const Crypto loaded = load_crypto();
  return loaded;
}

void require_digest(const void* result) {
  if (result != nullptr) return;
  throw cannot_sign("OpenSSL refuses to compute HMAC-SHA256",
                    "Check its configuration, or use a pre-signed URL");
}

std::string sha256(std::string_view text) {
  std::string digest(digest_size, '\0');
  require_digest(crypto().sha256(text.data(), text.size(), digest.data()));
  return digest;
}

std::string hmac(std::string_view key, std::string_view text) {
  std::string digest(digest_size, '\0');
  require_digest(crypto().hmac(crypto().sha256_method(), key.data(), static_cast<int>(key.size()),
                               text.data(), text.size(), digest.data(), nullptr));
  return digest;
}

std::string hexadecimal(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return text;
}

std::string timestamp(std::time_t now) {
  std::tm parts{};
  ::gmtime_r(&now, &parts);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%Y%m%dT%H%M%SZ", &parts)};
}

/// Only a redirect gives a signed request a query.
std::string canonical_query(std::string_view query) {
  if (query.empty()) return {};
  std::vector<std::pair<std::string_view, std::string_view>> fields;
  for (const std::string_view field : base::split(query.substr(1), '&')) {
    const std::size_t sign = std::min(field.find('='), field.size());
    fields.emplace_back(field.substr(0, sign), field.substr(std::min(sign + 1, field.size())));
  }
  std::ranges::sort(fields);
  std::string text;
  for (const auto& [name, value] : fields) {
    text += fmt::format("{}{}={}", text.empty() ? "" : "&", name, value);
  }
  return text;
}

}  // namespace

std::vector<std::string> signed_headers(const base::Url& url, const std::string& range,
                                        const AwsSettings& settings, std::time_t now) {
  const std::string time = timestamp(now);
  const std::string empty_body = hexadecimal(sha256(""));
  std::map<std::string_view, std::string> fields{{"host", url.normal_host()},
                                                 {"range", range},
                                                 {"x-amz-content-sha256", empty_body},
                                                 {"x-amz-date", time}};
  if (!settings.session_token.empty()) fields["x-amz-security-token"] = settings.session_token;

  std::vector<std::string> headers;
  std::string lines;
  std::string names;
  for (const auto& [name, value] : fields) {
    headers.push_back(fmt::format("{}: {}", name, value));
    lines += fmt::format("{}:{}\n", name, value);
    names += fmt::format("{}{}", names.empty() ? "" : ";", name);
  }
  const std::string request =
      fmt::format("GET\n{}\n{}\n{}\n{}\n{}", url.path.empty() ? "/" : url.path,
                  canonical_query(url.query), lines, names, empty_body);

  const std::string scope =
      fmt::format("{}/{}/s3/aws4_request", time.substr(0, time.find('T')), settings.region);
  std::string key = "AWS4" + settings.secret;
  for (const std::string_view part : base::split(scope, '/')) key = hmac(key, part);
  const std::string signature = hmac(
      key, fmt::format("AWS4-HMAC-SHA256\n{}\n{}\n{}", time, scope, hexadecimal(sha256(request))));
  headers.push_back(fmt::format(
      "Authorization: AWS4-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={}",
      settings.key_id, scope, names, hexadecimal(signature)));
  return headers;
}

}  // namespace headrace::storage::remote
