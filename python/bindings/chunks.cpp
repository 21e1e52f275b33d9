#include <nanobind/stl/vector.h>

#include <utility>
#include <vector>

#include "arrays/stored_rows.hpp"
#include "bindings.hpp"
#include "models.hpp"

namespace headrace::python {
namespace {

using namespace nb::literals;
using arrays::RowRange;
using arrays::StoredRows;
using Count = std::optional<std::uint64_t>;

/// The first row and the stop.
using Bounds = std::pair<std::uint64_t, std::uint64_t>;

RowRange range_of(Bounds bounds) { return {bounds.first, bounds.second}; }

/// `stored` is an open array, or a list of paths.
void open_rows(StoredRows* rows, nb::handle stored, const Engine& engine, std::uint64_t size,
               Count count, std::optional<std::string> name, TypeName dtype, std::uint64_t start,
               Count stop, std::uint64_t overlap, std::optional<bool> raw, Shape row_shape,
               std::uint64_t offset, bool is_big_endian, Count read_ahead) {
  const ChunkOptions options{.size = size,
                             .name = std::move(name),
                             .dtype = dtype_named(dtype),
                             .start = start,
                             .stop = stop,
                             .overlap = overlap,
                             .raw = raw,
                             .row_shape = std::move(row_shape),
                             .offset = offset,
                             .is_big_endian = is_big_endian,
                             .read_ahead = read_ahead,
                             .rows = count};
  if (nb::isinstance<StoredArray>(stored)) {
    new (rows) StoredRows{nb::cast<const StoredArray&>(stored), options, engine};
    return;
  }
  const auto paths = paths_of(nb::cast<std::vector<nb::bytes>>(stored));
  opening([&] { new (rows) StoredRows{paths, options, engine}; });
}

std::optional<Bounds> after(const StoredRows& rows, std::optional<Bounds> previous) {
  const auto next = rows.cuts().after(previous ? std::optional{range_of(*previous)} : std::nullopt);
  return next ? std::optional{Bounds{next->first, next->stop}} : std::nullopt;
}

TensorInfo spec_of(const StoredRows& rows, Bounds bounds) {
  return {.dtype = rows.array().dtype,
          .shape = rows.shape_of(range_of(bounds)),
          .bytes = rows.bytes_of(range_of(bounds)),
          .numpy_type = rows.array().numpy_type};
}

Pending read(const StoredRows& rows, Bounds bounds, std::uintptr_t address,
             const TransferOptions& options, nb::object owners) {
  const RowRange range = range_of(bounds);
  const std::span memory = span_of({address, rows.bytes_of(range)});
  return {without_gil([&] { return rows.read_async(range, memory, options); }), std::move(owners)};
}

}  // namespace

void bind_chunks(nb::module_& module) {
  nb::class_<StoredRows>(module, "StoredRows")
      .def("__init__", open_rows, "stored"_a, "engine"_a, "size"_a, "rows"_a.none(),
           "name"_a.none(), "dtype"_a.none(), "start"_a, "stop"_a.none(), "overlap"_a,
           "raw"_a.none(), "row_shape"_a, "offset"_a, "is_big_endian"_a, "read_ahead"_a.none())
      .def("ahead", [](const StoredRows& rows) { return rows.cuts().ahead(); })
      .def("after", after, "previous"_a.none())
      .def("spec", spec_of)
      .def("read", read);
}

}  // namespace headrace::python
