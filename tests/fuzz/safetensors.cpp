#include "tensors/formats/safetensors.hpp"

#include "fuzz.hpp"
#include "tensors/formats/identify.hpp"

void headrace::tensors::fuzz(std::string_view file) {
  if (identify(file.substr(0, identifying_size), "") != FileKind::safetensors) return;
  const std::uint64_t size = safetensors::header_size(file, file.size(), "");
  const auto header =
      safetensors::parse(file.substr(safetensors::length_size, size), file.size(), "");
  std::uint64_t end = safetensors::length_size + size;
  for (const Entry& entry : header.entries) {
    require_sound(entry.info, file.size());
    end += entry.info.bytes;
  }
  require(end == file.size());
}
