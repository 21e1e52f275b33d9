#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace headrace::storage {

class IoContext;
class LocalFile;

/// A range of a source, and the host memory that it is read into or written from.
struct Segment {
  std::uint64_t offset = 0;
  std::byte* memory = nullptr;
  std::size_t length = 0;

  [[nodiscard]] std::uint64_t end() const noexcept { return offset + length; }

  /// What is left behind the first `bytes`.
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
  direct,      ///< They should pass the page cache by.
};

/// Something that bytes can be read from. Threads may share one.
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

  /// Whether the segments can be had without waiting for storage. A guess, which affects only
  /// speed.
  [[nodiscard]] virtual bool is_cached(std::span<const Segment> segments) const = 0;

  /// Fills all the segments, with as many requests in flight as the medium wants. None is in flight
  /// when it returns or throws.
  virtual void read(std::span<const Segment> segments, ReadMode mode, IoContext& io) const = 0;

  /// Whether reads are cheap only in ascending order, so that one thread at a time should make
  /// them.
  [[nodiscard]] virtual bool is_sequential() const noexcept { return false; }

  /// A sentence for the user, if a change of the content could go unnoticed.
  [[nodiscard]] virtual std::optional<std::string> warning() const { return std::nullopt; }

  /// For writes, and for the routes that need a descriptor. Null unless this is a local file.
  [[nodiscard]] virtual LocalFile* local() noexcept { return nullptr; }
};

}  // namespace headrace::storage
