#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include <headrace/counters.hpp>

#include "storage/local/local_file.hpp"
#include "storage/source.hpp"
#include "transfer/plan/plan.hpp"

namespace headrace::transfer {

/// Tells an engine's own changes to a file from other people's.
class WriteLedger {
 private:
  friend class SourceSet;

  struct FileUse {
    int transfers = 0;
    int writes_in_flight = 0;
    std::uint64_t writes_ended = 0;
  };

  std::mutex mutex_;
  std::map<storage::Identity, FileUse> entries_;  // Only files that a transfer is using.
};

/// The files of one transfer, and what it must do to them as wholes: before its first task, and
/// after its last.
class SourceSet {
 public:
  /// Throws if it is for a write and one of them cannot be written.
  SourceSet(std::span<const std::shared_ptr<storage::Source>> sources, Direction direction,
            WriteLedger& ledger);
  SourceSet(const SourceSet&) = delete;
  SourceSet& operator=(const SourceSet&) = delete;
  ~SourceSet();

  [[nodiscard]] std::size_t size() const noexcept { return members_.size(); }
  [[nodiscard]] storage::Source& operator[](std::size_t index) const {
    return *members_[index].source;
  }

  [[nodiscard]] bool has_sequential() const noexcept;
  [[nodiscard]] bool has_remote() const noexcept;
  [[nodiscard]] bool can_stream() const noexcept;

  /// The file's size when the transfer was asked for.
  [[nodiscard]] std::uint64_t size_of(std::size_t index) const {
    return members_[index].version.size;
  }

  /// For a write: makes room in the files. From here on, they count as damaged until `conclude`.
  void prepare(const ExtentList& extents, std::span<const Task> tasks, bool must_grow_now);

  /// After the last task. A read throws `file_changed` if someone else changed a file meanwhile.
  void conclude(bool is_durable);

  /// For a failure that came to light after `conclude`.
  void mark_damaged() noexcept { is_whole_ = false; }

 private:
  struct Member {
    std::shared_ptr<storage::Source> source;
    storage::Version version{};
    std::uint64_t writes_ended = 0;
  };

  SourceSet(Direction direction, WriteLedger& ledger) : direction_{direction}, ledger_{&ledger} {}
  void add(const std::shared_ptr<storage::Source>& source);
  void require_unchanged(const Member& member) const;

  Direction direction_;
  WriteLedger* ledger_;
  std::vector<Member> members_;
  bool is_whole_ = true;
};

}  // namespace headrace::transfer
