#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <headrace/engine.hpp>
#include <headrace/export.hpp>
#include <headrace/options.hpp>
#include <headrace/report.hpp>
#include <headrace/transfer.hpp>

namespace headrace {

enum class Mode {
  read,     ///< An existing file, for reading.
  update,   ///< An existing file, for reading and writing.
  write,    ///< Creates the file, or empties it.
  replace,  ///< An unseen new file that `File::commit` puts in the path's place.
};

/// The lengths of a gather or scatter: one for all ranges, or one for each.
class Lengths {
 public:
  using List = std::span<const std::uint64_t>;

  // NOLINTBEGIN(*-explicit-*)
  Lengths(std::uint64_t common) noexcept : common_{common} {}

  template <std::convertible_to<List> Range>
  Lengths(const Range& each) noexcept : each_{each} {}
  // NOLINTEND(*-explicit-*)

  /// Of every range, unless there is a list.
  [[nodiscard]] std::uint64_t common() const noexcept { return common_; }
  [[nodiscard]] std::optional<List> each() const noexcept { return each_; }

 private:
  std::uint64_t common_ = 0;
  std::optional<List> each_;
};

/// An open regular file, or an http, https or s3 URL. A `file://` URL is a path, and no other
/// can be written. Memory may be of any kind and alignment.
///
/// Each operation has a form that waits and one that returns a `Transfer`. Both throw at once for a
/// request that is refused. Threads may share a file, and transfers outlive it. A closed or
/// moved-from file may only be closed, assigned to or destroyed.
class HEADRACE_API File {
 public:
  explicit File(const std::filesystem::path& path, Mode mode = Mode::read,
                const Engine& engine = default_engine());
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;

  /// As `discard`. To hear of lost writes, call `close` first.
  ~File();

  [[nodiscard]] const std::filesystem::path& path() const noexcept;

  /// The size now.
  [[nodiscard]] std::uint64_t size() const;

  /// A sentence for the user, if a change of the content during a read could go unnoticed. That is
  /// so for a URL whose server gives neither an ETag nor a date.
  [[nodiscard]] std::optional<std::string> warning() const;

  // NOLINTBEGIN(modernize-use-nodiscard): the report is optional reading.

  /// Fills `memory` from `offset`. At the end of the file it stops short, as read(2) does.
  Report read(std::span<std::byte> memory, std::uint64_t offset = 0,
              const TransferOptions& options = {}) const;
  Transfer read_async(std::span<std::byte> memory, std::uint64_t offset = 0,
                      const TransferOptions& options = {}) const;

  /// Writes all of `memory` at `offset`, growing the file as needed. After a failure the range
  /// holds unspecified bytes; `Mode::replace` is for those who need all or nothing.
  Report write(std::span<const std::byte> memory, std::uint64_t offset = 0,
               const TransferOptions& options = {}) const;
  Transfer write_async(std::span<const std::byte> memory, std::uint64_t offset = 0,
                       const TransferOptions& options = {}) const;

  /// Reads many ranges, packed in order at the start of `memory`. They may repeat or overlap.
  /// One that passes the end of the file is `out_of_range`. The lists need not outlive the call.
  Report gather(std::span<std::byte> memory, std::span<const std::uint64_t> offsets,
                Lengths lengths, const TransferOptions& options = {}) const;
  Transfer gather_async(std::span<std::byte> memory, std::span<const std::uint64_t> offsets,
                        Lengths lengths, const TransferOptions& options = {}) const;

  /// The inverse of `gather`. Ranges that overlap are an `invalid_argument`.
  Report scatter(std::span<const std::byte> memory, std::span<const std::uint64_t> offsets,
                 Lengths lengths, const TransferOptions& options = {}) const;
  Transfer scatter_async(std::span<const std::byte> memory, std::span<const std::uint64_t> offsets,
                         Lengths lengths, const TransferOptions& options = {}) const;

  // NOLINTEND(modernize-use-nodiscard)

  /// For `Mode::replace`: makes the new file durable and puts it in place in one step, so that a
  /// crash leaves the old file or the new one. It takes the old file's owner, group, mode and ACL.
  /// Where this user may not give those, it gets fewer rights, never more. A symbolic link is
  /// replaced, not followed. Refused while a write is in flight, and after one has failed.
  void commit() const;

  /// Closes the file, and throws the error of a write that has ended, unless a `wait` has.
  /// For `Mode::replace` with no commit it throws, and leaves the file open. While another
  /// exception is on its way, it is `discard`. No other thread may be using the file.
  void close();

  /// Closes the file, and reports nothing. For `Mode::replace` with no commit, that drops the new
  /// file.
  void discard() noexcept;

 private:
  friend detail::Access;
  struct HEADRACE_HIDDEN State;

  std::unique_ptr<State> state_;
};

}  // namespace headrace
