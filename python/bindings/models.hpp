#pragma once

#include <vector>

#include "bindings.hpp"
#include "tensors/load/selection.hpp"

namespace headrace::python {

/// The reads of selections that have their memory. They borrow from the selections' model.
std::vector<TensorRead> reads_of(const std::vector<const tensors::Selection*>& selections);

void bind_ranks(nb::module_& module);

}  // namespace headrace::python
