#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <tuple>
#include <vector>

#include "base/size.hpp"
#include "bindings.hpp"
#include "cuda/ordering.hpp"
#include "cuda/recycler.hpp"
#include "transfer/copy.hpp"

namespace headrace::python {
namespace {

/// DLPack's code, bits and lanes.
using TypeFields = std::tuple<std::uint8_t, std::uint8_t, std::uint16_t>;

/// Shared in C++ alone, so that letting go of it needs no GIL.
struct Recycling {
  std::shared_ptr<cuda::Recycler> recycler = std::make_shared<cuda::Recycler>();
};

/// Freeing GPU memory waits for every stream, and one may be waiting for another Python thread.
class Memory : public Buffer {
 public:
  Memory(std::size_t size, int device, MemoryKind kind, const Recycling* from)
      : Buffer{size,
               device_of(device),
               {.kind = kind, .allocator = from ? from->recycler : nullptr}} {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  ~Memory() {
    if (location().device.is_host()) return;
    without_gil([&] {
      last_use_.await();
      Buffer::operator=({});
    });
  }

  cuda::LastUse& last_use() noexcept { return last_use_; }

 private:
  cuda::LastUse last_use_;
};

/// The tensor of a DLPack capsule, kept alive.
struct Borrowed {
  nb::ndarray<nb::ro> array;
  bool is_writable = false;
};

void borrow(Borrowed* borrowed, nb::handle capsule) {
  if (nb::ndarray<> writable; nb::try_cast(capsule, writable, false)) {
    new (borrowed) Borrowed{nb::ndarray<nb::ro>{writable}, true};
  } else {
    new (borrowed) Borrowed{nb::cast<nb::ndarray<nb::ro>>(capsule, false)};
  }
}

auto describe(const Borrowed& borrowed) {
  const auto& array = borrowed.array;
  const nb::dlpack::dtype type = array.dtype();
  return std::make_tuple(base::address_of(array.data()),
                         std::vector(array.shape_ptr(), array.shape_ptr() + array.ndim()),
                         std::vector(array.stride_ptr(), array.stride_ptr() + array.ndim()),
                         TypeFields{type.code, type.bits, type.lanes}, borrowed.is_writable);
}

/// Something with DLPack and, on the host, the buffer protocol. It keeps `buffer` alive.
auto export_buffer(nb::pointer_and_handle<Memory> buffer, const std::vector<std::size_t>& shape,
                   TypeFields type, int gpu) {
  const auto [code, bits, lanes] = type;
  return nb::ndarray<nb::array_api>{buffer.p->data(),
                                    shape.size(),
                                    shape.data(),
                                    buffer.h,
                                    nullptr,
                                    {code, bits, lanes},
                                    gpu < 0 ? nb::device::cpu::value : nb::device::cuda::value,
                                    std::max(gpu, 0)};
}

std::uintptr_t address_of_view(nb::handle memoryview) {
  Py_buffer view;
  if (PyObject_GetBuffer(memoryview.ptr(), &view, PyBUF_FULL_RO) != 0) throw nb::python_error{};
  const std::uintptr_t address = base::address_of(view.buf);
  PyBuffer_Release(&view);
  return address;
}

/// The driver is as fast as the engine without pageable memory, and it finishes a small copy before
/// the workers have started.
void copy_now(Region destination, Region source, std::optional<StreamName> stream) {
  const transfer::Copy both{span_of(destination), span_of(source)};
  const auto is_pageable = [](auto side) {
    return locate(side.data()).kind == MemoryKind::pageable;
  };
  if (both.source.size() >= 64 * base::mib &&
      (is_pageable(both.destination) || is_pageable(both.source))) {
    transfer::start_copies(default_engine(), {&both, 1}, stream_of(stream), transfer::Caller::waits)
        .wait();
    return;
  }
  headrace::copy(both.destination, both.source, stream_of(stream));
  if (stream) stream_of(stream)->synchronize();
}

/// A base for classes that offer the buffer protocol, which Python code cannot before 3.12.
struct Exporter {};

int get_buffer(PyObject* exporter, Py_buffer* view, int flags) {
  view->obj = nullptr;
  const nb::object memory = nb::steal(PyObject_CallMethod(exporter, "_memoryview", nullptr));
  return memory.is_valid() ? PyObject_GetBuffer(memory.ptr(), view, flags) : -1;
}

}  // namespace

void bind_arrays(nb::module_& module) {
  nb::enum_<MemoryKind>(module, "MemoryKind")
      .value("pageable", MemoryKind::pageable)
      .value("pinned", MemoryKind::pinned)
      .value("mapped", MemoryKind::mapped)
      .value("device", MemoryKind::device)
      .value("managed", MemoryKind::managed);
  nb::class_<Recycling>(module, "Recycler")
      .def(nb::init<>())
      .def("__init__",
           [](Recycling* held, std::size_t most_idle) {
             new (held) Recycling{std::make_shared<cuda::Recycler>(most_idle)};
           })
      .def("close", [](const Recycling& held) { held.recycler->close(); }, releases_gil);
  nb::class_<Memory>(module, "Buffer")
      .def(nb::init<std::size_t, int, MemoryKind, const Recycling*>(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg() = nb::none(), releases_gil)
      .def("address", [](const Memory& buffer) { return base::address_of(buffer.data()); })
      .def("last_use", &Memory::last_use, nb::rv_policy::reference_internal)
      .def("export", export_buffer);
  nb::class_<Borrowed>(module, "Borrowed").def("__init__", borrow).def("describe", describe);

  static const std::array slots{PyType_Slot{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
                                PyType_Slot{}};
  nb::class_<Exporter>(module, "Exporter", nb::type_slots(slots.data())).def(nb::init<>());

  module.def("copy", copy_now, releases_gil);
  module.def("address_of", address_of_view);
  module.def("device_of", [](std::uintptr_t address) {
    return number_of(locate(span_of({address, 0}).data()).device);
  });
}

}  // namespace headrace::python
