#include "storage/remote/reply.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include <fmt/core.h>

#include "base/text.hpp"
#include "storage/remote/aws.hpp"

namespace headrace::storage::remote {
namespace {

constexpr std::size_t npos = std::string_view::npos;

std::string_view element_of(std::string_view xml, std::string_view tag) {
  const std::size_t start = xml.find(tag);
  if (start == npos) return {};
  xml.remove_prefix(start + tag.size());
  return xml.substr(0, xml.find('<'));
}

std::string_view code_in(std::string_view error_body) {
  constexpr std::string_view letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  const std::string_view code = element_of(error_body, "<Code>");
  return code.size() < 64 && code.find_first_not_of(letters) == npos ? code : "";
}

/// Of an item of a structured header, such as `"api";r=0;t=55`.
std::optional<unsigned> parameter_of(std::string_view item, std::string_view name) {
  for (const std::string_view parameter : base::split(item, ';')) {
    const std::size_t sign = parameter.find('=');
    if (sign != npos && base::trim(parameter.substr(0, sign)) == name) {
      return base::parse_integer<unsigned>(parameter.substr(sign + 1));
    }
  }
  return std::nullopt;
}

}  // namespace

std::string Reply::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

bool Reply::is_redirect() const noexcept {
  return !redirect.empty() && ((status >= 301 && status <= 303) || status == 307 || status == 308);
}

bool Reply::is_partial() const {
  if (status != 200) return status == 206;
  const auto length = base::parse_integer<std::uint64_t>(header("content-length"));
  if (!headers.contains("content-range") || length == 0U) return false;
  const auto sent = parse_content_range(header("content-range"));
  return !sent || length.value_or(sent->range.length) < sent->total;
}

std::string Reply::coding() const {
  const std::string name = base::lower_case(header("content-encoding"));
  return name == "identity" ? "" : name;
}

bool Reply::is_transient_refusal() const {
  return status == 408 || status == 429 || (status >= 500 && status != 501 && status != 505) ||
         code_in(error_body) == "RequestTimeout";
}

bool Reply::refuses_token() const {
  const std::string_view code = code_in(error_body);
  return code == "ExpiredToken" || code == "InvalidToken" || code == "TokenRefreshRequired";
}

std::optional<std::chrono::seconds> Reply::quota_renewal() const {
  if (status != 429) return std::nullopt;
  const std::string quotas = header("ratelimit");
  std::optional<unsigned> latest;
  for (const std::string_view quota : base::split(quotas, ',')) {
    if (parameter_of(quota, "r") == 0U) latest = std::max(latest, parameter_of(quota, "t"));
  }
  if (!latest) return std::nullopt;
  return std::chrono::seconds{*latest};
}

std::string Reply::describe_status() const {
  const std::string_view code = code_in(error_body);
  return code.empty() ? std::to_string(status) : fmt::format("{} ({})", status, code);
}

std::string Reply::region() const {
  std::string name = header("x-amz-bucket-region");
  if (name.empty()) name = element_of(error_body, "<Region>");
  return is_region(name) ? name : "";
}

std::optional<ContentRange> parse_content_range(std::string_view text) {
  constexpr std::string_view unit = "bytes ";
  if (base::lower_case(text.substr(0, unit.size())) != unit) return std::nullopt;
  text.remove_prefix(unit.size());
  const std::size_t dash = text.find('-');
  const std::size_t slash = text.find('/');
  if (slash == npos || dash > slash) return std::nullopt;
  const auto first = base::parse_integer<std::uint64_t>(text.substr(0, dash));
  const auto last = base::parse_integer<std::uint64_t>(text.substr(dash + 1, slash - dash - 1));
  const auto total = base::parse_integer<std::uint64_t>(text.substr(slash + 1));
  constexpr std::uint64_t largest = std::numeric_limits<std::int64_t>::max();
  if (!first || !last || !total || *first > *last || *last >= *total || *total > largest) {
    return std::nullopt;
  }
  return ContentRange{{*first, *last - *first + 1}, *total};
}

std::chrono::duration<double> back_off(unsigned failures, double jitter) noexcept {
  constexpr double first = 0.1;
  constexpr double longest = 5;
  const double ceiling = std::min(longest, std::ldexp(first, static_cast<int>(failures) - 1));
  return std::chrono::duration<double>{ceiling * (1 + jitter) / 2};
}

}  // namespace headrace::storage::remote
