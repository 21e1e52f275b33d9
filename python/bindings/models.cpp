#include "models.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <tuple>

#include <fmt/core.h>

#include "tensors/catalog/catalog.hpp"
#include "tensors/dtype_table.hpp"
#include "tensors/load/layout.hpp"
#include "tensors/load/overlapping_views.hpp"
#include "tensors/load/pinning.hpp"

namespace headrace::python {
namespace {

using tensors::SelectedTensor;
using tensors::Selection;

[[noreturn]] void raise_type_error(const std::string& message) {
  PyErr_SetString(from_package("headrace._errors", "ArgumentTypeError").ptr(), message.c_str());
  throw nb::python_error{};
}

}  // namespace

Slice slice_of(nb::handle index, std::string_view name) {
  const auto number = [&](nb::handle item) -> std::int64_t {
    // NumPy takes booleans and arrays for masks and lists, which are not basic indexing.
    if (!PyBool_Check(item.ptr()) && nb::cast<int>(nb::getattr(item, "ndim", nb::int_{0})) == 0) {
      const Py_ssize_t clamped = PyNumber_AsSsize_t(item.ptr(), nullptr);
      if (PyErr_Occurred() == nullptr) return clamped;
      if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error{};
      PyErr_Clear();
    }
    raise_type_error(fmt::format(
        "cannot slice {} by {}: basic indexing takes only integers, slices, ... and None",
        tensors::quote_name(name), nb::repr(index).c_str()));
  };
  const auto bound = [&](const nb::object& item) {
    return item.is_none() ? std::nullopt : std::optional{number(item)};
  };
  Slice slice;
  const bool is_tuple = nb::isinstance<nb::tuple>(index);
  for (const nb::handle item : is_tuple ? nb::borrow<nb::tuple>(index) : nb::make_tuple(index)) {
    if (item.is_none()) {
      slice.emplace_back(NewAxis{});
    } else if (item.is(nb::ellipsis{})) {
      slice.emplace_back(Ellipsis{});
    } else if (nb::isinstance<nb::slice>(item)) {
      slice.emplace_back(Range{bound(item.attr("start")), bound(item.attr("stop")),
                               bound(item.attr("step")).value_or(1)});
    } else {
      slice.emplace_back(number(item));
    }
  }
  return slice;
}

namespace {

TensorInfo add_read(Selection& selection, std::string_view name, nb::handle index,
                    std::optional<std::string_view> dtype) {
  const auto cast = dtype_named(dtype);
  return selection.add(name, slice_of(index, name), cast).result;
}

void apply_slices(Selection& selection, const nb::dict& indices) {
  Selection::ByName<Slice> slices;
  for (const auto [key, index] : indices) {
    const auto name = nb::cast<std::string>(key);
    slices[name] = slice_of(index, name);
  }
  selection.slice(slices);
}

void apply_casts(Selection& selection, const Selection::ByName<std::string>& names) {
  Selection::ByName<DType> dtypes;
  for (const auto& [name, dtype] : names) dtypes[name] = parse_dtype(dtype);
  selection.cast(dtypes);
}

void apply_family_cast(Selection& selection, std::string_view name) {
  const DType dtype = parse_dtype(name);
  if (tensors::family_of(dtype) != tensors::Family::none) return selection.cast_family(dtype);
  raise_type_error(fmt::format("a cast to {0} must name its tensors: dtype={{name: '{0}'}}", name));
}

/// The distinct specs and places of the tensors that need memory, with their counts, and which of
/// them each tensor has. With an object for each tensor, Python's garbage collector would take
/// longer over a model of small tensors than the load does.
auto group_alike(const Selection& selection) {
  std::map<std::tuple<DType, const Shape&, const std::string&, int>, std::size_t> numbers;
  std::vector<std::tuple<TensorInfo, int, std::size_t>> groups;
  std::vector<std::size_t> members;
  for (const auto& [spec, read, place, alias_of] : selection.tensors()) {
    if (alias_of) continue;
    const auto [number, is_new] =
        numbers.try_emplace({spec.dtype, spec.shape, spec.numpy_type, place}, groups.size());
    if (is_new) groups.emplace_back(spec, place, 0);
    ++std::get<2>(groups[members.emplace_back(number->second)]);
  }
  return std::pair{std::move(groups), std::move(members)};
}

/// Takes the address of the first element of each tensor that is no alias, and perhaps its strides.
void set_memory(Selection& selection, const std::vector<std::uintptr_t>& addresses,
                const std::vector<Strides>& strides) {
  std::size_t next = 0;
  for (auto& [spec, read, place, alias_of] : selection.tensors()) {
    if (alias_of) continue;
    Region region{addresses.at(next), spec.bytes};
    if (!strides.empty() && !strides.at(next).empty() && spec.bytes > 0) {
      read.strides = strides[next];
      region.second = tensors::ReadLayout{selection.model().at(read.name), {}, read}.memory_bytes();
      const std::uint64_t item_size = spec.bytes / tensors::count_bits(spec.shape, 1).value();
      for (std::size_t axis = 0; axis < spec.shape.size(); ++axis) {
        const auto back = static_cast<std::uint64_t>(std::min<std::int64_t>(read.strides[axis], 0));
        region.first += back * (spec.shape[axis] - 1) * item_size;
      }
    }
    read.memory = span_of(region);
    ++next;
  }
}

/// Takes one object for each tensor that is no alias, and gives them under all their names.
nb::dict by_name(const Selection& selection, const nb::list& objects) {
  std::vector<nb::object> each;
  nb::dict named;
  std::size_t next = 0;
  for (const SelectedTensor& tensor : selection.tensors()) {
    each.push_back(tensor.alias_of ? each[*tensor.alias_of] : nb::object{objects[next++]});
    named[nb::cast(tensor.result.name)] = each.back();
  }
  return named;
}

/// For a part that `split` gave. A tensor's memory counts until the last of its names.
std::vector<std::uint64_t> costs_of(const Selection& selection) {
  std::vector<std::uint64_t> costs;
  for (const SelectedTensor& tensor : selection.tensors()) {
    if (tensor.alias_of) costs.back() = 0;
    costs.push_back(tensors::memory_cost(tensor.result));
  }
  return costs;
}

void bind_specs(nb::module_& module) {
  const auto make = [](TensorInfo* spec, std::string_view dtype, Shape shape, std::uint64_t bytes,
                       std::string numpy_type) {
    new (spec) TensorInfo{{}, parse_dtype(dtype), std::move(shape), bytes, std::move(numpy_type)};
  };
  nb::class_<TensorInfo>(module, "TensorSpec")
      .def("__init__", make)
      .def_ro("name", &TensorInfo::name)
      .def_prop_ro("dtype", [](const TensorInfo& spec) { return to_string(spec.dtype); })
      .def_prop_ro("shape", [](const TensorInfo& spec) { return nb::tuple{nb::cast(spec.shape)}; })
      .def_ro("nbytes", &TensorInfo::bytes)
      .def_ro("compressed_bytes", &TensorInfo::compressed_bytes)
      .def_ro("numpy_type", &TensorInfo::numpy_type)
      .def_ro("file", &TensorInfo::file)
      .def_ro("offset", &TensorInfo::offset)
      .def_ro("has_checksum", &TensorInfo::has_checksum);
}

void bind_selections(nb::module_& module) {
  using NewName = std::function<std::string(std::string_view)>;
  using NewNames = Selection::ByName<std::string>;
  nb::class_<tensors::StoredView>(module, "StoredView")
      .def_ro("name", &tensors::StoredView::name)
      .def_ro("offset", &tensors::StoredView::offset)
      .def_ro("strides", &tensors::StoredView::strides);
  nb::class_<Selection>(module, "Selection")
      .def(nb::init<Model>())
      .def(nb::init<const Selection&>())
      .def("__len__", [](const Selection& selection) { return selection.tensors().size(); })
      .def_prop_ro("model", &Selection::model, nb::rv_policy::copy)
      .def("strip_prefix", &Selection::strip_prefix)
      .def("rename", nb::overload_cast<const NewNames&>(&Selection::rename))
      .def("rename_by", nb::overload_cast<const NewName&>(&Selection::rename))
      .def("names", &Selection::names)
      .def("has", [](const Selection& selection,
                     std::string_view name) { return selection.find(name) != nullptr; })
      .def("at", &Selection::at, nb::rv_policy::copy)
      .def("model_name", &Selection::model_name)
      .def("add", add_read, nb::arg(), nb::arg().none() = nb::tuple{}, nb::arg() = nb::none())
      .def("add_all", &Selection::add_all, nb::arg(), nb::arg() = nb::none())
      .def("slice", apply_slices)
      .def("cast", apply_casts)
      .def("cast_family", apply_family_cast)
      .def("place", &Selection::place)
      .def("follow_ties", &Selection::follow_ties)
      .def("find_aliases", &Selection::find_aliases)
      .def("overlapping_views", tensors::overlapping_views)
      .def("split", &Selection::split)
      .def("group_alike", group_alike)
      .def("set_memory", set_memory)
      .def("by_name", by_name)
      .def("costs", costs_of);
}

std::vector<std::string> in_one_format(const nb::bytes& folder,
                                       const std::vector<std::string>& names) {
  return without_gil([&, path = path_of(folder)] { return tensors::in_one_format(path, names); });
}

void open_files(Model* model, const std::vector<nb::bytes>& files, const Engine& engine) {
  const auto paths = paths_of(files);
  new (model) Model{opening([&] { return Model{paths, engine}; })};
}

/// A list of what `describe` gives for each item.
template <typename Item, typename Describe>
nb::list list_of(std::span<const Item> items, Describe describe) {
  nb::list list;
  for (const Item& item : items) list.append(std::invoke(describe, item));
  return list;
}

std::uint64_t pin(const Model& model, const std::vector<std::string>& names, int gpu) {
  return without_gil([&] { return tensors::pin_tensors(model, names, Device::cuda(gpu)); });
}

Pending start(const Model& model, const std::vector<const Selection*>& selections,
              const TransferOptions& options, nb::object owners) {
  const std::vector<TensorRead> reads = reads_of(selections);
  return {without_gil([&] { return model.load_async(reads, options); }), std::move(owners)};
}

}  // namespace

std::vector<TensorRead> reads_of(const std::vector<const Selection*>& selections) {
  std::vector<TensorRead> reads;
  for (const Selection* selection : selections) {
    reads.reserve(reads.size() + selection->tensors().size());
    for (const SelectedTensor& tensor : selection->tensors()) {
      if (!tensor.alias_of) reads.push_back(tensor.read);
    }
  }
  return reads;
}

std::function<void(Progress)> showing(nb::handle show, GilReleased& released) {
  return [show, &released](Progress progress) {
    released.check_signals();
    released.holding([&] { show(progress.bytes, progress.total_bytes); });
  };
}

void bind_models(nb::module_& module) {
  const auto file_name = [](const std::filesystem::path& path) { return to_bytes(path.native()); };
  const auto pair = [](const Tie& tie) { return std::pair{tie.name, tie.to}; };
  bind_specs(module);
  module.def("in_one_format", in_one_format);
  module.def("compressed_name",
             [](std::string_view name) { return tensors::name_in(Format::hrz, name); });
  nb::class_<Model>(module, "Model")
      .def("__init__", open_files)
      .def("format", [](const Model& model) { return to_string(model.format()); })
      .def("files", [=](const Model& model) { return list_of(model.files(), file_name); })
      .def("names", [](const Model& model) { return list_of(model.tensors(), &TensorInfo::name); })
      .def("ties", [=](const Model& model) { return list_of(model.ties(), pair); })
      .def("metadata", &Model::metadata)
      .def("warning", &Model::warning)
      .def("warning_below",
           [](const Model& model, std::string_view prefix) {
             return tensors::warning_for(tensors::catalog_of(model), prefix);
           })
      .def("at", &Model::at, nb::rv_policy::copy)
      .def("has",
           [](const Model& model, std::string_view name) { return model.find(name) != nullptr; })
      .def("pin", pin)
      .def("start", start);
  bind_selections(module);
  bind_saves(module);
  bind_ranks(module);
  bind_checkpoints(module);
}

}  // namespace headrace::python
