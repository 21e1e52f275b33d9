#pragma once

#include <atomic>
#include <exception>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "cuda/cufile.hpp"
#include "storage/local/dropped_writes.hpp"
#include "storage/local/io.hpp"
#include "storage/local/open_file.hpp"
#include "storage/local/pinned_pages.hpp"
#include "storage/local/replacement.hpp"
#include "storage/source.hpp"

namespace headrace::storage {

/// A regular file as a source. It stays open, unless it is one of a large group.
class LocalFile final : public Source {
 public:
  /// Opens `path` with the flags of open(2).
  LocalFile(const std::filesystem::path& path, int flags);

  /// A new file that `commit` puts in the place of `path`.
  LocalFile(const std::filesystem::path& path, std::unique_ptr<Replacement> replacement);
  ~LocalFile() override;

  [[nodiscard]] const std::string& name() const noexcept override { return name_; }
  [[nodiscard]] Identity identity() const noexcept override { return identity_; }
  [[nodiscard]] Version version() const override;
  [[nodiscard]] SourceTraits traits() const noexcept override { return {}; }
  void set_group_size(std::size_t count) override;
  [[nodiscard]] bool is_cached(std::span<const Segment> segments) const override {
    return storage::is_cached(*open(), segments);
  }
  void read(std::span<const Segment> segments, ReadMode mode, IoContext& io) const override {
    storage::read(*open(), segments, mode, io);
  }
  void begin_write() override;
  void reserve(std::span<const Range> ranges, std::uint64_t end) override {
    storage::reserve(*open(), ranges, end);
  }
  void write(std::span<const Segment> segments, WriteMode mode, IoContext& io) override;
  /// Once it has failed it always fails, since the kernel reports a lost page only once.
  void sync() override;
  void end_write(bool is_whole) noexcept override;
  [[nodiscard]] LocalFile* local() noexcept override { return this; }

  /// The descriptors, which stay open while both the result and this object live. A transfer of
  /// many files must hold the result for one task only.
  [[nodiscard]] std::shared_ptr<const OpenFile> open() const;

  /// The same for the file's registration with cuFile. Throws if cuFile refuses the file.
  [[nodiscard]] std::shared_ptr<const cuda::CuFileHandle> cufile(Device device) const;

  [[nodiscard]] PinnedPages& pinned_pages() noexcept { return pinned_pages_; }

  /// The file's mapping, which lives as long as this object. Empty if the file is opened on demand,
  /// or page faults on it are slow.
  [[nodiscard]] std::span<const std::byte> lasting_mapping() const;

  /// Shared with the handles of its writes, which may outlive the file.
  [[nodiscard]] const std::shared_ptr<DroppedWrites>& dropped_writes() const noexcept {
    return dropped_writes_;
  }

  /// These three are for a file that is to replace another, and are as in `Replacement`.
  [[nodiscard]] std::filesystem::path temporary_name() const {
    return replacement_->name(open()->buffered());
  }
  void inherit_permissions(const Permissions& previous) const {
    replacement_->inherit_permissions(previous);
  }
  void commit(Withstands withstands = Withstands::power_cut);

  /// Whether it is to replace another, and no commit has been made or tried.
  [[nodiscard]] bool awaits_commit() const noexcept;

  /// Throws if the file awaits a commit, or if a write has failed and no wait has reported that.
  void prepare_to_close() const;

 private:
  static constexpr int sealed = -1;

  struct Registration {
    std::unique_ptr<cuda::CuFileHandle> handle;
    std::exception_ptr refusal;
  };

  /// What is known of a file that is opened on demand.
  struct Origin {
    std::string path;  ///< Absolute, since the working folder may change.
    Birth birth;
    Version version;
  };

  [[nodiscard]] std::shared_ptr<const OpenFile> reopen() const;
  [[nodiscard]] std::shared_ptr<const Registration> register_with_cufile(Device device) const;

  std::string name_;
  std::unique_ptr<Replacement> replacement_;
  std::shared_ptr<const OpenFile> kept_;  // Null if the file is opened on demand.
  base::Lazy<std::shared_ptr<const Registration>> registration_;  // Of a file that is kept open.
  Identity identity_ = open()->identity();
  bool is_writable_ = open()->is_writable();
  Origin origin_;
  PinnedPages pinned_pages_;
  std::filesystem::path new_entry_in_;  // The folder, if opening may have created the file.
  std::atomic<bool> is_entry_synced_{false};
  std::atomic<int> sync_error_{0};
  std::atomic<int> small_page_writes_{0};
  std::atomic<int> writes_in_flight_{0};  // Or `sealed`, from the start of a commit.
  std::atomic<bool> has_failed_write_{false};
  std::shared_ptr<DroppedWrites> dropped_writes_ = std::make_shared<DroppedWrites>();
};

}  // namespace headrace::storage
