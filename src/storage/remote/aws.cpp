#include "storage/remote/aws.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/shared_library.hpp"
#include "base/text.hpp"
#include "storage/remote/variables.hpp"

namespace headrace::storage::remote {
namespace {

using Section = std::map<std::string, std::string>;

/// A comment begins a line or follows white space, so that a value may hold either sign.
std::string_view without_comment(std::string_view line) {
  for (std::size_t at = 0; at < line.size(); ++at) {
    const bool begins_word = at == 0 || line[at - 1] == ' ' || line[at - 1] == '\t';
    if (begins_word && (line[at] == '#' || line[at] == ';')) return line.substr(0, at);
  }
  return line;
}

/// What is indented under a key with no value gets that key and a dot in front: "s3.endpoint_url".
std::optional<Section> section_of(std::string_view text, std::string_view kind,
                                  std::string_view name) {
  std::optional<Section> section;
  bool is_inside = false;
  std::string parent;
  std::size_t parent_depth = 0;
  for (const std::string_view whole : base::split(text, '\n')) {
    const std::string_view line = base::trim(without_comment(whole));
    if (line.starts_with('[')) {
      std::string_view title = base::trim(line.substr(1, line.find(']') - 1));
      is_inside = title.starts_with(kind);
      if (is_inside) title = base::trim(title.substr(kind.size()));
      is_inside = is_inside && (title == name || title == fmt::format("\"{}\"", name));
      if (is_inside && !section) section.emplace();
      parent.clear();
      continue;
    }
    const std::size_t sign = line.find_first_of("=:");
    if (!is_inside || sign == std::string_view::npos) continue;
    const std::size_t depth = whole.find_first_not_of(" \t");
    if (depth <= parent_depth) parent.clear();
    const std::string key = base::lower_case(base::trim(line.substr(0, sign)));
    const std::string_view value = base::trim(line.substr(sign + 1));
    (*section)[parent + key] = value;
    if (value.empty() && parent.empty()) {
      parent = key + '.';
      parent_depth = depth;
    }
  }
  return section;
}

/// The credentials file wins over the config file, and a service's endpoint over the profile's.
Section read_profile(const std::string& name) {
  std::string profile = variable({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"});
  if (profile.empty()) profile = "default";
  const std::string config = read_settings(file_named_by("AWS_CONFIG_FILE", "~/.aws/config"));
  auto settings = section_of(config, "profile ", profile);
  if (!settings && profile == "default") settings = section_of(config, "", profile);
  const auto keys =
      section_of(read_settings(file_named_by("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")),
                 "", profile);
  if (!settings && !keys && profile != "default") {
    throw unusable(name, fmt::format("AWS's files have no profile {}", base::quote(profile)),
                   "Check AWS_PROFILE");
  }
  Section merged = keys.value_or(Section{});
  if (merged.contains("aws_access_key_id")) {  // A token in the other file is another key's.
    merged.try_emplace("aws_security_token");
    merged.try_emplace("aws_session_token");
  }
  if (settings) merged.merge(*settings);
  auto services = section_of(config, "services ", merged["services"]);
  if (services && services->contains("s3.endpoint_url")) {
    merged["endpoint_url"] = services->at("s3.endpoint_url");
  }
  return merged;
}

bool is_label(std::string_view text) noexcept {
  constexpr std::size_t longest = 63;
  return !text.empty() && text.size() <= longest && std::ranges::all_of(text, [](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9') || letter == '-';
  });
}

bool is_ip_address(std::string_view host) noexcept {
  return host.starts_with('[') || host.find_first_not_of("0123456789.:") == std::string_view::npos;
}

/// A certificate covers one label in front of the server's name, so only plain HTTP allows dots.
bool fits_before_host(std::string_view bucket, const base::Url& server) {
  const auto fits = [](std::string_view label) {
    return is_label(label) && !label.starts_with('-') && !label.ends_with('-');
  };
  constexpr std::size_t shortest = 3;
  if (bucket.size() < shortest || is_ip_address(server.host)) return false;
  if (fits(bucket)) return true;
  const auto labels = base::split(bucket, '.');
  return server.scheme == "http" && !is_ip_address(bucket) && std::ranges::all_of(labels, fits) &&
         std::ssize(labels) == std::ranges::count(bucket, '.') + 1;
}

/// AWS's partitions, by the start of their regions' names. GovCloud has the usual domain.
std::string_view domain_of(std::string_view region) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> partitions{{
      {"cn-", "amazonaws.com.cn"},
      {"eusc-", "amazonaws.eu"},
      {"us-iso-", "c2s.ic.gov"},
      {"us-isob-", "sc2s.sgov.gov"},
      {"eu-isoe-", "cloud.adc-e.uk"},
      {"us-isof-", "csp.hci.ic.gov"},
  }};
  for (const auto& [start, domain] : partitions) {
    if (region.starts_with(start)) return domain;
  }
  return "amazonaws.com";
}

base::Url server_of(const AwsSettings& settings) {
  if (auto endpoint = base::parse_url(settings.endpoint)) return std::move(*endpoint);
  return {.scheme = "https",
          .host = fmt::format("s3{}{}.{}.{}", settings.uses_fips ? "-fips" : "",
                              settings.uses_dual_stack ? ".dualstack" : "", settings.region,
                              domain_of(settings.region))};
}

void note_key_sources(AwsSettings& settings, Section profile) {
  settings.has_key_in_variables = !settings.key_id.empty();
  settings.names_role = !variable({"AWS_WEB_IDENTITY_TOKEN_FILE"}).empty();
  for (const char* key : {"role_arn", "sso_session", "sso_start_url", "login_session"}) {
    settings.names_role = settings.names_role || !profile[key].empty();
  }
  settings.is_in_container =
      !variable({"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"})
           .empty();
  settings.credential_process = profile["credential_process"];
  for (const auto& [key, value] : profile) settings.profile += fmt::format("{}={}\n", key, value);
}

void check(const AwsSettings& settings, const std::string& name) {
  if (settings.key_id.empty() != settings.secret.empty()) {
    throw unusable(name, "only half of an AWS key is set",
                   "Set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");
  }
  if (!is_region(settings.region)) {
    throw unusable(name, fmt::format("{} is no region's name", base::quote(settings.region)),
                   "Set AWS_REGION to one such as us-east-1");
  }
  const auto endpoint = base::parse_url(settings.endpoint);
  if (!settings.endpoint.empty() &&
      (!endpoint || endpoint->is_s3() || !endpoint->user.empty() || !endpoint->query.empty())) {
    throw unusable(name, "the S3 endpoint is not a plain http or https URL",
                   "Set AWS_ENDPOINT_URL to one such as https://host:9000");
  }
}

constexpr std::size_t digest_size = 32;

/// The functions of OpenSSL's that are used. They are the same in every release since 1.1.
struct Crypto {
  base::SharedLibrary library;

  void* (*sha256)(const void* data, std::size_t size, void* digest) = library.required("SHA256");
  const void* (*sha256_method)() = library.required("EVP_sha256");
  void* (*hmac)(const void* method, const void* key, int key_size, const void* data,
                std::size_t size, void* digest, unsigned* digest_size) = library.required("HMAC");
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
    Crypto found{base::SharedLibrary{name}};
    if (found.library.problem().empty()) return found;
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

AwsSettings AwsSettings::from_environment(const std::string& name) {
  Section profile = read_profile(name);
  const auto setting = [&](std::initializer_list<const char*> variables, const char* key) {
    const std::string value = variable(variables);
    return value.empty() ? profile[key] : value;
  };
  const auto is_on = [&](const char* variable_name, const char* key) {
    return base::lower_case(setting({variable_name}, key)) == "true";
  };
  AwsSettings settings{
      .key_id = variable({"AWS_ACCESS_KEY_ID"}),
      .secret = variable({"AWS_SECRET_ACCESS_KEY"}),
      .session_token = variable({"AWS_SECURITY_TOKEN", "AWS_SESSION_TOKEN"}),
      .region = setting({"AWS_REGION", "AWS_DEFAULT_REGION"}, "region"),
      .endpoint = setting({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, "endpoint_url"),
      .ca_file = setting({"AWS_CA_BUNDLE"}, "ca_bundle"),
      .addressing_style = setting({"s3.addressing_style"}, "s3.addressing_style"),
      .uses_fips = is_on("AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint"),
      .uses_dual_stack = is_on("AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint") ||
                         base::lower_case(profile["s3.use_dualstack_endpoint"]) == "true"};
  if (is_on("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "ignore_configured_endpoint_urls")) {
    settings.endpoint.clear();
  }
  note_key_sources(settings, profile);
  if (settings.key_id.empty() && settings.secret.empty()) {
    settings.key_id = profile["aws_access_key_id"];
    settings.secret = profile["aws_secret_access_key"];
    settings.session_token = profile["aws_security_token"];
    if (settings.session_token.empty()) settings.session_token = profile["aws_session_token"];
  }
  if (settings.region.empty() || settings.region == "aws-global") settings.region = "us-east-1";
  check(settings, name);
  return settings;
}

bool is_region(std::string_view text) { return is_label(base::lower_case(text)); }

void require_general_bucket(const base::Url& object, const AwsSettings& settings,
                            const std::string& name) {
  const auto refuse = [&](const char* kind, const char* hint) {
    throw Error{{.code = ErrorCode::unsupported,
                 .operation = "open",
                 .path = name,
                 .cause = fmt::format("{} cannot be read by an s3 URL", kind),
                 .hint = hint}};
  };
  constexpr const char* presign = "Use a pre-signed URL, as `aws s3 presign` makes";
  const std::string& bucket = object.host;
  if (bucket.ends_with("--x-s3") || bucket.ends_with("--xa-s3") ||
      server_of(settings).host.find("s3express-") != std::string::npos) {
    refuse("a directory bucket of S3 Express", presign);
  }
  if (bucket.ends_with("--op-s3")) refuse("an access point of S3 on Outposts", presign);
  if (bucket.starts_with("arn:")) {
    refuse("an ARN", "Give the bucket's name or the access point's alias, or a pre-signed URL");
  }
}

std::string address_of(const base::Url& object, const AwsSettings& settings) {
  const std::string key = base::percent_encode(object.path, "/");
  const std::string bucket = base::percent_encode(object.host, "%");
  base::Url server = server_of(settings);
  if (server.path.ends_with('/')) server.path.pop_back();
  const bool wants_host = settings.endpoint.empty() ? settings.addressing_style != "path"
                                                    : settings.addressing_style == "virtual";
  if (wants_host && fits_before_host(bucket, server)) {
    server.host = fmt::format("{}.{}", bucket, server.host);
  } else {
    server.path += '/' + bucket;
  }
  return server.origin() + server.path + key;
}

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
