#include "tensors/formats/zip.hpp"

#include "fuzz.hpp"

void headrace::fuzz(std::string_view input) {
  using namespace tensors;
  const auto fetch = [&](std::uint64_t offset, std::size_t size) {
    require(offset <= input.size() && size <= input.size() - offset);
    return std::string{input.substr(offset, size)};
  };
  for (const zip::Member& member : zip::list(fetch, input.size(), "")) {
    require(member.size <= 1100 * (1 + fetch(member.offset, member.stored_size).size()));
  }
}
