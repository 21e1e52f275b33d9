#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include <headrace/headrace.hpp>

#include "gil.hpp"
#include "transfer/job/outcome.hpp"

// The module `headrace._core`. It takes addresses and handles as integers and trusts them: the
// package around it knows the frameworks, and checks what users pass.
namespace headrace::python {

namespace nb = nanobind;

/// An address and a size.
using Region = std::pair<std::uintptr_t, std::size_t>;

/// A handle and its GPU.
using StreamName = std::pair<std::uintptr_t, int>;

template <typename Element = std::byte>
std::span<Element> span_of(Region region) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<Element*>(region.first), region.second / sizeof(Element)};
}

/// A GPU's number, or -1 for the host.
inline Device device_of(int number) { return number < 0 ? Device::host() : Device::cuda(number); }
inline int number_of(Device device) { return device.is_host() ? -1 : device.index(); }

inline std::optional<StreamView> stream_of(std::optional<StreamName> name) {
  if (!name) return std::nullopt;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return StreamView::from_native_handle(reinterpret_cast<void*>(name->first),
                                        device_of(name->second));
}

inline std::filesystem::path path_of(const nb::bytes& path) {
  return std::string{path.c_str(), path.size()};
}

inline nb::bytes to_bytes(const std::string& text) { return nb::bytes{text.data(), text.size()}; }

/// Takes the new reference that a function of Python gave, or throws its error.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error{};
  return nb::steal(result);
}

inline nb::object from_package(const char* module, const char* name) {
  return nb::module_::import_(module).attr(name);
}

/// The keyword arguments of the package's `Report`.
nb::dict to_fields(const Report& report);

/// A transfer, and the Python objects that own its memory.
class Pending {
 public:
  Pending(Transfer transfer, nb::object owners)
      : transfer_{std::move(transfer)}, owners_{std::move(owners)} {}
  Pending(Pending&&) noexcept = default;
  Pending& operator=(Pending&&) = delete;

  /// Waits. It warns of a write's failure that no `finish` raised and no `close` can raise.
  ~Pending();

  [[nodiscard]] const Transfer& transfer() const noexcept { return transfer_; }

  /// Waits. After that the memory's owners are no longer needed, so this lets go of them.
  nb::dict finish();

 private:
  Transfer transfer_;
  nb::object owners_;
};

/// Adds `token` to a `_core.Completions` when the transfer or save ends.
void notify_at_end(transfer::Outcome& outcome, nb::handle completions, std::uint64_t token);

transfer::Outcome& outcome_of(const Transfer& transfer);
transfer::Outcome& outcome_of(const PendingSave& save);

/// Binds the methods that transfers and background saves share. `of` gets one from a `Holder`.
template <typename Holder, typename Of>
nb::class_<Holder> bind_waiting(nb::module_& module, const char* name, Of of) {
  const auto wait_for = [of](const Holder& holder, double seconds) {
    return of(holder).wait_for(std::chrono::duration_cast<std::chrono::nanoseconds>(
        std::chrono::duration<double>{seconds}));
  };
  const auto progress = [of](const Holder& holder) {
    const Progress now = of(holder).progress();
    return std::pair{now.bytes, now.total_bytes};
  };
  const auto notify = [of](const Holder& holder, nb::handle completions, std::uint64_t token) {
    notify_at_end(outcome_of(of(holder)), completions, token);
  };
  return nb::class_<Holder>(module, name)
      .def("notify", notify)
      .def("has_failed", [of](const Holder& holder) { return outcome_of(of(holder)).has_failed(); })
      .def("wait_for", wait_for, releases_gil)
      .def("done", [of](const Holder& holder) { return of(holder).done(); })
      .def(
          "cancel", [of](const Holder& holder) { of(holder).cancel(); }, releases_gil)
      .def("progress", progress);
}

void bind_arrays(nb::module_& module);
void bind_chunks(nb::module_& module);
void bind_compute(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_models(nb::module_& module);
void bind_quick_readers(nb::module_& module);
void bind_remote(nb::module_& module);
void bind_stored_arrays(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_transfers(nb::module_& module);

}  // namespace headrace::python
