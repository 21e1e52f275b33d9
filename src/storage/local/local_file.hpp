#pragma once

#include <atomic>
#include <exception>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "base/lazy.hpp"
#include "cuda/cufile.hpp"
#include "storage/local/dropped_writes.hpp"
#include "storage/local/open_file.hpp"
#include "storage/local/replacement.hpp"
#include "storage/local/write.hpp"
#include "storage/source.hpp"

namespace headrace::storage {

/// A regular file as a source, and as something to write to.
class LocalFile final : public Source {
 public:
  /// Opens `path` with the flags of open(2).
  LocalFile(const std::filesystem::path& path, int flags);

  /// A new file that `commit` puts in the place of `path`.
  LocalFile(const std::filesystem::path& path, std::unique_ptr<Replacement> replacement);

  [[nodiscard]] const std::string& name() const noexcept override { return file_.path(); }
  [[nodiscard]] Identity identity() const noexcept override { return file_.identity(); }
  [[nodiscard]] Version version() const override { return file_.version(); }
  [[nodiscard]] bool is_cached(std::span<const Segment> segments) const override;
  void read(std::span<const Segment> segments, ReadMode mode, IoContext& io) const override;
  [[nodiscard]] LocalFile* local() noexcept override { return this; }

  [[nodiscard]] const OpenFile& file() const noexcept { return file_; }
  [[nodiscard]] FileWriter& writer() noexcept { return writer_; }

  /// The file as cuFile knows it, registered on first use. Throws each time if cuFile refused it.
  [[nodiscard]] const cuda::CuFileHandle& cufile(Device device) const;

  /// These bracket each write transfer, so that `commit` knows whether the file is whole.
  /// The first throws if the file may not be written.
  void begin_write();
  void end_write(bool is_whole) noexcept;

  /// Shared with the handles of its writes, which may outlive the file.
  [[nodiscard]] const std::shared_ptr<DroppedWrites>& dropped_writes() const noexcept {
    return dropped_writes_;
  }

  /// These three are for a file that is to replace another, and are as in `Replacement`.
  [[nodiscard]] std::filesystem::path temporary_name() const;
  void inherit_permissions(const Permissions& previous) const;
  void commit(Withstands withstands = Withstands::power_cut);

  /// Whether it is to replace another, and no commit has been made or tried.
  [[nodiscard]] bool awaits_commit() const noexcept;

  /// Throws what the user must hear before letting go of the file: that it awaits a commit, or
  /// else the unheard error of a write that has ended.
  void prepare_to_close() const;

 private:
  static constexpr int sealed = -1;

  struct Registration {
    std::unique_ptr<cuda::CuFileHandle> handle;
    std::exception_ptr refusal;
  };

  [[nodiscard]] base::Descriptor reopen_for_cufile(int flags) const;

  std::unique_ptr<Replacement> replacement_;
  OpenFile file_;
  FileWriter writer_;
  base::Lazy<Registration> registration_;
  std::atomic<int> writes_in_flight_{0};  // Or `sealed`, from the start of a commit.
  std::atomic<bool> has_failed_write_{false};
  std::shared_ptr<DroppedWrites> dropped_writes_ = std::make_shared<DroppedWrites>();
};

}  // namespace headrace::storage
