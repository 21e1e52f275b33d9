#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "base/text.hpp"
#include "models.hpp"
#include "storage/local/path.hpp"
#include "tensors/dtype_table.hpp"
#include "tensors/formats/safetensors.hpp"
#include "tensors/save/plan.hpp"

namespace headrace::python {
namespace {

using FormatName = std::optional<std::string>;
using Show = std::optional<nb::callable>;

std::optional<Format> format_to_save(const FormatName& name) {
  if (!name) return std::nullopt;
  for (const Format format : {Format::safetensors, Format::hrz, Format::npy, Format::npz}) {
    if (to_string(format) == *name) return format;
  }
  throw tensors::save_refusal("", "there is no format " + base::quote(*name) + " to save in",
                              "Give 'safetensors', 'hrz', 'npy' or 'npz'");
}

void make_save_options(SaveOptions* options, const FormatName& format, bool compress,
                       std::optional<std::uint64_t> max_shard_size, Metadata metadata,
                       const TransferOptions& how) {
  new (options) SaveOptions{.max_shard_size = max_shard_size,
                            .metadata = std::move(metadata),
                            .route = how.route,
                            .cache = how.cache,
                            .format = format_to_save(format),
                            .compress = compress};
}

nb::dict save_now(const nb::bytes& path, const std::vector<WriteFields>& fields,
                  SaveOptions options, const Engine& engine, const Show& show) {
  const std::vector<TensorWrite> writes = writes_of(fields);
  const std::filesystem::path name = path_of(path);
  return to_fields([&] {
    GilReleased released;
    options.on_progress = show ? showing(*show, released) : checking_signals(released);
    return save(name, writes, options, engine);
  }());
}

PendingSave save_in_background(const nb::bytes& path, const std::vector<WriteFields>& fields,
                               SaveOptions options, const Engine& engine) {
  const std::vector<TensorWrite> writes = writes_of(fields);
  const std::filesystem::path name = path_of(path);
  GilReleased released;
  options.on_progress = checking_signals(released);
  return save_async(name, writes, options, engine);
}

/// `next` gives the fields of a tensor that stays valid until its next call, and at last None.
nb::dict save_iterator(const nb::bytes& path, const nb::callable& next, SaveOptions options,
                       const Engine& engine, const Show& show) {
  const std::filesystem::path name = path_of(path);
  nb::object fields;  // The current write borrows its strings.
  return to_fields([&] {
    GilReleased released;
    options.on_progress = show ? showing(*show, released) : checking_signals(released);
    const auto next_write = [&] {
      std::optional<TensorWrite> write;
      released.holding([&] {
        fields = next();
        if (!fields.is_none()) write = writes_of(std::array{nb::cast<WriteFields>(fields)}).front();
      });
      return write;
    };
    return save_each(name, next_write, options, engine);
  }());
}

/// The drop-in's header, and the names in the order in which their data follows it.
nb::tuple safetensors_header(const nb::bytes& path, const std::vector<WriteFields>& fields,
                             const std::optional<tensors::safetensors::OrderedMetadata>& metadata) {
  std::vector<TensorInfo> infos =
      tensors::describe_writes(writes_of(fields), path_of(path).native());
  const std::string header =
      tensors::safetensors::plain_header(infos, metadata, path_of(path).native());
  nb::list names;
  for (const TensorInfo& tensor : infos) names.append(tensor.name);
  return nb::make_tuple(to_bytes(header), names);
}

}  // namespace

std::vector<TensorWrite> writes_of(std::span<const WriteFields> fields) {
  std::vector<TensorWrite> writes;
  writes.reserve(fields.size());
  for (const auto& [name, dtype, shape, memory, numpy_type] : fields) {
    writes.push_back({name, parse_dtype(dtype), shape, span_of(memory), numpy_type});
  }
  return writes;
}

std::function<void(Progress)> checking_signals(GilReleased& released) {
  return [&released](Progress) { released.check_signals(); };
}

void bind_saves(nb::module_& module) {
  nb::class_<SaveOptions>(module, "SaveOptions")
      .def("__init__", make_save_options)
      .def_rw("metadata", &SaveOptions::metadata)
      .def_rw("snapshot_limit", &SaveOptions::snapshot_limit)
      .def("follow", [](SaveOptions& options, std::optional<StreamName> stream) {
        options.stream = stream_of(stream);
      });
  module.def("save", save_now);
  module.def("save_async", save_in_background);
  module.def("save_iterator", save_iterator);
  module.def("save_format", [](const nb::bytes& path, const SaveOptions& options) {
    return to_string(
        tensors::find_save_target(path_of(path), options.format, options.compress).format);
  });
  module.def("local_path", [](const nb::bytes& path) {
    return to_bytes(storage::local_path(path_of(path), "open").native());
  });
  module.def("safetensors_header", safetensors_header, nb::arg(), nb::arg(), nb::arg().none());
  module.def("safetensors_dtype", [](std::string_view dtype) {
    return tensors::traits_of(parse_dtype(dtype)).safetensors_name;
  });
  module.def("free_snapshot_memory", free_snapshot_memory, releases_gil);
  bind_waiting<PendingSave>(module, "PendingSave", [](const PendingSave& save) -> auto& {
    return save;
  }).def("finish", [](const PendingSave& save) {
    return to_fields(without_gil([&] { return save.wait(); }));
  });
}

}  // namespace headrace::python
