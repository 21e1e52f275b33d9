#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include <headrace/save.hpp>

#include "tensors/formats/parts.hpp"

// Saves a distributed checkpoint, in the three steps that torch.distributed.checkpoint gives a back
// end. The last step never comes if a rank fails, so no lock is held between them. Instead the
// ranks stage their shards under hidden names, and the last step is a whole `FolderSave`.
namespace headrace::tensors {

/// On one rank, before any writes: makes the folder, and removes what earlier saves left staged.
void begin_staged_save(const std::filesystem::path& folder, const SaveOptions& options);

struct StagedShards {
  std::vector<std::string> names;
  Report report;
};

/// On each rank: writes its tensors and parts durably, under their stored names.
[[nodiscard]] StagedShards stage_shards(const std::filesystem::path& folder,
                                        std::span<const TensorWrite> tensors, SaveOptions options,
                                        const Engine& engine);

/// On one rank, once all have succeeded: makes their shards the folder's model. It first checks
/// that they hold all of the record's tensors. If it fails, it removes them.
void commit_staged_save(const std::filesystem::path& folder, std::vector<std::string> shards,
                        parts::Record record, std::span<const parts::Item> items,
                        SaveOptions options, const Engine& engine);

}  // namespace headrace::tensors
