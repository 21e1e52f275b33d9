#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>

namespace headrace::storage {

class IoContext;
class LocalFile;

/// A range of a source.
struct Range {
  std::uint64_t offset = 0;
  std::uint64_t length = 0;

  [[nodiscard]] std::uint64_t end() const noexcept { return offset + length; }
  friend bool operator==(const Range&, const Range&) = default;
};

/// A range of a source, and the host memory that it is read into or written from.
struct Segment {
  std::uint64_t offset = 0;
  std::byte* memory = nullptr;
  std::size_t length = 0;

  [[nodiscard]] std::uint64_t end() const noexcept { return offset + length; }

  /// The rest of the segment, without its first `bytes`.
  [[nodiscard]] Segment after(std::size_t bytes) const noexcept {
    return {offset + bytes, memory + bytes, length - bytes};
  }
};

/// Equal for two sources that are the same object, whatever their names.
struct Identity {
  std::uint64_t volume = 0;
  std::uint64_t object = 0;

  friend auto operator<=>(const Identity&, const Identity&) = default;
};

/// Changes when the content does.
struct Version {
  std::uint64_t size = 0;
  std::uint64_t stamp = 0;

  friend bool operator==(const Version&, const Version&) = default;
};

enum class ReadMode {
  cached,      ///< The bytes are expected in the page cache.
  fill_cache,  ///< They are not, and should be afterwards.
  direct,      ///< The read should bypass the page cache.
};

struct WriteMode {
  /// Whole blocks bypass the page cache. Partial ones never do, since reading, changing and writing
  /// a block would undo another writer's part of it.
  bool is_direct = false;
  /// From this offset on, the file had no bytes before the transfer.
  std::uint64_t fresh_from = 0;
};

/// What the engine must know of a source to schedule its reads.
struct SourceTraits {
  bool is_sequential = false;  ///< Reads are cheap only in ascending order, by one thread.
  bool needs_server = false;   ///< Reads wait for the network.
  bool is_memory = false;      ///< The bytes are in the caller's memory, and in no file.
  bool is_pinned = false;      ///< They are, DMA reaches them there, and offsets are addresses.
  bool can_stream = false;     ///< It has `Source::stream`.
};

/// Takes the next bytes of a range.
using Sink = std::function<void(std::span<const std::byte>)>;

/// Something that bytes can be read from, and maybe written to. Threads may share one.
class Source {
 public:
  Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  /// For messages.
  [[nodiscard]] virtual const std::string& name() const noexcept = 0;
  [[nodiscard]] virtual Identity identity() const noexcept = 0;
  [[nodiscard]] virtual Version version() const = 0;
  [[nodiscard]] virtual SourceTraits traits() const noexcept = 0;

  /// A sentence for the user, if a change of the content could go unnoticed.
  [[nodiscard]] virtual std::optional<std::string> warning() const { return std::nullopt; }

  /// Tells the source that it is one of `count`, before threads share it. If so many files could
  /// use up the process's descriptors, a local one is from then on open only while in use. Each
  /// use throws `file_changed` if its path has come to lead to another file.
  virtual void set_group_size(std::size_t /*count*/) {}

  /// Whether the segments can be read without waiting for storage. It is a guess, which affects
  /// only speed.
  [[nodiscard]] virtual bool is_cached(std::span<const Segment> segments) const = 0;

  /// Fills all the segments, with as many requests in flight as suit the medium. None is in flight
  /// when it returns or throws.
  virtual void read(std::span<const Segment> segments, ReadMode mode, IoContext& io) const = 0;

  /// Reads a range with one request, and hands its bytes to `sink` in order as they arrive. So a
  /// request can be larger than the memory that it passes through.
  virtual void stream(Range /*range*/, const Sink& /*sink*/, IoContext& /*io*/) const {
    throw std::logic_error{name() + " cannot be streamed"};
  }

  /// Starts a write transfer, which then calls the functions below in order. Throws if the source
  /// cannot be written.
  virtual void begin_write() {}

  /// Grows the source to `end`, and allocates the `ranges`, so that threads can write them in
  /// parallel. Throws `no_space`, with the source unchanged, if they clearly cannot fit.
  virtual void reserve(std::span<const Range> /*ranges*/, std::uint64_t /*end*/) {}

  virtual void write(std::span<const Segment> /*segments*/, WriteMode /*mode*/, IoContext& /*io*/) {
    throw std::logic_error{name() + " cannot be written"};
  }

  /// Makes all finished writes durable.
  virtual void sync() {}

  /// `is_whole` is false if the transfer failed or was cancelled.
  virtual void end_write(bool /*is_whole*/) noexcept {}

  /// For commits, and for the routes that need a descriptor. Null unless this is a local file.
  [[nodiscard]] virtual LocalFile* local() noexcept { return nullptr; }
};

}  // namespace headrace::storage
