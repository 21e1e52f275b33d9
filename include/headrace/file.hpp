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

/// An open regular file, or an http, https, s3 or hf URL. A `file://` URL is a path, and no other
/// can be written. Memory may be of any kind and alignment.
///
/// Each operation has a form that waits and one that returns a `Transfer`. Both throw at once for a
/// request that is refused. A file is thread-safe, and transfers outlive it. A closed or
/// moved-from file may only be closed, assigned to or destroyed.
///
/// A read fails with `file_changed` if the file's size or modification time shows a change that
/// this engine did not make.
///
/// For a URL:
/// - Credentials are read when it is opened. AWS_SECURITY_TOKEN, AWS_DEFAULT_PROFILE and
///   HUGGING_FACE_HUB_TOKEN are accepted as botocore and huggingface_hub accept them. If S3 names
///   another region for the bucket, that one is used.
/// - A `credential_process` runs in /bin/sh with no input, for up to two minutes, and its standard
///   error is dropped. Its key is shared and refreshed as <headrace/credentials.hpp> describes. If
///   it fails, requests go on without a new key, and the error for a denied one says why.
/// - "hf://a/b" is the repository "a/b", or if there is none, "b" in the repository "a". A slash in
///   a revision is written %2F, except in "refs/pr/N" and "refs/convert/NAME".
/// - Every reply is checked against the size and the ETag, or else the date, that the object had
///   when it was opened.
/// - The statuses 408, 429 and 5xx (except 501 and 505) are retried, and Retry-After is heeded up
///   to the timeout. A reply that is cut short is resumed. Less than 16 KiB within the timeout is a
///   stall, which counts as two attempts.
/// - S3's ExpiredToken gives `permission_denied` if no new key can be had. A server that compresses
/// ranges as it sends them gives `unsupported`. An object that is stored with a Content-Encoding is
/// read as stored.
/// - HEADRACE_HTTP_ATTEMPTS may be 1 to 100, and HEADRACE_HTTP_TIMEOUT 0.01 to 3600.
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
  ///
  /// Until the commit, only this user can open the new file, and it usually has no name. On NFS and
  /// Lustre, with GDS, and for a matmul on ranks, it is named `.headrace-*.tmp`. A later
  /// replacement in that folder removes such a file if its process was killed, or on a network file
  /// system if it has not changed for a day.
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
