#pragma once

#include <cstdint>
#include <vector>

#include "bindings.hpp"

// The arguments of a load, for one process and for ranks. The results borrow from them.
namespace headrace::python {

/// From the package's `Form`s by name, and an address for each.
std::vector<TensorRead> reads_of(const nb::dict& forms,
                                 const std::vector<std::uintptr_t>& addresses);

void bind_ranks(nb::module_& module);

}  // namespace headrace::python
