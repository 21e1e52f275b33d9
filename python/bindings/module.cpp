#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/mapping.hpp"
#include "base/shared_library.hpp"
#include "base/size.hpp"
#include "base/text.hpp"
#include "bindings.hpp"
#include "cuda/context.hpp"
#include "platform/limits.hpp"

namespace headrace::python {
namespace {

void raise_named(const char* name, const std::string& message) {
  PyErr_SetString(from_package("headrace._errors", name).ptr(), message.c_str());
}

void raise_in_python(const std::exception_ptr& thrown) try {
  std::rethrow_exception(thrown);
} catch (const CompileError& error) {
  raise_named("CompileError",
              std::string{error.what()}.append("\n\n").append(base::trim(error.log())));
} catch (const SignatureError& error) {
  raise_named("SignatureError", base::printable(error.what()));
} catch (const Error& error) {
  const ErrorDetails& details = error.details();
  const nb::object raised = from_package("headrace._errors", "from_core")(
      to_string(error.code()), base::printable(error.what()), to_bytes(details.path),
      details.offset, details.system_error);
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

/// The name, the memory's size, the multiprocessors and the memory's bandwidth.
auto describe_gpu(int number) {
  const Device gpu = Device::cuda(number);
  return std::tuple{base::printable(cuda::name(gpu)), cuda::memory_size(gpu),
                    cuda::attribute(gpu, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                    cuda::memory_bandwidth(gpu)};
}

// Making the error runs Python, and so the handler of a signal that came during the failed call.
// nanobind would turn what that raises, such as KeyboardInterrupt, into a RuntimeError.
void translate_error(const std::exception_ptr& thrown, void* /*payload*/) try {
  raise_in_python(thrown);
} catch (nb::python_error& error) {
  error.restore();
}

}  // namespace

nb::dict to_fields(const Report& report) {
  nb::dict fields;
  fields["bytes"] = report.bytes;
  fields["stored_bytes"] = report.stored_bytes;
  fields["seconds"] = report.seconds;
  fields["target"] = to_string(report.target);
  fields["routes"] = report.routes;
  fields["cached_bytes"] = report.cached_bytes;
  fields["verified_bytes"] = report.verified_bytes;
  fields["notes"] = report.notes;
  fields["crc32c"] = report.crc32c;
  return fields;
}

}  // namespace headrace::python

NB_MODULE(_core, module) {  // NOLINT(readability-identifier-naming)
  using namespace headrace;
  using namespace headrace::python;

  nb::set_leak_warnings(false);  // A daemon thread's objects outlive the interpreter.
  nb::register_exception_translator(translate_error);
  module.attr("version") = HEADRACE_VERSION;
  module.def("parse_size", base::parse_size);
  module.def("format_size", base::format_size);
  module.def("parse_device", [](std::string_view text) { return number_of(Device::parse(text)); });
  module.def("bits_of", [](std::string_view dtype) { return bits_of(parse_dtype(dtype)); });
  module.def("available_memory",
             [] { return platform::available_memory(platform::SystemFiles{}); });
  module.def("gpu_count", gpu_count, releases_gil);
  module.def("describe_gpu", describe_gpu, releases_gil);
  module.def(
      "require_gpu", [](int gpu) { const cuda::ContextScope is_usable{Device::cuda(gpu)}; },
      releases_gil);
  module.def(
      "synchronize", [](StreamName stream) { stream_of(stream)->synchronize(); }, releases_gil);
  module.def("prefer_huge_pages",
             [](Region memory) { base::prefer_huge_pages(span_of<std::byte>(memory)); });
  module.def("set_package_folders", [](const std::vector<nb::bytes>& names) {
    std::vector<std::filesystem::path> folders;
    for (const nb::bytes& name : names) folders.push_back(path_of(name));
    base::set_package_folders(std::move(folders));
  });
  bind_transfers(module);
  bind_remote(module);
  bind_arrays(module);
  bind_chunks(module);
  bind_writer(module);
  bind_compute(module);
  bind_quick_readers(module);
  bind_kernels(module);
  bind_models(module);
  bind_stored_arrays(module);
  bind_streams(module);
}
