#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/test.hpp"

// Model files, made with no help from the library.
namespace headrace {

inline std::string as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <typename Number>
std::string as_text(const std::vector<Number>& numbers) {
  return as_text(std::as_bytes(std::span{numbers}));
}

inline std::string safetensors_file(std::string_view json, std::string_view data = "") {
  return as_text(std::vector<std::uint64_t>{json.size()}).append(json).append(data);
}

inline std::string npy_file(std::string_view dict, std::string_view data = "") {
  return ("\x93NUMPY\1" + std::string(1, '\0') +
          as_text(std::vector{static_cast<std::uint16_t>(dict.size())}))
      .append(dict)
      .append(data);
}

/// Numbers of bfloat16 with four exponents, which hold 10 bits of information in 16.
inline Bytes weights(std::size_t size, std::uint64_t seed = 1) {
  Bytes bytes = random_bytes(size, seed);
  for (std::size_t i = 1; i < size; i += 2)
    bytes[i] = (bytes[i] & std::byte{0x81}) | std::byte{0x3c};
  return bytes;
}

/// All of one tensor, by way of `device`.
inline std::string loaded(const Model& model, std::string_view name, Device device = {}) {
  Buffer memory = poisoned(model.at(name).bytes, device);
  model.load(std::vector<TensorRead>{{name, memory}});
  return as_text(download(memory));
}

}  // namespace headrace
