#include "launch_arguments.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <tuple>
#include <vector>

#include "base/size.hpp"

namespace headrace::python {

/// Reads one framework's plain GPU arrays for a launch. It runs no Python code, which for two
/// arrays would add half of the driver's time for the launch. It needs the GIL.
class QuickReader {
 public:
  explicit QuickReader(nb::object read_slowly) : read_slowly_{std::move(read_slowly)} {}
  QuickReader(const QuickReader&) = delete;
  QuickReader& operator=(const QuickReader&) = delete;
  virtual ~QuickReader() = default;

  /// Nothing for an array that is unusual in any way. `read_slowly` takes or refuses that one.
  [[nodiscard]] virtual std::optional<detail::Array> read(nb::handle array) const = 0;

  [[nodiscard]] virtual std::uintptr_t current_stream(int gpu) const = 0;

  [[nodiscard]] nb::object read_slowly(nb::handle array) const { return read_slowly_(array); }

 private:
  nb::object read_slowly_;
};

namespace {

using detail::Number;

[[noreturn]] void raise_wrong_type(const char* name, const char* wanted, nb::handle value) {
  const nb::object error = from_package("headrace._arguments", "wrong_type")(name, wanted, value);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error{};
}

/// Exact within 64 bits, and beyond them close enough to be refused or to become a float.
Number integer_of(nb::handle integer, DType dtype) {
  int overflow = 0;
  auto value = static_cast<long double>(PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow));
  if (overflow != 0) {
    std::uint64_t bits = 0;
    const double rough = PyLong_AsDouble(integer.ptr());
    const bool is_huge = PyErr_Occurred() != nullptr;
    PyErr_Clear();
    value = nb::try_cast(integer, bits) ? static_cast<long double>(bits)
            : is_huge                   ? std::ldexp(overflow * 1.0L, 1024)
                                        : overflow * std::max(std::abs(rough), 0x1p63 + 2048);
  }
  return {.value = value, .is_integer = true, .dtype = dtype};
}

/// A name that Python has interned, and so finds without comparing text.
class Name {
 public:
  explicit Name(const char* text) : text_{checked(PyUnicode_InternFromString(text))} {}

  [[nodiscard]] nb::object of(nb::handle owner) const {
    return checked(PyObject_GetAttr(owner.ptr(), text_.ptr()));
  }

 private:
  nb::object text_;
};

detail::Array on_gpu(int gpu, std::uintptr_t address, std::size_t count, DType dtype) {
  return {.data = span_of({address, 0}).data(),
          .bytes = count * (bits_of(dtype) / 8),
          .dtype = dtype,
          .is_writable = true,
          .gpu = Device::cuda(gpu)};
}

class CuPyReader final : public QuickReader {
 public:
  /// `codes` are Headrace's, by NumPy's type.
  CuPyReader(nb::dict codes, nb::object current_stream, nb::object read_slowly)
      : QuickReader{std::move(read_slowly)},
        codes_{std::move(codes)},
        current_stream_{std::move(current_stream)} {}

  [[nodiscard]] std::optional<detail::Array> read(nb::handle array) const override {
    const nb::handle code = PyDict_GetItem(codes_.ptr(), dtype_.of(array).ptr());
    const nb::object memory = data_.of(array);
    const int gpu = nb::cast<int>(device_id_.of(memory));
    if (!code.is_valid() || gpu < 0 || c_contiguous_.of(array).ptr() != Py_True) return {};
    return on_gpu(gpu, nb::cast<std::uintptr_t>(ptr_.of(memory)),
                  nb::cast<std::size_t>(size_.of(array)), static_cast<DType>(nb::cast<int>(code)));
  }

  [[nodiscard]] std::uintptr_t current_stream(int gpu) const override {
    return nb::cast<std::uintptr_t>(ptr_.of(current_stream_(gpu)));
  }

 private:
  nb::dict codes_;
  nb::object current_stream_;
  Name c_contiguous_{"_c_contiguous"};  // `flags` would make an object of a Python class.
  Name data_{"data"};
  Name device_id_{"device_id"};
  Name dtype_{"dtype"};
  Name ptr_{"ptr"};
  Name size_{"size"};
};

/// The start of DLPack's table of C functions, in major version 1.
struct ExchangeTable {
  using Describe = int (*)(void* tensor, nb::dlpack::dltensor* description);

  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older_table;
  std::array<void (*)(), 3> owning_functions;
  Describe describe;  // May be null.
};

/// The number of elements of a C-contiguous tensor, or 0 for any other.
std::size_t dense_count(const nb::dlpack::dltensor& tensor) {
  std::int64_t count = 1;
  for (std::int32_t axis = tensor.ndim - 1; axis >= 0; --axis) {
    const std::int64_t size = tensor.shape[axis];
    if (size != 1 && tensor.strides != nullptr && tensor.strides[axis] != count) return 0;
    count *= size;
  }
  return static_cast<std::size_t>(count);
}

class TorchReader final : public QuickReader {
 public:
  /// DLPack's code, bits and lanes, and then Headrace's code.
  using Type = std::tuple<std::uint8_t, std::uint8_t, std::uint16_t, int>;

  TorchReader(ExchangeTable::Describe describe, nb::handle kind, const std::vector<Type>& types,
              nb::object current_stream, nb::object read_slowly)
      : QuickReader{std::move(read_slowly)},
        describe_{describe},
        current_stream_{std::move(current_stream)},
        is_conj_{kind.attr("is_conj")},
        is_neg_{kind.attr("is_neg")},
        storage_offset_{kind.attr("storage_offset")} {
    for (const auto& [code, bits, lanes, ours] : types) {
      types_.push_back({.theirs = {code, bits, lanes}, .ours = static_cast<DType>(ours)});
    }
  }

  [[nodiscard]] std::optional<detail::Array> read(nb::handle array) const override {
    nb::dlpack::dltensor tensor;
    if (describe_(array.ptr(), &tensor) != 0) {  // As for a sparse or a nested one.
      PyErr_Clear();
      return {};
    }
    const auto type = std::ranges::find(types_, tensor.dtype, &Pairing::theirs);
    const std::size_t count = dense_count(tensor);
    const bool is_on_gpu = tensor.device.device_type == nb::device::cuda::value;
    if (!is_on_gpu || type == types_.end() || count == 0) return {};
    // DLPack shows neither lazy negation and conjugation, nor a freed storage, whose address is 0.
    const bool is_complex = type->ours == DType::complex64 || type->ours == DType::complex128;
    if (is_neg_(array).ptr() != Py_False || (is_complex && is_conj_(array).ptr() != Py_False)) {
      return {};
    }
    const std::uintptr_t address = base::address_of(tensor.data) + tensor.byte_offset;
    if (address <= nb::cast<std::size_t>(storage_offset_(array)) * (tensor.dtype.bits / 8U)) {
      return {};
    }
    return on_gpu(tensor.device.device_id, address, count, type->ours);
  }

  [[nodiscard]] std::uintptr_t current_stream(int gpu) const override {
    return nb::cast<std::uintptr_t>(current_stream_(gpu));
  }

 private:
  struct Pairing {
    nb::dlpack::dtype theirs;
    DType ours;
  };

  ExchangeTable::Describe describe_;
  std::vector<Pairing> types_;
  nb::object current_stream_;
  nb::object is_conj_;
  nb::object is_neg_;
  nb::object storage_offset_;
};

std::unique_ptr<QuickReader> for_cupy(nb::dict codes, nb::object current_stream,
                                      nb::object read_slowly) {
  return std::make_unique<CuPyReader>(std::move(codes), std::move(current_stream),
                                      std::move(read_slowly));
}

/// Null unless PyTorch has a table of the known version. A table lasts as long as the process.
std::unique_ptr<QuickReader> for_torch(nb::handle kind, const std::vector<TorchReader::Type>& types,
                                       nb::object current_stream, nb::object read_slowly) {
  constexpr const char* name = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(kind, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (table->major_version != 1 || table->describe == nullptr) return nullptr;
  return std::make_unique<TorchReader>(table->describe, kind, types, std::move(current_stream),
                                       std::move(read_slowly));
}

}  // namespace

void Arguments::add(nb::handle value) {
  nb::object reader;
  if (value.is_none()) {
    list_.emplace_back(nullptr);
  } else if (const auto number = number_of(value, reader)) {
    list_.emplace_back(Argument::Value{*number});
  } else if (const QuickReader* quick = nullptr; nb::try_cast(reader, quick, false)) {
    add_quickly(*quick, value);
  } else {
    add_read(owners_.emplace_back(reader(value)));
  }
}

void Arguments::launch(const Kernel& kernel, LaunchOptions options) const {
  bool must_wait = must_wait_;
  if (!options.stream) {
    options.stream = streams_.empty() ? stream_of(StreamName{0, kernel.device().index()})
                                      : stream_of(streams_.front());
    for (std::size_t other = 1; other < streams_.size(); ++other) {
      stream_of(streams_[other])->synchronize();
      must_wait = true;
    }
  }
  for (cuda::LastUse* use : last_uses_) use->order_before(*options.stream);
  kernel.launch(options, list_);
  for (cuda::LastUse* use : last_uses_) use->note(*options.stream);
  if (must_wait) options.stream->synchronize();
}

std::optional<Number> Arguments::number_of(nb::handle value, nb::object& reader) const {
  if (PyLong_CheckExact(value.ptr())) return integer_of(value, DType::opaque);
  if (PyFloat_CheckExact(value.ptr())) return Number{.value = PyFloat_AsDouble(value.ptr())};
  // Subscripting would do both, but is slow for a subclass of dict.
  reader = nb::borrow(PyDict_GetItem(readers_.ptr(), value.type().ptr()));
  if (!reader.is_valid()) reader = readers_[value.type()];
  if (!PyTuple_CheckExact(reader.ptr())) return std::nullopt;
  const auto [code, is_integer] = nb::cast<std::pair<int, bool>>(reader);
  const auto dtype = static_cast<DType>(code);
  if (is_integer) return integer_of(checked(PyNumber_Long(value.ptr())), dtype);
  return Number{.value = nb::cast<double>(checked(PyNumber_Float(value.ptr()))), .dtype = dtype};
}

void Arguments::add_quickly(const QuickReader& reader, nb::handle value) {
  const std::optional<detail::Array> array = reader.read(value);
  if (!array) return add_read(owners_.emplace_back(reader.read_slowly(value)));
  const std::pair asked{&reader, array->gpu.value().index()};
  if (std::exchange(last_asked_, asked) != asked) {
    add_stream({reader.current_stream(asked.second), asked.second});
  }
  list_.emplace_back(Argument::Value{*array});
}

void Arguments::add_stream(StreamName stream) {
  if (std::ranges::count(streams_, stream) == 0) streams_.push_back(stream);
}

void Arguments::add_read(nb::handle read) {
  if (!PyList_CheckExact(read.ptr())) return add_array(read);
  std::vector<Number>& numbers = lists_.emplace_back();
  for (const nb::handle item : nb::borrow<nb::list>(read)) {
    nb::object reader;
    const auto number = number_of(item, reader);
    if (!number) raise_wrong_type("each of its items", "a number", item);
    numbers.push_back(*number);
  }
  list_.emplace_back(Argument::Value{std::span<const Number>{numbers}});
}

void Arguments::add_array(nb::handle fields) {
  const auto field = [&](Py_ssize_t at) { return nb::handle{PyTuple_GetItem(fields.ptr(), at)}; };
  const auto memory = span_of({nb::cast<std::uintptr_t>(field(0)), 0});
  const int code = nb::cast<int>(field(2));
  const int gpu = nb::cast<int>(field(3));
  list_.emplace_back(Argument::Value{
      detail::Array{.data = memory.data(),
                    .bytes = nb::cast<std::size_t>(field(1)),
                    .dtype = static_cast<DType>(code),
                    .is_record = static_cast<DType>(code) == DType::opaque,
                    .is_writable = nb::cast<bool>(field(5)),
                    .role = static_cast<detail::Role>(nb::cast<int>(field(6))),
                    .gpu = gpu < 0 ? std::nullopt : std::optional{Device::cuda(gpu)}}});
  const nb::handle order = field(4);
  if (PyLong_CheckExact(order.ptr())) {
    add_stream({nb::cast<std::uintptr_t>(order), gpu});
  } else if (order.ptr() == Py_True) {
    must_wait_ = true;
  } else if (!order.is_none()) {
    last_uses_.push_back(nb::cast<cuda::LastUse*>(order));
  }
}

void bind_quick_readers(nb::module_& module) {
  nb::class_<QuickReader>(module, "QuickReader")
      .def_static("for_cupy", for_cupy)
      .def_static("for_torch", for_torch);
}

}  // namespace headrace::python
