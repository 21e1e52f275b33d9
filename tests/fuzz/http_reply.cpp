#include <algorithm>
#include <cctype>
#include <cstdint>
#include <limits>
#include <string>

#include "base/text.hpp"
#include "fuzz.hpp"
#include "storage/remote/reply.hpp"

namespace {

using headrace::storage::remote::Reply;

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

/// libcurl splits a real reply. Here the input is a line with the status, a line with the value of
/// each header that Headrace reads, and then the body. An empty line leaves its header out.
Reply split(std::string_view text) {
  Reply reply{.status = headrace::base::parse_integer<int>(take_line(text)).value_or(0)};
  for (const char* name : {"content-range", "content-length", "content-encoding",
                           "x-amz-bucket-region", "ratelimit"}) {
    if (const auto value = take_line(text); !value.empty()) reply.headers[name] = value;
  }
  reply.error_body = text;
  return reply;
}

bool has_only_letters_digits_and(std::string_view marks, std::string_view text) {
  return std::ranges::all_of(text, [&](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           marks.find(letter) != std::string_view::npos;
  });
}

}  // namespace

void headrace::fuzz_http_reply(std::string_view input) {
  const Reply reply = split(input);
  if (const auto sent = storage::remote::parse_content_range(reply.header("content-range"))) {
    const auto [offset, length] = sent->range;
    require(length > 0 && offset < sent->total && length <= sent->total - offset);
    require(sent->total <= std::uint64_t{std::numeric_limits<std::int64_t>::max()});
  }
  require(!reply.is_partial() || reply.has_content());
  require(reply.coding() != "identity");
  require(!reply.is_transient_refusal() || reply.status >= 408 || !reply.error_body.empty());
  require(!reply.quota_renewal() || reply.is_transient_refusal());
  require(!reply.refuses_token() || !reply.error_body.empty());

  // The region becomes part of a host's name, and the status goes into messages, which must not
  // repeat a signature that the server echoes.
  require(has_only_letters_digits_and("-", reply.region()));
  const std::string status = reply.describe_status();
  require(status.size() < 80 && has_only_letters_digits_and("- ()", status));
}
