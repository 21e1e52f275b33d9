#include "tensors/load/pinning.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "storage/local/local_file.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/formats/hrz/container.hpp"
#include "transfer/plan/plan.hpp"

namespace headrace::tensors {
namespace {

storage::Range stored_range(const TensorInfo& tensor, const Encoding& encoding) {
  if (encoding.blocks.empty()) return {tensor.offset, tensor.bytes};
  const StoredBlock& last = encoding.blocks[encoding.blocks.size() - 1];
  return {tensor.offset, last.offset + hrz::padded_size(last.code) - tensor.offset};
}

/// Pinning has a fixed cost, so tensors that meet in their file share one run.
std::vector<transfer::FileRun> merged_runs(std::vector<transfer::FileRun> runs) {
  std::ranges::sort(runs, {},
                    [](const auto& run) { return std::pair{run.source, run.range.offset}; });
  std::vector<transfer::FileRun> merged;
  for (const transfer::FileRun& run : runs) {
    if (!merged.empty() && merged.back().source == run.source &&
        merged.back().range.end() == run.range.offset) {
      merged.back().range.length += run.range.length;
    } else {
      merged.push_back(run);
    }
  }
  return merged;
}

}  // namespace

std::uint64_t pin_tensors(const Model& model, std::span<const std::string> names, Device device) {
  const Catalog& catalog = catalog_of(model);
  std::vector<transfer::FileRun> runs;
  for (const std::string& name : names) {
    const std::size_t number = number_of(catalog, name);
    const TensorInfo& tensor = catalog.tensors[number];
    const Encoding& encoding = catalog.encodings[number];
    if (encoding.deflated || !encoding.strides.empty()) continue;
    runs.push_back({static_cast<std::uint32_t>(tensor.file), stored_range(tensor, encoding)});
  }
  std::uint64_t bytes = 0;
  for (const auto& [source, range] : merged_runs(std::move(runs))) {
    if (storage::LocalFile* const file = catalog.sources[source]->local()) {
      bytes += file->pinned_pages().add(*file->open(), range, device);
    }
  }
  return bytes;
}

}  // namespace headrace::tensors
