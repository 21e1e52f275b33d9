// Saves one model from all ranks. Each writes shards, and rank 0 holds the folder and commits.

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include <fmt/core.h>

#include <headrace/ranks.hpp>

#include "base/clock.hpp"
#include "cluster/exchange.hpp"
#include "cluster/shared_tensors.hpp"
#include "tensors/formats/safetensors_checksums.hpp"
#include "tensors/save/background_saves.hpp"
#include "tensors/save/folder_save.hpp"
#include "tensors/save/plan.hpp"

namespace headrace {
namespace cluster {
namespace {

namespace fs = std::filesystem;
using Writes = std::span<const TensorWrite>;

void write_offers(Message& message, Writes writes, const SplitAxes& split) {
  for (const TensorWrite& tensor : writes) {
    const auto axis = split.find(tensor.name);
    message.add(tensor.name).add(to_string(tensor.dtype)).add(tensor.shape);
    message.add(tensor.memory.size());
    message.add(axis == split.end() ? 0 : axis_of(tensor.name, tensor.shape, axis->second) + 1);
  }
}

std::vector<Offer> read_offers(Fields fields) {
  std::vector<Offer> offers;
  while (fields.has_more()) {
    Offer& offer = offers.emplace_back();
    offer.tensor.name = fields.text();
    offer.tensor.dtype = parse_dtype(fields.text());
    offer.tensor.shape = fields.shape();
    offer.tensor.bytes = fields.number();
    if (const std::uint64_t axis = fields.number(); axis > 0) offer.split_axis = axis - 1;
  }
  return offers;
}

/// One call of `save`, on one rank.
class RankSave {
 public:
  RankSave(Ranks& ranks, fs::path path, SaveOptions options, const Engine& engine)
      : agreement_{ranks, "save"},
        path_{std::move(path)},
        options_{std::move(options)},
        engine_{&engine} {}

  Report run(Writes own, const SplitAxes& split) && {
    const auto offers = agreement_.all_gather([&](Message& message) {
      check_request(own, split);
      message.add(to_string(place_.format));
      write_offers(message, own, split);
    });
    agreement_.try_local(
        [&] { assignments_ = choose_writers(offers_by_rank(offers), path_.native()); });
    adopt_metadata();
    require_equal_replicas(agreement_, assignments_, own, path_.native());
    const std::vector<Buffer> joined = join_parts(agreement_, assignments_, own);
    count_shards(agreement_.all_gather([&](Message& message) {
      plan(own, joined);
      for (const tensors::NewFile& file : files_) message.add(file.tensors.size());
    }));
    // Only rank 0 commits, so a lone writer of another rank takes the way of shards too. That
    // checks that it sees the same folder.
    if (shard_count_ > 1 || first_writer() != 0) {
      save_shards();
    } else {
      agreement_.barrier_after([&] {
        if (agreement_.is_leader()) report_ = plan_->run(options_, *engine_);
      });
    }
    agreement_.barrier_after(
        [] { tensors::BackgroundSaves::instance().throw_unreported_failures(); });
    report_.seconds = base::seconds_since(start_);
    return std::move(report_);
  }

 private:
  [[nodiscard]] std::size_t self() const { return agreement_.ranks().rank(); }

  static std::size_t writer_of(const Assignment& assignment) {
    return assignment.holders[assignment.writer].rank;
  }

  /// The rank that writes the model's first shard.
  [[nodiscard]] std::size_t first_writer() const {
    if (assignments_.empty()) return 0;
    return writer_of(*std::ranges::min_element(assignments_, {}, writer_of));
  }

  /// Throws unless all ranks save in one format.
  [[nodiscard]] std::vector<std::vector<Offer>> offers_by_rank(
      std::span<const std::string> messages) const {
    std::vector<std::vector<Offer>> by_rank;
    for (const std::string& message : messages) {
      Fields fields{message};
      if (fields.text() != to_string(place_.format)) {
        throw tensors::save_refusal(path_.native(), "only some of the ranks would compress it",
                                    "Give all ranks the same path and `compress`");
      }
      by_rank.push_back(read_offers(fields));
    }
    return by_rank;
  }

  void check_request(Writes own, const SplitAxes& split) {
    const auto refuse = [&](std::string cause, std::string hint) {
      return tensors::save_refusal(path_.native(), std::move(cause), std::move(hint));
    };
    const tensors::SaveTarget target = tensors::SavePlan{path_, own, options_}.target();
    if (!target.weights) {
      throw refuse("the path is that of one file, but each rank writes its own",
                   target.hint_for_shards);
    }
    path_ = target.path;
    place_ = *target.weights;
    std::set<std::string_view> names;
    std::set<Device> devices{Device::host()};
    for (const TensorWrite& tensor : own) {
      names.insert(tensor.name);
      if (!tensor.memory.empty()) devices.insert(locate(tensor.memory.data()).device);
    }
    for (const auto& [name, axis] : split) {
      if (names.contains(name)) continue;
      throw refuse(
          fmt::format("{} is to be split, but is not among the tensors", tensors::quote_name(name)),
          "");
    }
    for (const Device device : devices) follow(options_.stream, device);
    tensors::BackgroundSaves::instance().wait_for(path_, options_);
  }

  /// Replaces this rank's metadata with that of rank 0.
  void adopt_metadata() {
    const auto messages = agreement_.all_gather([&](Message& message) {
      if (!agreement_.is_leader()) return;
      for (const auto& [key, value] : options_.metadata) message.add(key).add(value);
    });
    options_.metadata.clear();
    for (Fields fields{messages.front()}; fields.has_more();) {
      const std::string_view key = fields.text();
      options_.metadata.emplace(key, fields.text());
    }
    if (self() != first_writer()) tensors::keep_for_later_shards(options_.metadata);
  }

  void plan(Writes own, std::span<const Buffer> joined) {
    std::vector<TensorWrite> writes;
    for (std::size_t i = 0; i < assignments_.size(); ++i) {
      const Assignment& assignment = assignments_[i];
      if (writer_of(assignment) != self()) continue;
      TensorWrite& write = writes.emplace_back(own[assignment.holders[assignment.writer].offer]);
      write.shape = assignment.whole.shape;
      if (assignment.is_joined()) write.memory = joined[i];
    }
    const auto files = plan_.emplace(path_, writes, options_).files();
    if (!writes.empty()) files_.assign(files.begin(), files.end());
  }

  /// Numbers the shards, and builds the index on rank 0. A rank's message has the number of tensors
  /// in each of its files, which hold them in the order of `assignments_`.
  void count_shards(std::span<const std::string> messages) {
    std::vector<std::vector<std::size_t>> shards(messages.size());  // Of each rank's tensors.
    for (std::size_t rank = 0; rank < messages.size(); ++rank) {
      if (rank == self()) first_shard_ = shard_count_;
      for (Fields counts{messages[rank]}; counts.has_more(); ++shard_count_) {
        shards[rank].insert(shards[rank].end(), counts.number(), shard_count_);
      }
    }
    if (!agreement_.is_leader()) return;
    std::vector<std::size_t> placed(messages.size());
    for (const Assignment& assignment : assignments_) {
      const std::size_t rank = writer_of(assignment);
      index_.tensors.push_back({assignment.whole.name, shards[rank].at(placed[rank]++)});
      total_bytes_ += assignment.whole.bytes;
    }
  }

  void save_shards() {
    std::optional<tensors::FolderSave> leader;
    try {
      const auto messages = agreement_.all_gather([&](Message& message) {
        if (!agreement_.is_leader()) return;
        const std::vector<fs::path> previous = leader.emplace(place_, options_).previous_files();
        message.add(previous.size());
        for (const fs::path& file : previous) message.add(file.filename().native());
        for (const std::string& name :
             leader->name_shards(shard_count_, std::move(index_), total_bytes_, *engine_)) {
          message.add(name);
        }
        leader->record_shards(*engine_);
      });
      std::vector<fs::path> previous;
      agreement_.barrier_after([&] { previous = name_files(Fields{messages.front()}); });
      write_shards(previous);
      agreement_.barrier_after([&] {
        if (!leader) return;
        leader->commit();
        leader->clean_up(report_);
      });
    } catch (...) {
      if (leader) leader->abandon();
      throw;
    }
  }

  /// Gives this rank's files the names that rank 0 chose, and returns the previous model's files.
  std::vector<fs::path> name_files(Fields names) {
    const fs::path folder = fs::absolute(place_.folder);
    std::vector<fs::path> previous(names.number());
    for (fs::path& file : previous) file = folder / names.text();
    for (std::size_t skipped = 0; skipped < first_shard_; ++skipped) names.text();
    for (tensors::NewFile& file : files_) file.path = folder / names.text();
    if (files_.empty() || tensors::is_recorded(place_, files_.front().path.filename())) {
      return previous;
    }
    throw tensors::save_refusal(path_.native(), "it is not the folder that rank 0 sees",
                                "Give all ranks one folder, on a file system that they share");
  }

  /// No shard gets a name until all are written, so that a kill seldom leaves any behind.
  void write_shards(std::span<const fs::path> previous) {
    tensors::Written written;
    const auto messages = agreement_.all_gather([&](Message& message) {
      written = tensors::write_tensors(files_, place_.format, options_, *engine_);
      message.add(written.checksum_lists());
    });
    agreement_.barrier_after([&] {
      std::string lists;
      for (const std::string& message : messages) lists += Fields{message}.text();
      tensors::write_frames(files_, written, tensors::safetensors::mark_of(lists));
    });
    agreement_.barrier_after([&] {
      tensors::inherit_permissions(previous, written.files);
      for (const File& file : written.files) file.commit();
    });
    report_ = std::move(written.report);
  }

  base::Clock::time_point start_ = base::Clock::now();
  Agreement agreement_;
  fs::path path_;
  tensors::WeightsPlace place_;
  SaveOptions options_;
  const Engine* engine_;
  std::vector<Assignment> assignments_;
  std::optional<tensors::SavePlan> plan_;
  std::vector<tensors::NewFile> files_;  // This rank's.
  std::size_t first_shard_ = 0;
  std::size_t shard_count_ = 0;
  tensors::ShardIndex index_;  // Only rank 0 has this and `total_bytes_`.
  std::uint64_t total_bytes_ = 0;
  Report report_;
};

}  // namespace
}  // namespace cluster

Report save(Ranks& ranks, const std::filesystem::path& folder, std::span<const TensorWrite> tensors,
            const SplitAxes& split, const SaveOptions& options, const Engine& engine) {
  return cluster::RankSave{ranks, folder, options, engine}.run(tensors, split);
}

}  // namespace headrace
