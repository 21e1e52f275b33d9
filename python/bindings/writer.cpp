#include <nanobind/stl/vector.h>

#include <type_traits>
#include <utility>

#include "bindings.hpp"

namespace headrace::python {
namespace {

/// A writer that Ctrl-C can interrupt. The package lets one thread at a time use it.
class InterruptibleWriter {
 public:
  InterruptibleWriter(const nb::bytes& path, std::uint64_t write_behind,
                      const TransferOptions& transfer, const Engine& engine) {
    const WriterOptions options{.write_behind = write_behind,
                                .route = transfer.route,
                                .cache = transfer.cache,
                                .on_progress = [this](Progress) { released_->check_signals(); }};
    without_gil([&, name = path_of(path)] { writer_.emplace(name, options, engine); });
  }
  InterruptibleWriter(const InterruptibleWriter&) = delete;
  InterruptibleWriter& operator=(const InterruptibleWriter&) = delete;
  ~InterruptibleWriter() { discard(); }

  void append(std::string_view dtype, Shape shape, Region memory, std::string_view numpy_type,
              std::optional<StreamName> stream) {
    const Rows rows{parse_dtype(dtype), std::move(shape), span_of(memory), numpy_type};
    waiting([&] { writer_->append(rows, stream_of(stream)); });
  }

  [[nodiscard]] std::pair<std::uint64_t, std::uint64_t> progress() const {
    const Progress now = writer_->progress();
    return {now.bytes, now.total_bytes};
  }

  nb::dict commit() {
    return to_fields(waiting([&] { return writer_->commit(); }));
  }

  void discard() {
    without_gil([&] { writer_.reset(); });
  }

 private:
  template <typename Work>
  std::invoke_result_t<Work> waiting(const Work& work) {
    GilReleased released;
    released_ = &released;
    return work();
  }

  GilReleased* released_ = nullptr;  // Valid during the calls that wait.
  std::optional<Writer> writer_;
};

}  // namespace

void bind_writer(nb::module_& module) {
  nb::class_<InterruptibleWriter>(module, "Writer")
      .def(nb::init<const nb::bytes&, std::uint64_t, const TransferOptions&, const Engine&>())
      .def("append", &InterruptibleWriter::append)
      .def("progress", &InterruptibleWriter::progress)
      .def("commit", &InterruptibleWriter::commit)
      .def("discard", &InterruptibleWriter::discard);
}

}  // namespace headrace::python
