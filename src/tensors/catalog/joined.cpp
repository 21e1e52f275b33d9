#include "tensors/catalog/joined.hpp"

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

#include <fmt/core.h>

#include "base/crc.hpp"
#include "base/text.hpp"
#include "tensors/formats/pytorch/distcp.hpp"
#include "tensors/formats/safetensors_checksums.hpp"

namespace headrace::tensors {
namespace {

Error tensor_fault(const Catalog& catalog, std::string_view name, std::string_view fault) {
  return format_error(catalog.path.native(),
                      fmt::format("the tensor {} {}", quote_name(name), fault),
                      "Copy all the files of one save");
}

/// Gives each stored tensor to the whole one that it is a part of.
void assign_parts(Catalog& whole) {
  const Catalog& stored = *whole.stored;
  for (std::size_t number = 0; number < stored.tensors.size(); ++number) {
    const TensorInfo& part = stored.tensors[number];
    if (part.name == parts::record_key) continue;
    std::optional<std::pair<std::string_view, parts::Box>> place{
        {part.name, {Shape(part.shape.size()), part.shape}}};
    if (!whole.numbers.contains(part.name)) place = parts::parse_name(part.name);
    if (!place || !whole.numbers.contains(place->first) || place->second.shape != part.shape) {
      throw tensor_fault(whole, part.name, "is no part of any that the checkpoint lists");
    }
    whole.parts[whole.numbers.at(place->first)].push_back({number, place->second.offset});
  }
}

/// Describes a whole tensor by its parts, and drops those that are empty.
void join_tensor(Catalog& whole, std::size_t number) {
  const Catalog& stored = *whole.stored;
  TensorInfo& tensor = whole.tensors[number];
  std::vector<StoredPart>& own = whole.parts[number];
  if (own.empty()) throw tensor_fault(whole, tensor.name, "is in none of the shards");
  tensor.dtype = stored.tensors[own.front().number].dtype;
  tensor.has_checksum = true;
  std::vector<parts::Box> boxes;
  for (const auto& [index, offset] : own) {
    const TensorInfo& part = stored.tensors[index];
    if (part.dtype != tensor.dtype) {
      throw tensor_fault(whole, tensor.name, "has parts of several types");
    }
    boxes.push_back({offset, part.shape});
    tensor.bytes += part.bytes;
    tensor.has_checksum &= part.has_checksum || part.bytes == 0;
    if (part.compressed_bytes) {
      tensor.compressed_bytes = tensor.compressed_bytes.value_or(0) + *part.compressed_bytes;
    }
  }
  if (tensor.shape.size() > max_rank || !count_bits(tensor.shape, bits_of(tensor.dtype))) {
    throw tensor_fault(whole, tensor.name, "is larger than any memory");
  }
  if (const auto fault = parts::tiling_fault(tensor.shape, boxes)) {
    throw tensor_fault(whole, tensor.name, *fault);
  }
  std::erase_if(own,
                [&](const StoredPart& part) { return stored.tensors[part.number].bytes == 0; });
  if (own.empty()) return;
  tensor.file = stored.tensors[own.front().number].file;
  tensor.offset = stored.tensors[own.front().number].offset;
  if (own.size() == 1) whole.encodings[number] = stored.encodings[own.front().number];
}

/// Lists the archives of a folder's `.distcp` files as stored tensors and values.
class DistcpFolder {
 public:
  DistcpFolder(const std::filesystem::path& given, const Listing& metadata)
      : folder_{std::filesystem::path{metadata.path()}.parent_path()} {
    stored_.path = given;
    stored_.format = Format::pytorch;
    add_file(metadata);
  }

  Catalog run(std::vector<pytorch::DistcpItem> listed) && {
    for (const pytorch::DistcpItem& item : listed) {
      for (const pytorch::DistcpArchive& archive : item.archives) files_[archive.file];
    }
    for (auto& [name, number] : files_) {
      number = stored_.paths.size();
      add_file(open_shard(folder_ / name));
      stored_.sources.back()->set_group_size(files_.size());
    }
    std::vector<parts::Item> items;
    for (pytorch::DistcpItem& item : listed) {
      std::optional<std::string> value;
      if (item.shape) {
        add_parts(item, *item.shape);
      } else {
        value = add_value(item);
      }
      items.push_back({std::move(item.name), std::move(item.keys), std::move(value)});
    }
    for (const TensorInfo& tensor : stored_.tensors) {
      if (stored_.numbers.emplace(tensor.name, stored_.numbers.size()).second) continue;
      throw tensor_fault(stored_, tensor.name, "is listed twice");
    }
    stored_.metadata = parts::format_records(record_, items, stored_.path.native());
    return join_parts(std::move(stored_), record_);
  }

 private:
  static Listing open_shard(const std::filesystem::path& path) try {
    return Listing{path};
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_found) throw;
    throw missing_shard(path.native(), pytorch::distcp_metadata_name);
  }

  void add_file(const Listing& file) {
    stored_.paths.emplace_back(file.path());
    stored_.sources.push_back(file.source());
    stored_.versions.push_back(file.version());
    stored_.marks.push_back(safetensors::no_mark);
  }

  void add_tensor(Entry entry) {
    stored_.tensors.push_back(std::move(entry.info));
    stored_.encodings.push_back(std::move(entry.encoding));
  }

  void add_parts(const pytorch::DistcpItem& item, const Shape& whole) {
    record_.shapes.emplace_back(item.name, whole);
    for (const pytorch::DistcpArchive& archive : item.archives) {
      pytorch::Contents contents = read(archive, item.name);
      if (!contents.objects.empty()) throw Error{contents.objects.front().reason};
      if (contents.entries.size() != 1) throw tensor_fault(stored_, item.name, "is no tensor");
      TensorInfo& part = contents.entries.front().info;
      part.name = parts::stored_name(item.name, whole, {archive.offset, part.shape});
      add_tensor(std::move(contents.entries.front()));
    }
  }

  /// Gives its node.
  std::string add_value(const pytorch::DistcpItem& item) {
    if (item.archives.size() != 1) {
      throw format_error(stored_.path.native(),
                         fmt::format("it does not store {} exactly once", quote_name(item.name)));
    }
    auto [entries, objects, structure] = read(item.archives.front(), item.name);
    for (Entry& entry : entries) {
      record_.shapes.emplace_back(entry.info.name, entry.info.shape);
      add_tensor(std::move(entry));
    }
    std::ranges::copy_if(objects, std::back_inserter(stored_.omissions), &Omission::is_array);
    std::ranges::move(objects, std::back_inserter(stored_.objects));
    return std::move(structure.json);
  }

  pytorch::Contents read(const pytorch::DistcpArchive& archive, const std::string& name) {
    const std::size_t file = files_.at(archive.file);
    const std::string& path = stored_.paths[file].native();
    const std::uint64_t size = stored_.versions[file].size;
    if (archive.start + archive.size > size) {
      throw cut_short(path, size, quote_name(name), archive.start + archive.size);
    }
    // Archives that overlap could make a small folder endless to list.
    if ((listed_bytes_[file] += archive.size) > size) {
      throw format_error(path, "the metadata puts several items in the same bytes of it");
    }
    const Fetch in_file = fetcher_for(*stored_.sources[file]);
    const auto in_archive = [&](std::span<Frame> frames) {
      for (Frame& frame : frames) frame.offset += archive.start;
      in_file(frames);
      for (Frame& frame : frames) frame.offset -= archive.start;
    };
    pytorch::Contents contents = pytorch::parse_item(in_archive, archive.size, name, path);
    for (Entry& entry : contents.entries) {
      entry.info.file = file;
      entry.info.offset += archive.start;
    }
    return contents;
  }

  std::filesystem::path folder_;
  Catalog stored_;
  parts::Record record_;
  std::map<std::string, std::size_t> files_;  // Their numbers in the catalog, by name.
  std::map<std::size_t, std::uint64_t> listed_bytes_;
};

}  // namespace

Catalog join_parts(Catalog stored, const parts::Record& record) {
  Catalog whole;
  static_cast<CatalogFiles&>(whole) = stored;
  whole.stored = std::make_shared<const Catalog>(std::move(stored));

  for (const auto& [name, shape] : record.shapes) whole.tensors.push_back({name, {}, shape});
  whole.encodings.resize(whole.tensors.size());
  whole.parts.resize(whole.tensors.size());
  for (const TensorInfo& tensor : whole.tensors) {
    if (whole.numbers.emplace(tensor.name, whole.numbers.size()).second) continue;
    throw tensor_fault(whole, tensor.name, "is listed twice");
  }
  assign_parts(whole);
  for (std::size_t number = 0; number < whole.tensors.size(); ++number) join_tensor(whole, number);
  return whole;
}

// Tools copy metadata to files of other tensors, so the record counts only beside its empty tensor.
Catalog join_recorded_parts(Catalog shards) {
  const auto entry = shards.metadata.find(parts::record_key);
  if (entry == shards.metadata.end() || !shards.numbers.contains(parts::record_key)) return shards;
  const parts::Record record = parts::parse_record(entry->second, shards.path.native());
  const auto found = checksum_of_parts(shards);
  if (!shards.mixed_saves && found && record.checksum && found != record.checksum) {
    shards.mixed_saves = format_error(
        shards.path.native(), "its shards are not all of one save",
        "Copy all the shards from one save, or turn `verify` off to take them as they are");
  }
  return join_parts(std::move(shards), record);
}

std::optional<std::uint32_t> checksum_of_parts(const Catalog& stored) {
  std::vector<std::pair<std::string_view, std::uint32_t>> by_name;
  for (std::size_t number = 0; number < stored.tensors.size(); ++number) {
    const TensorInfo& part = stored.tensors[number];
    if (part.bytes == 0) continue;
    if (!part.has_checksum) return std::nullopt;
    by_name.emplace_back(part.name, stored.encodings[number].checksum);
  }
  std::ranges::sort(by_name);
  std::vector<std::uint32_t> checksums;
  checksums.reserve(by_name.size());
  for (const auto& [name, checksum] : by_name) checksums.push_back(checksum);
  const std::string text = safetensors::format_checksums(checksums);
  return base::crc::checksum(base::crc::Polynomial::castagnoli, std::as_bytes(std::span{text}));
}

Catalog read_distcp(const std::filesystem::path& given, const Listing& metadata) {
  const std::uint64_t size = metadata.version().size;
  if (size > pickle::max_size) {
    throw format_error(metadata.path(),
                       fmt::format("its pickle passes the limit of {} bytes", pickle::max_size),
                       "If you trust it, load it with PyTorch's own reader");
  }
  const std::string bytes = fetch_one(fetcher_for(*metadata.source()), 0, size);
  return DistcpFolder{given, metadata}.run(pytorch::parse_distcp_metadata(bytes, metadata.path()));
}

}  // namespace headrace::tensors
