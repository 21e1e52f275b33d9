#include <nanobind/stl/vector.h>

#include <vector>

#include <fmt/core.h>

#include <headrace/module.hpp>

#include "base/size.hpp"
#include "bindings.hpp"
#include "cuda/ordering.hpp"
#include "launch_arguments.hpp"

namespace headrace::python {
namespace {

using namespace nb::literals;

std::uint64_t natural_of(nb::handle value, const char* name) {
  std::uint64_t number = 0;
  if (PyLong_CheckExact(value.ptr()) && nb::try_cast(value, number)) return number;
  return nb::cast<std::uint64_t>(from_package("headrace._arguments", "natural")(value, name));
}

std::optional<Dimensions> dimensions_of(nb::handle value, const char* name) {
  if (value.is_none()) return std::nullopt;
  if (!PyTuple_Check(value.ptr()) && !PyList_Check(value.ptr())) return natural_of(value, name);
  const std::size_t count = nb::len(value);
  if (count < 1 || count > 3) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "launch a kernel",
                 .cause = fmt::format("{} has {} sizes", name, count),
                 .hint = "Give one to three"}};
  }
  const auto size = [&](std::size_t at) { return at < count ? natural_of(value[at], name) : 1; };
  return Dimensions{size(0), size(1), size(2)};
}

/// A module or kernel, with the package's argument readers. It is destroyed without the GIL, since
/// unloading code waits for the GPU, which may be waiting for another Python thread.
template <typename Value>
class Held {
 public:
  Held(Value value, nb::object readers) : value_{std::move(value)}, readers_{std::move(readers)} {}
  Held(Held&&) noexcept = default;
  Held& operator=(Held&&) = delete;
  ~Held() {
    if (readers_.is_valid()) without_gil([&] { const Value last = std::move(value_); });
  }

  const Value& operator*() const noexcept { return value_; }
  const Value* operator->() const noexcept { return &value_; }
  [[nodiscard]] const nb::object& readers() const noexcept { return readers_; }

 private:
  Value value_;
  nb::object readers_;
};

void launch(const Held<Kernel>& kernel, const nb::args& values, nb::handle threads, nb::handle grid,
            nb::handle block, nb::handle shared_bytes, nb::handle stream) {
  LaunchOptions options{.threads = dimensions_of(threads, "threads"),
                        .grid = dimensions_of(grid, "grid"),
                        .block = dimensions_of(block, "block"),
                        .shared_bytes = natural_of(shared_bytes, "shared_bytes")};
  if (!stream.is_none()) {
    options.stream = stream_of(nb::cast<StreamName>(
        from_package("headrace._arguments", "stream_from")(stream, kernel->device().index())));
  }
  Arguments arguments{kernel.readers(), values.size()};
  try {
    for (const nb::handle value : values) arguments.add(value);
  } catch (const nb::python_error& error) {
    from_package("headrace._compute.launch_arguments", "place_error")(
        error.value(), kernel->signature(), arguments.list().size() + 1);
    throw;
  }
  without_gil([&] { arguments.launch(*kernel, options); });
}

double occupancy(const Held<Kernel>& kernel, nb::handle block, nb::handle shared_bytes) {
  const Dimensions sizes = dimensions_of(block, "block").value();
  const std::uint64_t dynamic = natural_of(shared_bytes, "shared_bytes");
  return without_gil([&] { return kernel->occupancy(sizes, dynamic); });
}

constexpr const char* occupancy_help =
    R"(The share of a multiprocessor's warps that this kernel can fill at once, from 0 to 1.

`block` and `shared_bytes` are as in a launch. The threads, registers and shared memory of a block
each limit how many blocks fit. It is an upper limit, which a small grid does not reach.)";

constexpr const char* kernel_help = R"(A kernel of a `Module`. Call it to launch it.

    kernel(*arguments, threads=None, grid=None, block=None, shared_bytes=0, stream=None)

The arguments are checked against `signature`. Give `threads`, the least number of threads in all,
or `grid` and `block`. Each is one to three sizes, x first. The launch is queued on `stream`, by
default the current one of the arrays' framework. `grid` is 1 by default, and a size of 0 runs
nothing. `shared_bytes` is the dynamic shared memory of each block. A kernel is thread-safe.

Parameters take these arguments:
- A typed pointer takes a contiguous, aligned array of that element type, or None. `float2*` also
  takes complex64.
- `void*` and a pointer to a struct take any array. A struct's layout is not checked, so use a NumPy
  record type with `align=True`.
- An integer or `bool` takes an integer that fits, and no float. A floating type takes any number
  that does not overflow.
- A vector type such as `int4` takes that many numbers, as a tuple or a host array.
- A struct or an enum takes bytes of its size: a NumPy record, a `ctypes` structure or a typed
  number.

A read-only array, such as JAX's, needs a `const` parameter or `In`. Pinned and mapped host memory
passes without a copy, and other host memory needs `In`, `Out` or `InOut`. A mismatch raises
`SignatureError`, and a number that does not fit raises `OutOfRangeError`. Nothing checks the
kernel's own indices.

The call returns before the kernel has run if all arrays are on the GPU and are `Array`s or belong
to PyTorch or CuPy. It waits if it has host memory, another library's array, or arrays whose current
streams differ. If you pass `stream` with PyTorch or CuPy arrays, you must order them with that
stream and keep them alive.)";

void bind_kernel(nb::module_& module) {
  nb::class_<Held<Kernel>>(module, "Kernel", kernel_help)
      .def("__call__", launch, "arguments"_a, "threads"_a = nb::none(), "grid"_a = nb::none(),
           "block"_a = nb::none(), "shared_bytes"_a = 0, "stream"_a = nb::none())
      .def_prop_ro("signature", [](const Held<Kernel>& kernel) { return kernel->signature(); })
      .def_prop_ro(
          "registers", [](const Held<Kernel>& kernel) { return kernel->registers(); }, releases_gil,
          "The registers of each thread. It needs a GPU.")
      .def_prop_ro(
          "shared_bytes", [](const Held<Kernel>& kernel) { return kernel->shared_bytes(); },
          releases_gil, "The shared memory that the source declares for a block. It needs a GPU.")
      .def("occupancy", occupancy, "block"_a, "shared_bytes"_a = 0, occupancy_help)
      .def("__repr__", [](const Held<Kernel>& kernel) {
        return fmt::format("<Kernel {}>", kernel->signature());
      });
}

using Texts = std::vector<std::string>;

void make_module(Held<Module>* place, const nb::bytes& code, bool is_path, std::optional<int> gpu,
                 std::string architecture, Texts instances, const std::vector<nb::bytes>& folders,
                 Texts flags, nb::object readers) {
  ModuleOptions options{.architecture = std::move(architecture),
                        .instances = std::move(instances),
                        .flags = std::move(flags)};
  if (gpu) options.device = device_of(*gpu);
  for (const nb::bytes& folder : folders) options.include_folders.push_back(path_of(folder));
  const std::string_view text{code.c_str(), code.size()};
  Module made = without_gil(
      [&] { return is_path ? Module::from_file(text, options) : Module{text, options}; });
  new (place) Held<Module>{std::move(made), std::move(readers)};
}

void bind_module(nb::module_& module) {
  using Self = const Held<Module>&;
  const auto kernel = [](Self self, std::string_view name) {
    return Held<Kernel>{without_gil([&] { return self->kernel(name); }), self.readers()};
  };
  const auto set = [](Self self, std::string_view name, nb::handle value) {
    Arguments arguments{self.readers(), 1};
    arguments.add(value);
    without_gil([&] { self->set(name, arguments.list().front()); });
  };
  const auto variable = [](Self self, std::string_view name) {
    const auto [memory, dtype] = self->variable(name);
    return std::pair{Region{base::address_of(memory.data()), memory.size()}, to_string(dtype)};
  };
  nb::class_<Held<Module>>(module, "Module")
      .def("__init__", make_module)
      .def("kernel", kernel)
      .def("kernels", [](Self self) { return self->kernels(); })
      .def("set", set, "name"_a, "value"_a.none())
      .def("variable", variable, releases_gil)
      .def("image", [](Self self) { return to_bytes(std::string{self->image()}); })
      .def("log", [](Self self) { return self->log(); })
      .def("device", [](Self self) { return number_of(self->device()); });
}

}  // namespace

void bind_kernels(nb::module_& module) {
  module.def("dtype_code",
             [](std::string_view name) { return static_cast<int>(parse_dtype(name)); });
  nb::class_<cuda::LastUse>(module, "LastUse")
      .def(
          "note", [](cuda::LastUse& use, StreamName stream) { use.note(*stream_of(stream)); },
          releases_gil)
      .def(
          "order_before",
          [](cuda::LastUse& use, StreamName stream) {
            return use.order_before(*stream_of(stream));
          },
          releases_gil);
  bind_kernel(module);
  bind_module(module);
}

}  // namespace headrace::python
