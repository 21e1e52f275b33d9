#include "saves.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <headrace/save.hpp>

namespace headrace::python {
namespace {

using SaveNow = Report (*)(const std::filesystem::path&, std::span<const TensorWrite>,
                           const SaveOptions&, const Engine&);

/// Calls `save` or `save_async`.
template <auto Save>
auto save_by(const nb::bytes& path, const std::vector<WriteFields>& fields,
             std::optional<std::uint64_t> max_shard_size, Metadata metadata,
             const TransferOptions& how, const Engine& engine,
             std::optional<std::uint64_t> snapshot_limit) {
  const std::vector<TensorWrite> writes = writes_of(fields);
  const std::filesystem::path name = path_of(path);
  GilReleased released;
  SaveOptions options = save_options(max_shard_size, std::move(metadata), how, released);
  options.snapshot_limit = snapshot_limit;
  return Save(name, writes, options, engine);
}

nb::dict save_now(const nb::bytes& path, const std::vector<WriteFields>& fields,
                  std::optional<std::uint64_t> max_shard_size, Metadata metadata,
                  const TransferOptions& how, const Engine& engine) {
  return to_fields(save_by<static_cast<SaveNow>(save)>(path, fields, max_shard_size,
                                                       std::move(metadata), how, engine, {}));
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
  module.def("free_snapshot_memory", free_snapshot_memory, releases_gil);
  bind_waiting<PendingSave>(module, "PendingSave", [](const PendingSave& save) -> auto& {
    return save;
  }).def("finish", [](const PendingSave& save) {
    return to_fields(without_gil([&] { return save.wait(); }));
  });
}

}  // namespace headrace::python
