#include "tensors/formats/zip.hpp"

#include "tensor_checks.hpp"

void headrace::fuzz_zip(std::string_view input) {
  using namespace tensors;
  const Fetch fetch = fetcher_for(input);
  for (const zip::Member& member : zip::list(fetch, input.size(), "")) {
    require(member.size <= 1100 * (1 + fetch_one(fetch, member.offset, member.stored_size).size()));
  }
}
