#include "transfer/request/source_set.hpp"

#include <algorithm>

#include <headrace/error.hpp>

#include "base/size.hpp"

namespace headrace::transfer {

// Delegating, so that the destructor undoes the sources added before one that throws.
SourceSet::SourceSet(std::span<const std::shared_ptr<storage::Source>> sources, Direction direction,
                     WriteLedger& ledger)
    : SourceSet{direction, ledger} {
  members_.reserve(sources.size());
  for (const auto& source : sources) add(source);
}

void SourceSet::add(const std::shared_ptr<storage::Source>& source) {
  const bool is_write = direction_ == Direction::write;
  if (is_write) source->begin_write();
  {
    const std::scoped_lock lock{ledger_->mutex_};
    WriteLedger::FileUse& entry = ledger_->entries_[source->identity()];
    ++entry.transfers;
    entry.writes_in_flight += is_write ? 1 : 0;
    members_.push_back({.source = source, .writes_ended = entry.writes_ended});
  }
  // Only now, so that the ledger sees every write that could change what this finds.
  members_.back().version = source->version();
}

SourceSet::~SourceSet() {
  const std::scoped_lock lock{ledger_->mutex_};
  for (const Member& member : members_) {
    const auto place = ledger_->entries_.find(member.source->identity());
    WriteLedger::FileUse& entry = place->second;
    if (direction_ == Direction::write) {
      --entry.writes_in_flight;
      ++entry.writes_ended;
      member.source->end_write(is_whole_);
    }
    if (--entry.transfers == 0) ledger_->entries_.erase(place);
  }
}

bool SourceSet::has_sequential() const noexcept {
  return std::ranges::any_of(
      members_, [](const Member& member) { return member.source->traits().is_sequential; });
}

bool SourceSet::has_remote() const noexcept {
  return std::ranges::any_of(
      members_, [](const Member& member) { return member.source->traits().needs_server; });
}

bool SourceSet::can_stream() const noexcept {
  return std::ranges::all_of(
      members_, [](const Member& member) { return member.source->traits().can_stream; });
}

void SourceSet::prepare(const ExtentList& extents, std::span<const Task> tasks,
                        bool must_grow_now) {
  if (direction_ != Direction::write) return;
  is_whole_ = false;
  std::vector<std::uint64_t> ends(size());
  for (std::size_t index = 0; index < extents.size(); ++index) {
    const Piece extent = extents[index];
    if (extent.length == 0) continue;
    const std::uint64_t end = extent.rows(extent.count - 1, 1).offset + extent.length;
    ends[extent.source] = std::max(ends[extent.source], end);
  }
  for (std::size_t index = 0; index < size(); ++index) {
    const storage::Source& source = (*this)[index];
    if (!source.traits().is_memory) storage::require_within_size_limit(source.name(), ends[index]);
  }

  constexpr std::uint64_t worth_reserving = base::mib;
  if (extents.bytes() < worth_reserving && !must_grow_now) return;
  std::vector<std::vector<storage::Range>> ranges(size());
  for (const FileRun& run : file_runs(tasks)) {
    if (run.range.length >= worth_reserving) ranges[run.source].push_back(run.range);
  }
  for (std::size_t index = 0; index < size(); ++index) {
    (*this)[index].reserve(ranges[index], ends[index]);
  }
}

void SourceSet::conclude(bool is_durable) {
  for (const Member& member : members_) {
    if (direction_ == Direction::read) {
      require_unchanged(member);
    } else if (is_durable) {
      member.source->sync();
    }
  }
  is_whole_ = true;
}

void SourceSet::require_unchanged(const Member& member) const {
  const storage::Version now = member.source->version();
  if (now == member.version) return;
  const bool has_shrunk = now.size < member.version.size;  // No write of ours does that.
  if (!has_shrunk) {
    const std::scoped_lock lock{ledger_->mutex_};
    const WriteLedger::FileUse& entry = ledger_->entries_.at(member.source->identity());
    if (entry.writes_in_flight > 0 || entry.writes_ended != member.writes_ended) return;
  }
  throw Error{{.code = ErrorCode::file_changed,
               .operation = "read",
               .path = member.source->name(),
               .cause = has_shrunk ? "the file shrank while it was being read"
                                   : "the file changed while it was being read",
               .hint = "Try again when nothing is writing to it"}};
}

}  // namespace headrace::transfer
