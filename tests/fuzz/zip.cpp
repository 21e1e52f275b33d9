#include "tensors/formats/zip.hpp"

#include "fuzz.hpp"

void headrace::tensors::fuzz(std::string_view file) {
  const auto fetch = [&](std::uint64_t offset, std::size_t size) {
    require(offset <= file.size() && size <= file.size() - offset);
    return std::string{file.substr(offset, size)};
  };
  for (const zip::Member& member : zip::list(fetch, file.size(), "")) {
    require(member.size <= 1100 * (1 + fetch(member.offset, member.stored_size).size()));
  }
}
