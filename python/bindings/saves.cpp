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

using SaveNow = Report (*)(const std::filesystem::path&, std::span<const TensorWrite>,
                           const SaveOptions&, const Engine&);

using FormatName = std::optional<std::string>;

std::optional<Format> format_to_save(const FormatName& name) {
  if (!name) return std::nullopt;
  for (const Format format : {Format::safetensors, Format::hrz, Format::npy, Format::npz}) {
    if (to_string(format) == *name) return format;
  }
  throw tensors::save_refusal("", "there is no format " + base::quote(*name) + " to save in",
                              "Give 'safetensors', 'hrz', 'npy' or 'npz'");
}

/// Calls `save` or `save_async`.
template <auto Save>
auto save_by(const nb::bytes& path, const std::vector<WriteFields>& fields,
             std::optional<std::uint64_t> max_shard_size, Metadata metadata,
             const TransferOptions& how, const Engine& engine, const FormatName& format,
             bool compress, std::optional<std::uint64_t> snapshot_limit,
             const std::optional<nb::callable>& show) {
  const std::vector<TensorWrite> writes = writes_of(fields);
  const std::filesystem::path name = path_of(path);
  GilReleased released;
  SaveOptions options = save_options(max_shard_size, std::move(metadata), how, released);
  options.snapshot_limit = snapshot_limit;
  options.format = format_to_save(format);
  options.compress = compress;
  if (show) options.on_progress = showing(*show, released);
  return Save(name, writes, options, engine);
}

nb::dict save_now(const nb::bytes& path, const std::vector<WriteFields>& fields,
                  std::optional<std::uint64_t> max_shard_size, Metadata metadata,
                  const TransferOptions& how, const Engine& engine, const FormatName& format,
                  bool compress, const std::optional<nb::callable>& show) {
  return to_fields(save_by<static_cast<SaveNow>(save)>(
      path, fields, max_shard_size, std::move(metadata), how, engine, format, compress, {}, show));
}

/// `next` gives the fields of a tensor that stays valid until its next call, and at last None.
nb::dict save_iterator(const nb::bytes& path, const nb::callable& next,
                       std::optional<std::uint64_t> max_shard_size, Metadata metadata,
                       const TransferOptions& how, const Engine& engine, const FormatName& format,
                       bool compress, const std::optional<nb::callable>& show) {
  const std::filesystem::path name = path_of(path);
  nb::object fields;  // The current write borrows its strings.
  Report report;
  {
    GilReleased released;
    SaveOptions options = save_options(max_shard_size, std::move(metadata), how, released);
    options.format = format_to_save(format);
    options.compress = compress;
    if (show) options.on_progress = showing(*show, released);
    const auto next_write = [&] {
      std::optional<TensorWrite> write;
      released.holding([&] {
        fields = next();
        if (!fields.is_none()) write = writes_of(std::array{nb::cast<WriteFields>(fields)}).front();
      });
      return write;
    };
    report = save_each(name, next_write, options, engine);
  }
  return to_fields(report);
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

SaveOptions save_options(std::optional<std::uint64_t> max_shard_size, Metadata metadata,
                         const TransferOptions& how, GilReleased& released) {
  return {.max_shard_size = max_shard_size,
          .metadata = std::move(metadata),
          .stream = how.stream,
          .route = how.route,
          .cache = how.cache,
          .on_progress = [&released](Progress) { released.check_signals(); }};
}

void bind_saves(nb::module_& module) {
  module.def("save", save_now);
  module.def("save_async", save_by<save_async>);
  module.def("save_iterator", save_iterator);
  module.def("save_format", [](const nb::bytes& path, const FormatName& format, bool compress) {
    return to_string(
        tensors::find_save_target(path_of(path), format_to_save(format), compress).format);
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
