#include "tensors/save/plan.hpp"

#include <unordered_set>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/formats/npy.hpp"
#include "tensors/formats/safetensors.hpp"
#include "tensors/formats/zip.hpp"
#include "tensors/save/folder_save.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;
using Writes = std::span<const TensorWrite>;

std::vector<TensorInfo> describe(Writes tensors, std::string_view path) {
  std::vector<TensorInfo> infos;
  infos.reserve(tensors.size());
  std::unordered_set<std::string_view> names;
  for (const auto& [name, dtype, shape, memory, numpy_type] : tensors) {
    const auto refuse = [&, quoted = name](std::string_view what) {
      return save_refusal(path, fmt::format("the tensor {} {}", quote_name(quoted), what), "");
    };
    if (!base::is_utf8(name)) throw refuse("has a name that is not UTF-8");
    if (!names.insert(name).second) throw refuse("is given twice");
    if (shape.size() > max_rank) throw refuse(fmt::format("has more than {} axes", max_rank));
    if (dtype != DType::opaque && count_bits(shape, bits_of(dtype)) != 8 * memory.size()) {
      throw refuse(fmt::format("has {} bytes, which is not the size of {} of shape {}",
                               memory.size(), to_string(dtype), format_shape(shape)));
    }
    infos.push_back({std::string{name}, dtype, shape, memory.size(), std::string{numpy_type}});
  }
  return infos;
}

Layout lay_out(Format format, std::span<const TensorInfo> tensors, const Metadata& metadata,
               std::string_view path) {
  if (format == Format::safetensors) return safetensors::lay_out(tensors, metadata, path);
  if (!metadata.empty()) {
    throw save_refusal(path, "NumPy's formats have no metadata", "Save to a .safetensors file");
  }
  if (format == Format::npy) {
    if (tensors.size() == 1) return npy::lay_out(tensors.front(), path);
    throw save_refusal(path, fmt::format("a .npy file holds one array, not {}", tensors.size()),
                       "Save to an .npz or a .safetensors file");
  }
  std::vector<zip::NewMember> members;
  for (const TensorInfo& tensor : tensors) {
    members.push_back({tensor.name + ".npy", npy::header_for(tensor, path), tensor.bytes});
  }
  return zip::lay_out(std::move(members), path);
}

/// Fills one file after another, in the caller's order. There is always at least one.
std::vector<NewFile> divide(const fs::path& path, Format format, Writes tensors,
                            std::span<const TensorInfo> infos, const SaveOptions& options) {
  if (options.max_shard_size == 0U) {
    throw save_refusal(path.native(), "max_shard_size is 0", "Give a size such as 5GB");
  }
  const std::uint64_t limit = options.max_shard_size.value_or(~std::uint64_t{0});
  std::vector<NewFile> files;
  Metadata metadata = options.metadata;
  std::size_t end = 0;
  do {
    const std::size_t first = end;
    for (std::uint64_t bytes = 0; end < infos.size(); bytes += infos[end++].bytes) {
      if (end > first && bytes + infos[end].bytes > limit) break;
    }
    const auto shard = infos.subspan(first, end - first);
    files.push_back({path, tensors.subspan(first, shard.size()),
                     lay_out(format, shard, metadata, path.native())});
    keep_for_later_shards(metadata);
  } while (end < infos.size());
  return files;
}

}  // namespace

void keep_for_later_shards(Metadata& metadata) {
  std::erase_if(metadata, [](const auto& entry) { return entry.first.starts_with("headrace."); });
}

SavePlan::SavePlan(const fs::path& path, Writes tensors, const SaveOptions& options)
    : target_{find_save_target(path)}, infos_{describe(tensors, target_.path.native())} {
  tensors_.reserve(tensors.size());
  for (const TensorInfo& info : infos_) {
    tensors_.push_back({.name = info.name, .memory = tensors[tensors_.size()].memory});
  }
  files_ = divide(target_.path, target_.format, tensors_, infos_, options);
  if (!target_.weights && files_.size() > 1) {
    throw save_refusal(target_.path.native(),
                       "the tensors pass max_shard_size, but the path is that of one file",
                       target_.hint_for_shards);
  }
}

Report SavePlan::run(const SaveOptions& options, const Engine& engine) {
  if (target_.is_folder || files_.size() > 1 || (target_.weights && has_shards(*target_.weights))) {
    return save_to_folder(target_.weights.value(), std::move(files_), options, engine);
  }
  Written written = write_files(files_, target_.format, options, engine);
  written.files.front().commit();
  return std::move(written.report);
}

}  // namespace headrace::tensors
