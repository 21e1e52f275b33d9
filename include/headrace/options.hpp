#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include <headrace/export.hpp>
#include <headrace/memory.hpp>
#include <headrace/report.hpp>
#include <headrace/stream.hpp>

namespace headrace {

/// The way a task travels. Force one only to measure or debug. Later versions may add routes.
///
/// On the route `gds`, only whole 4 KiB blocks go through cuFile, and the edges are staged. If
/// cuFile fails midway, the rest of that file is staged. The proof runs once for each mount, GPU
/// and direction, and gives up after 20 seconds. With cuFile 1.15 or later, the proof is cuFile's
/// own statistics. With older versions, it is a transfer that succeeds while compat mode is
/// forbidden.
enum class Route {
  automatic,      ///< The engine picks per task.
  host,           ///< Storage to or from host memory.
  staged,         ///< Storage, a ring of pinned buffers, DMA.
  packed,         ///< Many small extents in one buffer, one DMA, and a kernel if they lie apart.
  pinned,         ///< Page-cache pages pinned in place, DMA. Reads only.
  gds,            ///< cuFile, proved to bypass host memory.
  cufile_compat,  ///< cuFile with no such proof. Never picked by the engine.
};

/// What a transfer does about the page cache. Its room is the available memory: the least of
/// the machine's and its cgroups'. A destination on the host counts against that.
enum class Cache {
  automatic,  ///< Uses it. Cold data takes GDS where that is proved, else stays cached if it fits.
  keep,       ///< Uses it, and leaves all the data in it.
  bypass,     ///< Neither uses nor fills it, but for partial blocks and writes under 64 KiB.
};

/// What a load does with a value that the type it is cast to cannot hold.
enum class Casting {
  /// It fails with `unsupported`, and names the tensor. Rounding and underflow are no error, nor
  /// between floats are NaN and an infinity that the target has. A floating type's extreme value,
  /// as in a mask, becomes that of a narrower one.
  checked,
  /// An integer wraps. A float becomes infinity, or NaN in a type that has none. Cast to an integer
  /// it becomes the nearest one, and NaN becomes 0.
  unsafe,
};

/// The names used in reports and on the command line: "auto", "cufile-compat", "keep".
[[nodiscard]] HEADRACE_API std::string_view to_string(Route route) noexcept;
[[nodiscard]] HEADRACE_API std::string_view to_string(Cache cache) noexcept;

/// The inverses of `to_string`. They throw `invalid_argument`, listing the names.
[[nodiscard]] HEADRACE_API Route parse_route(std::string_view name);
[[nodiscard]] HEADRACE_API Cache parse_cache(std::string_view name);

struct EngineOptions {
  static constexpr unsigned max_threads = 256;

  /// How many move one transfer. 0 is one per CPU that the process may use, up to 16.
  unsigned threads = 0;
  /// The most host memory that staging may take, whatever is moved; URLs may add half as much. The
  /// route `pinned` also locks up to 128 MiB of the page cache for each transfer.
  std::size_t staging_limit = std::size_t{256} << 20;
  /// Defaults for transfers that set none.
  Route route = Route::automatic;
  Cache cache = Cache::automatic;
  /// Supplies the staging memory, `mapped` and `device`, in place of the driver.
  std::shared_ptr<Allocator> allocator{};
  /// Receives one line for each finished transfer, on any thread. Must not start transfers.
  std::function<void(std::string_view)> log{};

  /// The defaults, changed by HEADRACE_THREADS, HEADRACE_ROUTE, HEADRACE_CACHE and HEADRACE_LOG.
  /// Throws `invalid_argument`, naming a variable that cannot be read.
  [[nodiscard]] HEADRACE_API static EngineOptions from_environment();
};

struct TransferOptions {
  /// The transfer starts after the earlier work on this stream. Without one, memory that CUDA
  /// knows follows its GPU's default stream, and pageable memory waits for nothing.
  std::optional<StreamView> stream{};
  /// Makes later work on that stream wait for the transfer, so that the host need not. Where that
  /// cannot be arranged safely the call itself waits, and the report says why. A failure lets the
  /// stream go on, so check `Transfer::wait` before trusting what the later work produced.
  ///
  /// The call waits if the transfer has a checksum (a stored one too, unless `verify` is off), a
  /// cast, a compressed file, many rows scattered in GPU memory, a forced `pinned` or cuFile route,
  /// or a stream on another GPU, and when other streams hold all the staging memory. A stream that
  /// is capturing a graph is refused. A queued read measures the file, and a queued write grows it,
  /// at the time of the call.
  bool enqueue = false;

  std::optional<Route> route{};
  std::optional<Cache> cache{};

  /// For writes: the transfer is done only when its bytes would survive a power cut.
  /// Without it, a write is done when the page cache has it. Once a sync has failed, every later
  /// durable write to that `File` fails too, because Linux reports a lost page only once.
  bool durable = false;
  /// Computes `Report::crc32c` from the caller's memory as the tasks pass. Not for extent lists.
  bool checksum = false;
  /// For loads of a model: checks each whole tensor against its stored checksum, if it has one.
  bool verify = true;
  /// For loads of a model.
  Casting casting = Casting::checked;

  /// Called once when the transfer has ended, before `wait` returns, with the error if it failed.
  /// It is not called if the request is refused. It runs on an engine thread that makes one such
  /// call at a time: it may use CUDA and start transfers, but must not wait for another transfer
  /// that has a callback. What it throws becomes the error of a transfer that had none.
  std::function<void(const Report&, std::exception_ptr)> on_done{};
};

}  // namespace headrace
