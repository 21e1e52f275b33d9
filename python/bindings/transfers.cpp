#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include <mutex>
#include <tuple>
#include <vector>

#include "base/descriptor.hpp"
#include "base/system_error.hpp"
#include "base/url.hpp"
#include "bindings.hpp"
#include "cuda/ordering.hpp"
#include "storage/local/path.hpp"
#include "storage/remote/variables.hpp"
#include "tensors/save/background_saves.hpp"
#include "transfer/access.hpp"
#include "transfer/copy.hpp"

namespace headrace::python {
namespace {

using namespace nb::literals;
using Name = std::optional<std::string_view>;
using Options = const TransferOptions&;

/// As the C++ extent, with the address as a number.
using ExtentFields = std::tuple<const File*, std::uint64_t, std::uint64_t, std::uintptr_t,
                                std::uint64_t, std::uint64_t, std::uint64_t>;

template <typename Memory>
std::vector<BasicExtent<Memory>> extents_of(const std::vector<ExtentFields>& fields) {
  std::vector<BasicExtent<Memory>> extents;
  extents.reserve(fields.size());
  for (const auto& [file, offset, length, address, count, file_stride, memory_stride] : fields) {
    extents.push_back(
        {file, offset, length, span_of({address, 0}).data(), count, file_stride, memory_stride});
  }
  return extents;
}

template <typename Start>
Pending start(nb::object owners, const Start& start_transfer) {
  return {without_gil(start_transfer), std::move(owners)};
}

void make_options(TransferOptions* options, std::optional<StreamName> stream, bool enqueue,
                  Name route, Name cache, bool durable, bool checksum, bool verify,
                  bool unsafe_casting) {
  TransferOptions made{.stream = stream_of(stream),
                       .enqueue = enqueue,
                       .durable = durable,
                       .checksum = checksum,
                       .verify = verify};
  if (unsafe_casting) made.casting = Casting::unsafe;
  if (route) made.route = parse_route(*route);
  if (cache) made.cache = parse_cache(*cache);
  new (options) TransferOptions{std::move(made)};
}

void make_engine(Engine* engine, unsigned threads, std::optional<std::size_t> staging_limit,
                 std::string_view route, std::string_view cache) {
  EngineOptions options{
      .threads = threads, .route = parse_route(route), .cache = parse_cache(cache)};
  options.staging_limit = staging_limit.value_or(options.staging_limit);
  new (engine) Engine{std::move(options)};
}

nb::list counters_of(const Engine& engine) {
  nb::list rows;
  for (const Counters& row : engine.counters()) {
    rows.append(nb::make_tuple(to_string(row.route), to_string(row.device),
                               row.direction == Direction::read ? "read" : "write", row.operations,
                               row.bytes, row.errors, row.size_bytes, row.latency_nanoseconds));
  }
  return rows;
}

/// Each pair is a destination and its source.
Pending start_copies(const Engine& engine, const std::vector<std::pair<Region, Region>>& pairs,
                     std::optional<StreamName> stream, nb::object owners) {
  std::vector<transfer::Copy> copies;
  copies.reserve(pairs.size());
  for (const auto& [to, from] : pairs) copies.push_back({span_of(to), span_of(from)});
  return start(std::move(owners), [&] {
    return transfer::start_copies(engine, copies, stream_of(stream), transfer::Caller::goes_on);
  });
}

void bind_engine(nb::module_& module) {
  using Extents = const std::vector<ExtentFields>&;
  nb::class_<Engine>(module, "Engine")
      .def("__init__", make_engine, "threads"_a, "staging_limit"_a.none(), "route"_a, "cache"_a)
      .def("options",
           [](const Engine& engine) {
             const EngineOptions& set = engine.options();
             return std::tuple{set.threads, set.staging_limit, to_string(set.route),
                               to_string(set.cache)};
           })
      .def("counters", counters_of)
      .def("copy", start_copies)
      .def("read",
           [](const Engine& engine, Extents extents, Options options, nb::object owners) {
             return start(std::move(owners),
                          [&] { return engine.read_async(extents_of<void>(extents), options); });
           })
      .def("write", [](const Engine& engine, Extents extents, Options options, nb::object owners) {
        return start(std::move(owners),
                     [&] { return engine.write_async(extents_of<const void>(extents), options); });
      });
  module.def("default_engine", [] { return default_engine(); });
}

/// Does a small transfer on this thread. Ctrl-C cannot interrupt that, so if the stream is busy it
/// does nothing and returns None.
template <auto Method>
std::optional<nb::dict> move_now(const File& file, Region region, std::uint64_t offset,
                                 Options options) {
  const auto report = without_gil([&]() -> std::optional<Report> {
    const std::span memory = span_of(region);
    const StreamView stream =
        options.stream ? *options.stream : cuda::default_stream(locate(memory.data()).device);
    if (!stream.device().is_host() && (cuda::is_capturing(stream) || !stream.done())) return {};
    return (file.*Method)(memory, offset, options);
  });
  return report ? std::optional{to_fields(*report)} : std::nullopt;
}

template <auto Method>
Pending start_range(const File& file, Region memory, std::uint64_t offset, Options options,
                    nb::object owners) {
  return start(std::move(owners), [&] { return (file.*Method)(span_of(memory), offset, options); });
}

template <auto Method>
Pending start_ranges(const File& file, Region memory, Region offsets, std::optional<Region> lengths,
                     std::uint64_t common_length, Options options, nb::object owners) {
  using Number = const std::uint64_t;
  const Lengths given = lengths ? Lengths{span_of<Number>(*lengths)} : Lengths{common_length};
  return start(std::move(owners), [&] {
    return (file.*Method)(span_of(memory), span_of<Number>(offsets), given, options);
  });
}

storage::LocalFile* local_of(const File& file) { return detail::Access::source(file)->local(); }

/// Unlike `File::close`, it leaves the file to other threads until the package lets go of it.
void prepare_to_close(const File& file) {
  if (const storage::LocalFile* const local = local_of(file)) local->prepare_to_close();
}

/// For a file that is dropped unclosed. The writes that still have a handle may yet be waited for.
void prepare_to_drop(const File& file) {
  if (const storage::LocalFile* const local = local_of(file)) local->dropped_writes()->close();
}

bool awaits_commit(const File& file) {
  const storage::LocalFile* const local = local_of(file);
  return local != nullptr && local->awaits_commit();
}

/// The fields of the package's `_Fingerprint`.
auto fingerprint_of(const File& file) {
  const storage::Source& source = *detail::Access::source(file);
  const storage::LocalFile* const local = local_of(file);
  const storage::Birth birth = local != nullptr ? local->open()->birth() : storage::Birth{};
  const storage::Version version = source.version();
  return std::tuple{source.identity().object, std::tuple{birth.generation, birth.nanoseconds},
                    std::tuple{version.size, version.stamp}};
}

/// Holds what a signal handler raised inside a destructor, until Python's next instruction raises
/// it. It needs the GIL.
class DeferredError {
 public:
  /// Runs the signal handlers. Gives whether one has raised, now or in an earlier destructor.
  static bool check_signals() {
    if (error()) return true;
    const nb::error_scope keeps_the_current_exception;
    if (PyErr_CheckSignals() == 0) return false;
    error() = std::make_unique<nb::python_error>();
    if (Py_AddPendingCall(raise, nullptr) != 0) take()->discard_as_unraisable("a dropped read");
    return true;
  }

 private:
  using Error = std::unique_ptr<nb::python_error>;

  /// Never destroyed, since static objects outlive the interpreter.
  static Error& error() {
    static auto* const held = new Error;
    return *held;
  }

  static Error take() { return std::move(error()); }

  static int raise(void* /*argument*/) {
    take()->restore();
    return -1;
  }
};

/// Waits for a dropped read from a server, but cancels it at Ctrl-C or if the program is ending.
/// Python runs no signal handlers during a destructor, so a stalled server would block both.
void end_dropped_remote_read(const Transfer& transfer) {
  if (!detail::Access::needs_server(transfer)) return;
  // Only the main thread runs signal handlers. It has no frame once the program has ended, which
  // includes the time in which `sys.exit` lets go of its callers' variables.
  const bool is_main_thread = ::syscall(SYS_gettid) == ::getpid();
  const bool is_exiting =
      Py_IsInitialized() == 0 || (is_main_thread && PyEval_GetFrame() == nullptr);
  if (!is_exiting && !is_main_thread) return;
  while (!is_exiting && !DeferredError::check_signals()) {
    const auto ends_soon = [&] { return transfer.wait_for(storage::remote::Interruption::period); };
    if (without_gil(ends_soon)) return;
  }
  without_gil([&] { transfer.cancel(); });
}

void warn_of_lost_write(const std::exception_ptr& lost) try {
  std::rethrow_exception(lost);
} catch (const std::exception& error) {
  const nb::error_scope keeps_raised_error;
  if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "a write that nobody waited for failed: %s",
                       error.what()) != 0) {
    PyErr_WriteUnraisable(nullptr);
  }
}

void bind_background_saves(nb::module_& module) {
  using tensors::BackgroundSaves;
  module.def("print_save_failures_at_once",
             [] { BackgroundSaves::instance().print_failures_at_once(); });
  module.def(
      "wait_for_background_saves", [] { BackgroundSaves::instance().wait_for("/", {}); },
      releases_gil);
  module.def(
      "finish_background_saves",
      [] { return BackgroundSaves::instance().finish_and_print_failures(); }, releases_gil);
}

void bind_file(nb::module_& module) {
  nb::enum_<Mode>(module, "Mode")
      .value("read", Mode::read)
      .value("update", Mode::update)
      .value("write", Mode::write)
      .value("replace", Mode::replace);
  const auto open = [](File* file, const nb::bytes& path, Mode mode, const Engine& engine,
                       const storage::remote::Overrides::Values& variables) {
    const storage::remote::Overrides overrides{variables};
    new (file) File{opening([&, name = path_of(path)] { return File{name, mode, engine}; })};
  };
  module.def("is_url",
             [](const nb::bytes& path) { return base::is_url({path.c_str(), path.size()}); });
  module.def("without_secrets", [](const nb::bytes& path) {
    return to_bytes(base::without_secrets({path.c_str(), path.size()}));
  });
  module.def("without_file_scheme", [](const nb::bytes& path) {
    return to_bytes(storage::without_file_scheme(path_of(path)).native());
  });
  nb::class_<File>(module, "File")
      .def("__init__", open)
      .def("size", &File::size)
      .def("path", [](const File& file) { return to_bytes(file.path().native()); })
      .def("warning", &File::warning)
      .def("fingerprint", fingerprint_of)
      .def("commit", &File::commit, releases_gil)
      .def(
          "commit_without_sync",
          [](const File& file) { local_of(file)->commit(storage::Withstands::kill); }, releases_gil)
      .def("awaits_commit", awaits_commit)
      .def("prepare_to_close", prepare_to_close)
      .def("prepare_to_drop", prepare_to_drop)
      .def("read_now", move_now<&File::read>)
      .def("write_now", move_now<&File::write>)
      .def("read", start_range<&File::read_async>)
      .def("write", start_range<&File::write_async>)
      .def("gather", start_ranges<&File::gather_async>)
      .def("scatter", start_ranges<&File::scatter_async>);
}

/// Tells an event loop which transfers have ended, by their tokens and a readable descriptor. The
/// engine's threads fill it without the GIL, which they could not get during Python's exit.
class CompletionQueue {
 public:
  CompletionQueue() {
    if (!event_) throw base::system_error(errno, "await the transfer");
  }

  [[nodiscard]] int descriptor() const noexcept { return event_.get(); }

  void push(std::uint64_t token) {
    const std::scoped_lock lock{mutex_};
    tokens_.push_back(token);
    ::eventfd_write(event_.get(), 1);
  }

  [[nodiscard]] std::vector<std::uint64_t> take() {
    const std::scoped_lock lock{mutex_};
    eventfd_t count = 0;
    ::eventfd_read(event_.get(), &count);
    return std::exchange(tokens_, {});
  }

 private:
  base::Descriptor event_{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::mutex mutex_;
  std::vector<std::uint64_t> tokens_;
};

struct Completions {
  std::shared_ptr<CompletionQueue> queue = std::make_shared<CompletionQueue>();
};

}  // namespace

void notify_at_end(transfer::Outcome& outcome, nb::handle completions, std::uint64_t token) {
  const std::weak_ptr weak{nb::cast<const Completions&>(completions).queue};
  outcome.then([weak, token](const transfer::Outcome& /*ended*/) {
    if (const auto queue = weak.lock()) queue->push(token);
  });
}

transfer::Outcome& outcome_of(const Transfer& transfer) {
  return detail::Access::state(transfer)->own().outcome();
}

transfer::Outcome& outcome_of(const PendingSave& save) {
  return detail::Access::state(save)->own().outcome;
}

Pending::~Pending() {
  if (!owners_.is_valid()) return;
  end_dropped_remote_read(transfer_);
  const std::exception_ptr lost = without_gil([&] {
    const Transfer dropped = std::move(transfer_);
    return detail::Access::state(dropped)->drop();
  });
  if (lost) warn_of_lost_write(lost);
}

nb::dict Pending::finish() {
  without_gil([&] {
    while (!transfer_.wait_for(std::chrono::hours{1})) continue;
  });
  owners_ = nb::none();
  return to_fields(transfer_.wait());
}

void bind_transfers(nb::module_& module) {
  nb::class_<TransferOptions>(module, "Options")
      .def("__init__", make_options, "stream"_a = nb::none(), "enqueue"_a = false,
           "route"_a = nb::none(), "cache"_a = nb::none(), "durable"_a = false,
           "checksum"_a = false, "verify"_a = true, "unsafe_casting"_a = false);
  bind_waiting<Pending>(module, "Transfer", [](const Pending& pending) -> auto& {
    return pending.transfer();
  }).def("finish", &Pending::finish);
  nb::class_<Completions>(module, "Completions")
      .def(nb::init<>())
      .def("fileno", [](const Completions& self) { return self.queue->descriptor(); })
      .def("take", [](const Completions& self) { return self.queue->take(); });
  bind_background_saves(module);
  bind_engine(module);
  bind_file(module);
}

}  // namespace headrace::python
