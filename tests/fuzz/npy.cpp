#include "tensors/formats/npy.hpp"

#include "fuzz.hpp"

void headrace::tensors::fuzz(std::string_view file) {
  const npy::Subject subject{"", "", file.size()};
  const std::uint64_t size = npy::header_size(file.substr(0, npy::start_size), subject);
  require_sound(npy::parse(file.substr(0, size), subject).info, file.size());
}
