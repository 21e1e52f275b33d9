#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "base/url.hpp"
#include "storage/source.hpp"

namespace headrace::storage {

/// One version of an object behind HTTP or S3: that which was there when it was opened.
class RemoteFile final : public Source {
 public:
  explicit RemoteFile(const base::Url& url);
  ~RemoteFile() override;

  /// The URL with no secret in it.
  [[nodiscard]] const std::string& name() const noexcept override;
  [[nodiscard]] Identity identity() const noexcept override;
  [[nodiscard]] Version version() const override;
  [[nodiscard]] std::optional<std::string> warning() const override;
  [[nodiscard]] bool is_cached(std::span<const Segment> /*segments*/) const override {
    return false;
  }

  /// Reads ahead of a short segment, since an archive's headers come a few bytes at a time. Throws
  /// `file_changed` once the server has another version.
  void read(std::span<const Segment> segments, ReadMode mode, IoContext& io) const override;

  /// For transfers. It reads no further, and throws `cancelled` soon after `is_abandoned` says so.
  /// With no such function, it heeds the thread's `Interruption`.
  void fetch(std::span<const Segment> segments, IoContext& io,
             const std::function<bool()>& is_abandoned) const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

[[nodiscard]] inline bool is_remote(const Source& source) noexcept {
  return dynamic_cast<const RemoteFile*>(&source) != nullptr;
}

/// Whether reading it waits for a server, as reading a compressed part of a remote file also does.
[[nodiscard]] bool needs_server(const Source& source) noexcept;

/// A local file or a URL.
[[nodiscard]] std::shared_ptr<Source> open_for_reading(const std::filesystem::path& path);

}  // namespace headrace::storage
