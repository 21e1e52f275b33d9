#include "models.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "saves.hpp"

namespace headrace::python {
namespace {

using Name = std::optional<std::string_view>;
using Bound = std::optional<std::int64_t>;

/// Of integers, `...`, None, and tuples of start, stop and step.
Slice slice_of(const nb::tuple& index) {
  Slice slice;
  for (const nb::handle item : index) {
    if (item.is_none()) {
      slice.emplace_back(NewAxis{});
    } else if (item.is(nb::ellipsis{})) {
      slice.emplace_back(Ellipsis{});
    } else if (nb::isinstance<nb::tuple>(item)) {
      const auto [start, stop, step] = nb::cast<std::tuple<Bound, Bound, Bound>>(item);
      slice.emplace_back(Range{start, stop, step.value_or(1)});
    } else {
      slice.emplace_back(nb::cast<std::int64_t>(item));
    }
  }
  return slice;
}

std::optional<DType> dtype_of(Name name) {
  return name ? std::optional{parse_dtype(*name)} : std::nullopt;
}

nb::tuple to_tuple(const Shape& shape) { return nb::tuple{nb::cast(shape)}; }

/// The first fields of the package's `Form`.
nb::tuple to_form(const TensorInfo& tensor) {
  return nb::make_tuple(to_string(tensor.dtype), to_tuple(tensor.shape), tensor.bytes,
                        tensor.numpy_type);
}

nb::tuple describe_tensor(const Model& model, std::string_view name) {
  const TensorInfo& tensor = model.at(name);
  return nb::make_tuple(to_form(tensor), tensor.file, tensor.has_checksum);
}

/// Tensors that are alike share one object. With one each, Python's garbage collector would take
/// longer over a model of small tensors than the load does.
nb::dict list_forms(const Model& model, bool in_file_order, const nb::callable& make_form) {
  std::vector<const TensorInfo*> tensors;
  for (const TensorInfo& tensor : model.tensors()) tensors.push_back(&tensor);
  if (in_file_order) {
    std::ranges::sort(tensors, {}, [](const TensorInfo* tensor) {
      return std::tuple{tensor->file, tensor->offset, tensor};
    });
  }
  std::map<std::tuple<const DType&, const Shape&, const std::string&>, nb::object> made;
  nb::dict forms;
  for (const TensorInfo* tensor : tensors) {
    nb::object& form = made[std::tie(tensor->dtype, tensor->shape, tensor->numpy_type)];
    if (!form.is_valid()) form = make_form(*to_form(*tensor));
    forms[nb::cast(tensor->name)] = form;
  }
  return forms;
}

nb::list list_files(const Model& model) {
  nb::list paths;
  for (const auto& path : model.files()) paths.append(to_bytes(path.native()));
  return paths;
}

nb::tuple measure(const Model& model, std::string_view name, const nb::tuple& index, Name dtype) {
  const TensorInfo& tensor = model.at(name);
  const Slice slice = slice_of(index);
  return nb::make_tuple(to_tuple(shape_of(tensor, slice)),
                        bytes_of(tensor, slice, dtype_of(dtype)));
}

TensorRead read_of(nb::handle name, nb::handle form, std::uintptr_t address) {
  const auto fields = nb::borrow<nb::tuple>(form);
  return {.name = nb::cast<Name>(fields[6]).value_or(nb::cast<std::string_view>(name)),
          .memory = span_of({address, nb::cast<std::size_t>(fields[2])}),
          .slice = slice_of(nb::cast<nb::tuple>(fields[4])),
          .dtype = dtype_of(nb::cast<Name>(fields[5]))};
}

Pending load(const Model& model, const nb::dict& forms,
             const std::vector<std::uintptr_t>& addresses, const TransferOptions& options,
             nb::object owners) {
  const std::vector<TensorRead> reads = reads_of(forms, addresses);
  return {without_gil([&] { return model.load_async(reads, options); }), std::move(owners)};
}

/// From tuples of a name, a form and an address, among which a name may repeat.
Pending load_each(const Model& model, const nb::list& places, const TransferOptions& options,
                  nb::object owners) {
  std::vector<TensorRead> reads;
  reads.reserve(places.size());
  for (const nb::handle place : places) {
    reads.push_back(read_of(place[0], place[1], nb::cast<std::uintptr_t>(place[2])));
  }
  return {without_gil([&] { return model.load_async(reads, options); }), std::move(owners)};
}

}  // namespace

std::vector<TensorRead> reads_of(const nb::dict& forms,
                                 const std::vector<std::uintptr_t>& addresses) {
  std::vector<TensorRead> reads;
  reads.reserve(forms.size());
  for (const auto [name, form] : forms)
    reads.push_back(read_of(name, form, addresses.at(reads.size())));
  return reads;
}

void bind_models(nb::module_& module) {
  const auto open = [](Model* model, const nb::bytes& path, const Engine& engine) {
    new (model) Model{opening([&, name = path_of(path)] { return Model{name, engine}; })};
  };
  nb::class_<Model>(module, "Model")
      .def("__init__", open)
      .def("format", [](const Model& model) { return to_string(model.format()); })
      .def("files", list_files)
      .def("metadata", &Model::metadata)
      .def("warning", &Model::warning)
      .def("forms", list_forms)
      .def("describe", describe_tensor)
      .def("has",
           [](const Model& model, std::string_view name) { return model.find(name) != nullptr; })
      .def("measure", measure)
      .def("load", load)
      .def("load_each", load_each);
  bind_saves(module);
  bind_ranks(module);
}

}  // namespace headrace::python
