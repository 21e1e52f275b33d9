#pragma once

#include <cstdint>
#include <set>
#include <string_view>

#include "base/text.hpp"
#include "tensor_checks.hpp"
#include "tensors/formats/json.hpp"
#include "tensors/formats/pytorch.hpp"

namespace headrace::tensors {

/// Each tensor lies within the file under a name of its own, and the structure is JSON.
inline void require_sound(const pytorch::Contents& contents, std::uint64_t file_size) {
  std::set<std::string_view> names;
  for (const auto& [tensor, encoding] : contents.entries) {
    require(base::is_utf8(tensor.name) && names.insert(tensor.name).second);
    if (encoding.deflated) continue;
    if (encoding.strides.empty()) {
      require_sound(tensor, file_size);
      continue;
    }
    std::uint64_t last = 0;
    for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      require(encoding.strides.at(axis) <= file_size);
      last += (tensor.shape[axis] - 1) * encoding.strides[axis];
    }
    require(tensor.offset + ((last + 1) * bits_of(tensor.dtype) / 8) <= file_size);
  }
  // Python takes the escape of a lone surrogate, and this parser does not.
  const std::string& json = contents.structure.json;
  if (json.find("\\ud") == std::string::npos) {
    require(!read_json(json, [](JsonKeys, const JsonValue&) {}, 512));
  }
}

}  // namespace headrace::tensors
