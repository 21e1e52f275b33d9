// matmul and timeit.

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>

#include "bindings.hpp"

namespace headrace::python {
namespace {

/// From a path, or from memory, a type, a shape and whether that is in Fortran order.
template <typename Byte>
std::variant<std::filesystem::path, BasicMatrix<Byte>> operand_of(nb::handle operand) {
  if (nb::isinstance<nb::bytes>(operand)) return path_of(nb::borrow<nb::bytes>(operand));
  auto [memory, dtype, shape, is_fortran_order] =
      nb::cast<std::tuple<Region, std::string, Shape, bool>>(operand);
  return BasicMatrix<Byte>{span_of<Byte>(memory), parse_dtype(dtype), std::move(shape),
                           is_fortran_order};
}

MatmulInput input_of(nb::handle operand) {
  if (nb::isinstance<StoredArray>(operand)) return nb::cast<StoredArray>(operand);
  return std::visit([](auto held) { return MatmulInput{std::move(held)}; },
                    operand_of<const std::byte>(operand));
}

auto spec_of_product(nb::handle a, nb::handle b) {
  const MatmulInput left = input_of(a);
  const MatmulInput right = input_of(b);
  const TensorInfo product = opening([&] { return describe_product(left, right); });
  return std::tuple{to_string(product.dtype), product.shape, product.bytes};
}

nb::dict multiply(nb::handle a, nb::handle b, nb::handle out, const std::vector<int>& devices,
                  std::optional<std::uint64_t> memory_limit, bool tf32, bool verify,
                  std::optional<StreamName> stream, const Engine& engine) {
  const MatmulInput left = input_of(a);
  const MatmulInput right = input_of(b);
  const MatmulOutput result = operand_of<std::byte>(out);
  MatmulOptions options{
      .memory_limit = memory_limit, .tf32 = tf32, .stream = stream_of(stream), .verify = verify};
  for (const int number : devices) options.devices.push_back(device_of(number));
  const MatmulReport report = [&] {
    GilReleased released;
    options.on_progress = [&](double) { released.check_signals(); };
    const storage::remote::Interruption interruption{[&] { released.check_signals(); }};
    return matmul(left, right, result, options, engine);
  }();

  nb::dict fields = to_fields(report);
  fields["shape"] = nb::tuple{nb::cast(report.shape)};
  fields["dtype"] = to_string(report.dtype);
  fields["limit"] = to_string(report.limit);
  fields["operations"] = report.operations;
  fields["read_bytes"] = report.read_bytes;
  fields["written_bytes"] = report.written_bytes;
  fields["read_seconds"] = report.read_seconds;
  fields["arithmetic_seconds"] = report.arithmetic_seconds;
  fields["write_seconds"] = report.write_seconds;
  fields["memory_bytes"] = report.memory_bytes;
  return fields;
}

}  // namespace

void bind_compute(nb::module_& module) {
  module.def("describe_product", spec_of_product);
  module.def("matmul", multiply);
  nb::class_<Timings>(module, "Timings", "What `timeit` measured. Print it for a summary.")
      .def_ro("seconds", &Timings::seconds, "The work of one call: the median of `samples`.")
      .def_ro("noise", &Timings::noise, "The interquartile range, as a share of `seconds`.")
      .def_ro("launch_seconds", &Timings::launch_seconds, "How long the call takes to return.")
      .def_ro("first_call_seconds", &Timings::first_call_seconds,
              "The first call, with what it loads or compiles.")
      .def_ro("by_events", &Timings::by_events,
              "Whether CUDA events took the samples, and not the host's clock.")
      .def_ro("samples", &Timings::samples)
      .def("__repr__", [](const Timings& timings) { return to_string(timings); });
  module.def("timeit", [](nb::handle work, std::size_t warmup, std::optional<std::size_t> repeats,
                          std::optional<StreamName> stream, bool flush_cache) {
    GilReleased released;
    const auto call = [&] {
      released.check_signals();
      released.holding(work);
    };
    return timeit(call, {warmup, repeats, stream_of(stream), flush_cache});
  });
}

}  // namespace headrace::python
