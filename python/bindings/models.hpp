#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <tuple>
#include <vector>

#include "bindings.hpp"
#include "tensors/load/selection.hpp"

// The arguments that the bindings of models, arrays and ranks share.
namespace headrace::python {

using TypeName = std::optional<std::string_view>;

inline std::optional<DType> dtype_named(TypeName name) {
  return name ? std::optional{parse_dtype(*name)} : std::nullopt;
}

inline std::vector<std::filesystem::path> paths_of(const std::vector<nb::bytes>& names) {
  std::vector<std::filesystem::path> paths;
  for (const nb::bytes& name : names) paths.push_back(path_of(name));
  return paths;
}

/// From NumPy's basic indexing of the tensor with that name.
Slice slice_of(nb::handle index, std::string_view name);

/// The reads of selections that have their memory. They borrow from the selections' model.
std::vector<TensorRead> reads_of(const std::vector<const tensors::Selection*>& selections);

/// A name, a type, a shape, its memory and a NumPy type.
using WriteFields = std::tuple<std::string_view, std::string_view, Shape, Region, std::string_view>;

/// The result borrows from the fields.
std::vector<TensorWrite> writes_of(std::span<const WriteFields> fields);

/// An `on_progress` that runs Python's signal handlers, so that Ctrl-C abandons the save.
std::function<void(Progress)> checking_signals(GilReleased& released);

/// An `on_progress` that runs the signal handlers too, and then gives Python's `show` the bytes
/// that have moved and their total. It borrows both arguments.
std::function<void(Progress)> showing(nb::handle show, GilReleased& released);

void bind_checkpoints(nb::module_& module);
void bind_saves(nb::module_& module);
void bind_ranks(nb::module_& module);

}  // namespace headrace::python
