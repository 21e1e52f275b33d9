#include "base/url.hpp"

#include <string>

#include "fuzz.hpp"

void headrace::fuzz_url(std::string_view input) {
  using namespace base;
  require(percent_encode(input, "").find_first_of(":/?#@ \r\n") == std::string::npos);
  const std::string shown = without_secrets(input);
  const auto url = parse_url(input);
  if (!url) return;

  require(url->user.empty() || url->user.ends_with('@'));
  require(url->host.find_first_of("/?#") == std::string::npos);
  require(url->path.empty() || url->path.starts_with('/'));
  require(url->query.empty() || url->query.starts_with('?'));
  require(url->host.empty() || shown == url->scheme + "://" + url->host + url->path);

  // A request for the URL, or for a shard beside it, must go to the same host with the same
  // secrets.
  for (const Url& other : {*url, url->beside("shard?#@:1")}) {
    if (url->is_s3() && other.path != url->path) continue;
    const auto again = parse_url(other.text());
    require(again && again->origin() == url->origin());
    require(again->user == url->user && again->path == other.path && again->query == url->query);
  }
}
