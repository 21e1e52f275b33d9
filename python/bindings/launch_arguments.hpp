#pragma once

#include <list>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <headrace/kernel.hpp>

#include "base/arena.hpp"
#include "bindings.hpp"
#include "cuda/ordering.hpp"

namespace headrace::python {

class QuickReader;

/// The arguments of one call, converted by the readers of `_compute/launch_arguments.py`.
class Arguments {
 public:
  Arguments(nb::handle readers, std::size_t count) : readers_{readers} {
    list_.reserve(count);
    owners_.reserve(count);
  }

  void add(nb::handle value);

  [[nodiscard]] std::span<const Argument> list() const noexcept { return list_; }

  /// Needs no GIL. Without a stream in `options` it uses that of the arrays.
  void launch(const Kernel& kernel, LaunchOptions options) const;

 private:
  /// For a value that is no number, it returns nothing and sets `reader`.
  [[nodiscard]] std::optional<detail::Number> number_of(nb::handle value, nb::object& reader) const;
  void add_quickly(const QuickReader& reader, nb::handle value);
  void add_stream(StreamName stream);
  void add_read(nb::handle read);
  void add_array(nb::handle fields);

  nb::handle readers_;
  base::Arena<2048> arena_;
  std::pmr::vector<Argument> list_ = arena_.vector<Argument>();
  std::pmr::vector<nb::object> owners_ = arena_.vector<nb::object>();
  std::pmr::vector<StreamName> streams_ = arena_.vector<StreamName>();
  std::pmr::vector<cuda::LastUse*> last_uses_ = arena_.vector<cuda::LastUse*>();
  std::list<std::vector<detail::Number>> lists_;
  std::pair<const QuickReader*, int> last_asked_;  // For the current stream of that GPU.
  bool must_wait_ = false;  // Some memory's next user cannot be made to wait for the kernel.
};

}  // namespace headrace::python
