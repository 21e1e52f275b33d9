#pragma once

#include <cstdint>

#include "tensors/catalog/catalog.hpp"

namespace headrace::cluster {

/// Equal on ranks that have opened the same save, even as copies of its files under other names.
[[nodiscard]] std::uint32_t fingerprint_of(const tensors::Catalog& model);

}  // namespace headrace::cluster
