#include "tensors/formats/safetensors.hpp"

#include "tensor_checks.hpp"
#include "tensors/formats/identify.hpp"

void headrace::fuzz_safetensors(std::string_view input) {
  using namespace tensors;
  const std::string_view start = input.substr(0, identifying_size);
  if (!is_safetensors(start) && guess_format(start, "") != Guess::safetensors) return;
  const std::uint64_t size = safetensors::header_size(input, input.size(), "");
  const auto header =
      safetensors::parse(input.substr(safetensors::length_size, size), input.size(), "");
  std::uint64_t end = safetensors::length_size + size;
  for (const Entry& entry : header.entries) {
    require_sound(entry.info, input.size());
    end += entry.info.bytes;
  }
  require(end == input.size());
}
