#include "pytorch_checks.hpp"
#include "tensors/formats/identify.hpp"

void headrace::fuzz_pytorch(std::string_view input) {
  using namespace tensors;
  const Fetch fetch = fetcher_for(input);
  if (!is_zip(input)) {
    if (!pytorch::recognises(input.substr(0, identifying_size))) return;
    return require_sound(pytorch::parse_legacy(fetch, input.size(), ""), input.size());
  }
  const auto stored_bytes = [&](const zip::Member& member) {
    return fetch_one(fetch, member.offset, member.stored_size);
  };
  const std::vector<zip::Member> members = zip::list(fetch, input.size(), "");
  require_sound(pytorch::parse_archive(members, stored_bytes, ""), input.size());
}
