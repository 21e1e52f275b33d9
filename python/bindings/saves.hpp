#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <tuple>
#include <vector>

#include "bindings.hpp"

// The arguments of a save, for one process and for ranks. The results borrow from them.
namespace headrace::python {

/// A name, a type, a shape, its memory and a NumPy type.
using WriteFields = std::tuple<std::string_view, std::string_view, Shape, Region, std::string_view>;

std::vector<TensorWrite> writes_of(std::span<const WriteFields> fields);

/// Their `on_progress` runs Python's signal handlers, so that Ctrl-C abandons the save.
SaveOptions save_options(std::optional<std::uint64_t> max_shard_size, Metadata metadata,
                         const TransferOptions& how, GilReleased& released);

void bind_saves(nb::module_& module);

}  // namespace headrace::python
