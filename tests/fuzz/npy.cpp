#include "tensors/formats/npy.hpp"

#include "tensor_checks.hpp"

void headrace::fuzz_npy(std::string_view input) {
  using namespace tensors;
  const npy::Subject subject{"", "", input.size()};
  const std::uint64_t size = npy::header_size(input.substr(0, npy::start_size), subject);
  require_sound(npy::parse(input.substr(0, size), subject).info, input.size());
}
