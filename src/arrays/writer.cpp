#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <optional>
#include <string>
#include <utility>

#include <fmt/core.h>

#include <headrace/writer.hpp>

#include "arrays/row_file.hpp"
#include "base/clock.hpp"
#include "base/size.hpp"
#include "base/text.hpp"
#include "cuda/allocation.hpp"
#include "cuda/ordering.hpp"
#include "cuda/recycler.hpp"
#include "storage/local/blocks.hpp"
#include "tensors/formats/npy.hpp"
#include "tensors/save/new_files.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;
namespace npy = tensors::npy;

/// `write_behind` is divided among this many copies.
constexpr std::size_t most_writes = 4;
constexpr std::uint64_t least_write_behind = 4 * base::kib;

Error refusal(const fs::path& path, std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "write rows",
                .path = path,
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

File open_replacement(const fs::path& path, const WriterOptions& options, const Engine& engine) {
  if (!base::lower_case(path.native()).ends_with(".npy")) {
    throw refusal(path, "a writer makes a .npy file", "End the name in .npy");
  }
  if (options.write_behind < least_write_behind) {
    throw refusal(path, fmt::format("write_behind is only {} bytes", options.write_behind),
                  "Give 4KiB or more");
  }
  return File{path, Mode::replace, engine};
}

TensorInfo describe(const Rows& rows, const fs::path& path) {
  TensorInfo info{.name = base::printable(path.stem().native()),
                  .dtype = rows.dtype,
                  .shape = rows.shape.empty() ? Shape{1} : rows.shape,
                  .bytes = rows.memory.size(),
                  .numpy_type = std::string{rows.numpy_type}};
  if (info.shape.size() > tensors::max_rank) {
    throw refusal(path, fmt::format("the rows have more than {} axes", tensors::max_rank), "");
  }
  if (info.dtype != DType::opaque &&
      tensors::count_bits(info.shape, bits_of(info.dtype)) != 8 * info.bytes) {
    throw refusal(path,
                  fmt::format("the rows have {} bytes, which is not the size of {}", info.bytes,
                              arrays::describe_rows(info)),
                  "Check their type and shape");
  }
  return info;
}

/// The header comes last, when the rows are counted. Their number takes up to 20 digits, and they
/// are written fastest if they start at a block.
std::uint64_t room_for(std::string_view header) {
  return std::max<std::uint64_t>(header.size() + 64, storage::block_size);
}

/// As a save does: the commit waits for the disk, which direct writes reach sooner.
Cache cache_for(const WriterOptions& options, const Engine& engine) {
  const Cache cache = options.cache.value_or(engine.options().cache);
  return cache == Cache::automatic ? Cache::bypass : cache;
}

}  // namespace

class Writer::State {
 public:
  State(const fs::path& path, const WriterOptions& options, const Engine& engine)
      : path_{path},
        file_{open_replacement(path, options, engine)},
        on_progress_{options.on_progress},
        transfer_options_{.route = options.route, .cache = cache_for(options, engine)},
        most_bytes_{base::align_down(options.write_behind / most_writes,
                                     least_write_behind / most_writes)} {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { close(); }

  [[nodiscard]] Progress progress() const noexcept {
    return {report_.bytes, array_ ? array_->bytes : 0};
  }

  void append(const Rows& rows, std::optional<StreamView> given) {
    require_open();
    const Location location =
        rows.memory.empty() ? Location{} : cuda::allocation_to_use(rows.memory.data()).location;
    const StreamView stream =
        given && !given->device().is_host() ? *given : cuda::default_stream(location.device);
    if (!stream.device().is_host() && cuda::is_capturing(stream)) {
      throw refusal(path_, "the stream is capturing a graph", "Append before or after the capture");
    }
    const std::uint64_t offset = admit(describe(rows, path_));
    const Device device = cuda::device_of(rows.memory);
    fail_on_error([&] {
      for (std::uint64_t at = 0; at < rows.memory.size(); at += most_bytes_) {
        const std::span rest = rows.memory.subspan(at);
        start_write(rest.first(std::min(rest.size(), most_bytes_)), offset + at, device, stream);
      }
    });
  }

  Report commit() {
    require_open();
    if (!array_) admit({.dtype = DType::float64, .shape = {0}});
    fail_on_error([&] {
      while (!writes_.empty()) finish_oldest();
      const std::string header = npy::header_for(*array_, path_.native(), header_size_);
      file_->write(std::as_bytes(std::span{header}), 0,
                   {.route = Route::automatic, .cache = Cache::keep});
      file_->commit();
    });
    close();
    report_.seconds = base::seconds_since(start_);
    return report_;
  }

 private:
  struct Write {
    Buffer copy;
    Transfer transfer;  // After the memory, so that it ends first.
  };

  void require_open() const {
    if (failure_) throw Error{*failure_};
    if (!file_) throw refusal(path_, "the writer has been committed", "Make a new one");
  }

  /// Adds the rows to the array, or throws if they do not match it. Returns their file offset.
  std::uint64_t admit(const TensorInfo& rows) {
    if (array_ && !arrays::have_like_rows(rows, *array_)) {
      throw refusal(path_,
                    fmt::format("the rows are {}, but those so far are {}",
                                arrays::describe_rows(rows), arrays::describe_rows(*array_)),
                    "They may differ only in their first axis");
    }
    // This checks that the format has the type, and that opaque rows are of its size.
    const std::string header = npy::header_for(rows, path_.native());
    if (array_) {
      array_->shape.front() += rows.shape.front();
      array_->bytes += rows.bytes;
    } else {
      array_ = rows;
      header_size_ = room_for(header);
    }
    return header_size_ + array_->bytes - rows.bytes;
  }

  // Only a copy lets the caller's next kernel reuse the memory without waiting for the disk.
  void start_write(std::span<const std::byte> bytes, std::uint64_t offset, Device device,
                   StreamView stream) {
    while (writes_.size() == most_writes || (!writes_.empty() && writes_.front().transfer.done())) {
      finish_oldest();
    }
    // Rounded up, so that rows which grow seldom outgrow the recycled memory.
    Buffer buffer{
        std::min(std::bit_ceil(bytes.size()), most_bytes_), device, {.allocator = recycler_}};
    const std::span memory = buffer.span().first(bytes.size());
    TransferOptions options = transfer_options_;
    if (device.is_host()) {
      stream.synchronize();
      std::memcpy(memory.data(), bytes.data(), bytes.size());
    } else {
      copy(memory, bytes, stream);
      options.stream = stream;
    }
    Transfer transfer = file_->write_async(memory, offset, options);
    writes_.push_back({std::move(buffer), std::move(transfer)});
  }

  void finish_oldest() {
    const Transfer& transfer = writes_.front().transfer;
    while (on_progress_ && !transfer.wait_for(tensors::progress_period)) on_progress_(progress());
    tensors::add_report(report_, transfer.wait());
    writes_.pop_front();
  }

  /// Rows are missing after a failure, so nothing may be committed.
  template <typename Work>
  void fail_on_error(const Work& work) try {
    work();
  } catch (const Error& error) {
    failure_ = error;
    close();
    throw;
  } catch (...) {
    // The callback's exception is not kept, since Python's can be thrown only once.
    close();
    failure_ = Error{{.code = ErrorCode::cancelled,
                      .operation = "write rows",
                      .path = path_,
                      .cause = "an earlier call was interrupted, so rows are missing",
                      .hint = "Make a new writer"}};
    throw;
  }

  void close() noexcept {
    try {
      for (const Write& write : writes_) write.transfer.cancel();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a forked child has none to cancel.
    }
    writes_.clear();
    recycler_->close();
    file_.reset();
  }

  base::Clock::time_point start_ = base::Clock::now();
  fs::path path_;
  std::optional<File> file_;
  std::function<void(Progress)> on_progress_;
  TransferOptions transfer_options_;
  std::uint64_t most_bytes_;  // The size of the largest write.
  std::shared_ptr<cuda::Recycler> recycler_ = std::make_shared<cuda::Recycler>();
  std::optional<TensorInfo> array_;  // All that has been appended.
  std::uint64_t header_size_ = 0;
  std::deque<Write> writes_;
  Report report_;
  std::optional<Error> failure_;
};

Writer::Writer(const fs::path& path, const WriterOptions& options, const Engine& engine)
    : state_{std::make_unique<State>(path, options, engine)} {}

Writer::Writer(Writer&& other) noexcept = default;
Writer& Writer::operator=(Writer&& other) noexcept = default;
Writer::~Writer() = default;

void Writer::append(const Rows& rows, std::optional<StreamView> stream) {
  state_->append(rows, stream);
}

Progress Writer::progress() const noexcept { return state_->progress(); }

Report Writer::commit() { return state_->commit(); }

}  // namespace headrace
