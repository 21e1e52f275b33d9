#include "tensors/catalog/listing.hpp"

#include <algorithm>
#include <array>
#include <iterator>
#include <span>
#include <unordered_map>
#include <utility>

#include <fmt/core.h>

#include "base/crc.hpp"
#include "base/text.hpp"
#include "base/url.hpp"
#include "storage/inflated_source.hpp"
#include "storage/io_context.hpp"
#include "storage/local/blocks.hpp"
#include "storage/local/path.hpp"
#include "tensors/catalog/model_folder.hpp"
#include "tensors/formats/hrz/container.hpp"
#include "tensors/formats/npy.hpp"
#include "tensors/formats/zip.hpp"

namespace headrace::tensors {
namespace {

constexpr std::string_view member_suffix = ".npy";
constexpr std::size_t ordinary_header_size = 256;
constexpr std::uint64_t max_extra_header_bytes = 16 * base::mib;

std::string fetch(const storage::Source& source, std::uint64_t offset, std::size_t size,
                  storage::ReadMode mode = storage::ReadMode::cached) {
  std::string bytes(size, '\0');
  const storage::Segment segment{offset, reinterpret_cast<std::byte*>(bytes.data()), size};
  storage::IoContext io{2 * storage::block_size};
  if (size > 0) source.read({&segment, 1}, mode, io);
  return bytes;
}

std::vector<zip::Member> members_of(const Listing& file) {
  return zip::list(fetcher_for(*file.source()), file.version().size, file.path());
}

/// For a file that may be plain bytes, which are to stay out of the page cache.
storage::ReadMode sparing_mode(const storage::Source& source,
                               std::span<const storage::Segment> segments) {
  return source.is_cached(segments) ? storage::ReadMode::cached : storage::ReadMode::direct;
}

/// All places are read in one call, so that a disk or a server can fetch them together.
bool has_hdf5_user_block(const storage::Source& source, std::uint64_t size) {
  using Signature = std::array<char, hdf5_signature.size()>;
  std::array<Signature, 64> found{};
  std::vector<storage::Segment> segments;
  for (std::uint64_t at = smallest_hdf5_user_block; at != 0 && at + sizeof(Signature) <= size;
       at *= 2) {
    segments.push_back(
        {at, reinterpret_cast<std::byte*>(found.at(segments.size()).data()), sizeof(Signature)});
  }
  if (segments.empty()) return false;
  storage::IoContext io{2 * storage::block_size};
  source.read(segments, sparing_mode(source, segments), io);
  return std::ranges::any_of(
      found, [](const Signature& each) { return std::ranges::equal(each, hdf5_signature); });
}

std::string fetch_npy_header(const storage::Source& source, std::uint64_t offset,
                             const npy::Subject& subject) {
  const std::string start = fetch(source, offset, std::min(npy::start_size, subject.size));
  return fetch(source, offset, npy::header_size(start, subject));
}

/// Archivers add folders, and macOS a resource fork for each file.
bool is_clutter(const zip::Member& member) {
  return member.name.ends_with('/') || member.name.starts_with("__MACOSX/");
}

std::string_view name_of(const zip::Member& member) {
  const std::string_view name = member.name;
  return name.substr(0, name.size() - (name.ends_with(member_suffix) ? member_suffix.size() : 0));
}

/// One member for each name, as NumPy chooses: the last, but "a" before any "a.npy".
std::vector<const zip::Member*> one_for_each_name(std::span<const zip::Member> members) {
  std::vector<const zip::Member*> chosen;
  std::unordered_map<std::string_view, std::size_t> places;
  for (const zip::Member& member : members) {
    if (is_clutter(member)) continue;
    const auto [place, is_new] = places.try_emplace(name_of(member), chosen.size());
    if (is_new) chosen.push_back(&member);
    const zip::Member*& earlier = chosen[place->second];
    if (member.name.size() <= earlier->name.size()) earlier = &member;
  }
  return chosen;
}

/// A member's bytes lie in this source, from this offset.
std::pair<std::shared_ptr<storage::Source>, std::uint64_t> source_of_member(
    const zip::Member& member, const std::shared_ptr<storage::Source>& archive) {
  if (!member.is_deflated) return {archive, member.offset};
  return {std::make_shared<storage::InflatedSource>(
              archive, storage::Range{member.offset, member.stored_size}, member.size,
              "the array " + quote_name(name_of(member))),
          0};
}

/// A member with the suffix counts in any case, so that damage to its start is an error.
bool is_array(const zip::Member& member, const std::shared_ptr<storage::Source>& archive) {
  if (member.name.ends_with(member_suffix)) return true;
  const auto [source, offset] = source_of_member(member, archive);
  return fetch(*source, offset, std::min(npy::magic.size(), member.size)) == npy::magic;
}

/// Deflated headers could make a small archive huge to list, so `header_bytes` sums them up.
std::string fetch_member_header(const zip::Member& member,
                                const std::shared_ptr<storage::Source>& archive,
                                std::uint64_t& header_bytes) {
  const auto [source, offset] = source_of_member(member, archive);
  std::string header =
      fetch_npy_header(*source, offset, {archive->name(), name_of(member), member.size});
  header_bytes += header.size() - std::min(header.size(), ordinary_header_size);
  if (header_bytes <= max_extra_header_bytes) return header;
  throw format_error(
      archive->name(),
      fmt::format("its headers are too large: they pass the limit of {} bytes at the array {}",
                  max_extra_header_bytes, quote_name(name_of(member))));
}

Entry entry_for(const zip::Member& member, std::string_view header, std::string_view path) {
  const std::string_view name = name_of(member);
  if (!base::is_utf8(name)) {
    throw format_error(path, fmt::format("the name {} is not UTF-8", quote_name(name)));
  }
  Entry entry = npy::parse(header, {path, name, member.size});
  if (header.size() + entry.info.bytes < member.size) {
    throw format_error(path, fmt::format("the array {} is smaller than its member of the archive",
                                         quote_name(name)));
  }
  entry.info.offset = member.offset + (member.is_deflated ? 0 : header.size());
  if (member.is_deflated) entry.encoding.deflated = Deflated{member.stored_size, header.size()};

  // The member's checksum, less the header's share. Damage to either then shows.
  constexpr auto polynomial = base::crc::Polynomial::zip;
  const std::uint32_t of_header = base::crc::checksum(polynomial, std::as_bytes(std::span{header}));
  entry.encoding.checksum =
      member.checksum ^ base::crc::advance(polynomial, of_header, entry.info.bytes);
  entry.info.has_checksum = true;
  return entry;
}

FileContents list_npz(const Listing& file) {
  const std::string& path = file.path();
  const std::vector<zip::Member> members = members_of(file);
  FileContents archive;
  std::uint64_t header_bytes = 0;
  for (const zip::Member* member : one_for_each_name(members)) {
    if (!is_array(*member, file.source())) {
      const Error reason =
          format_error(path, fmt::format("the member {} is no array", quote_name(member->name)),
                       "Read it with a zip tool");
      archive.omissions.push_back({member->name, reason.details(), false});
      continue;
    }
    const std::string header = fetch_member_header(*member, file.source(), header_bytes);
    try {
      archive.entries.push_back(entry_for(*member, header, path));
    } catch (const npy::ObjectArrayError& error) {
      archive.omissions.push_back({std::string{name_of(*member)}, error.details()});
    }
  }
  if (archive.entries.empty() && !members.empty() &&
      std::ranges::none_of(archive.omissions, &Omission::is_array)) {
    throw format_error(path, "it is a zip archive with no .npy file in it",
                       "Unpack it, and name the model inside");
  }
  return archive;
}

pytorch::Contents parse_pytorch(const Listing& file) {
  const std::uint64_t size = file.version().size;
  if (!is_zip(fetch(*file.source(), 0, std::min(zip::local_header.size, size)))) {
    return pytorch::parse_legacy(fetcher_for(*file.source()), size, file.path());
  }
  // Such a file is many archives in a row, which the zip reader would call damaged.
  if (file.path().ends_with(".distcp")) throw distributed_checkpoint_refusal(file.path());
  const auto fetch_member = [&](const zip::Member& member) {
    const auto [source, offset] = source_of_member(member, file.source());
    return fetch(*source, offset, member.size);
  };
  return pytorch::parse_archive(members_of(file), fetch_member, file.path());
}

FileContents list_pytorch(const Listing& file) {
  auto [entries, objects, structure] = parse_pytorch(file);
  std::vector<Omission> omissions;
  std::ranges::copy_if(objects, std::back_inserter(omissions), &Omission::is_array);
  return {.entries = std::move(entries),
          .omissions = std::move(omissions),
          .objects = std::move(objects),
          .structure = std::move(structure)};
}

FileContents list_npy(const Listing& file) {
  const std::string name = base::printable(std::filesystem::path{file.path()}.stem().native());
  const npy::Subject subject{file.path(), name, file.version().size};
  return {{npy::parse(fetch_npy_header(*file.source(), 0, subject), subject)}};
}

FileContents list_safetensors(const Listing& file) {
  const std::uint64_t file_size = file.version().size;
  const std::string start = fetch(*file.source(), 0, std::min(safetensors::length_size, file_size));
  const std::uint64_t size = safetensors::header_size(start, file_size, file.path());
  auto [entries, metadata, mark] =
      safetensors::parse(fetch(*file.source(), start.size(), size), file_size, file.path());
  return {.entries = std::move(entries), .metadata = std::move(metadata), .mark = mark};
}

FileContents list_hrz(const Listing& file) {
  auto [entries, metadata, mark] =
      hrz::parse(fetcher_for(*file.source()), file.version().size, file.path());
  return {.entries = std::move(entries), .metadata = std::move(metadata), .mark = mark};
}

void require_no_metadata(const Metadata& metadata, std::string_view path) {
  if (metadata.empty()) return;
  throw save_refusal(path, "NumPy's formats have no metadata", "Save to a .safetensors file");
}

Layout lay_out_npy(std::span<const TensorInfo> tensors, const Metadata& metadata,
                   std::string_view path) {
  require_no_metadata(metadata, path);
  if (tensors.size() == 1) return npy::lay_out(tensors.front(), path);
  throw save_refusal(path, fmt::format("a .npy file holds one array, not {}", tensors.size()),
                     "Save to an .npz or a .safetensors file");
}

Layout lay_out_npz(std::span<const TensorInfo> tensors, const Metadata& metadata,
                   std::string_view path) {
  require_no_metadata(metadata, path);
  std::vector<zip::NewMember> members;
  for (const TensorInfo& tensor : tensors) {
    members.push_back({tensor.name + ".npy", npy::header_for(tensor, path), tensor.bytes});
  }
  return zip::lay_out(std::move(members), path);
}

bool has_npy_magic(std::string_view start) { return start.starts_with(npy::magic); }

using base::crc::Polynomial;

constexpr auto format_table = std::to_array<FileFormat>({
    {Format::safetensors,
     "safetensors",
     {".safetensors"},
     Polynomial::castagnoli,
     is_safetensors,
     list_safetensors,
     safetensors::lay_out},
    {Format::hrz,
     "hrz",
     {".hrz"},
     Polynomial::castagnoli,
     hrz::recognises,
     list_hrz,
     safetensors::lay_out},
    {Format::npy, "npy", {".npy"}, Polynomial::castagnoli, has_npy_magic, list_npy, lay_out_npy},
    {Format::pytorch, "pytorch", {}, Polynomial::zip, pytorch::recognises, list_pytorch, nullptr},
    {Format::npz, "npz", {".npz"}, Polynomial::zip, is_zip, list_npz, lay_out_npz},
});

const FileFormat* recognise(std::string_view start) {
  const auto* const found = std::ranges::find_if(
      format_table, [&](const FileFormat& format) { return format.recognises(start); });
  return found == format_table.end() ? nullptr : found;
}

}  // namespace

Fetch fetcher_for(const storage::Source& source) {
  return [&source](std::span<Frame> frames) {
    constexpr std::size_t most_at_once = 1024;
    storage::IoContext io{2 * storage::block_size};
    std::vector<storage::Segment> segments;
    for (Frame& frame : frames) {
      auto* const memory = reinterpret_cast<std::byte*>(frame.bytes.data());
      if (!frame.bytes.empty()) segments.push_back({frame.offset, memory, frame.bytes.size()});
    }
    for (std::span rest{segments}; !rest.empty();) {
      const std::span some = rest.first(std::min(most_at_once, rest.size()));
      source.read(some, storage::ReadMode::cached, io);
      rest = rest.subspan(some.size());
    }
  };
}

const FileFormat* format_by_suffix(std::string_view name) noexcept {
  for (const FileFormat& format : format_table) {
    for (const std::string_view suffix : format.suffixes) {
      if (!suffix.empty() && name.ends_with(suffix)) return &format;
    }
  }
  return nullptr;
}

const FileFormat& file_format(Format format) noexcept {
  return *std::ranges::find(format_table, format, &FileFormat::format);
}

Listing::Listing(const std::filesystem::path& path) : Listing{storage::open_for_reading(path)} {}

const FileFormat* Listing::format() const {
  const std::string start = fetch(*source_, 0, std::min(identifying_size, version_.size));
  if (const FileFormat* format = recognise(start)) {
    // Some versions of PyTorch, and zip tools, put another member before the pickle.
    const bool is_pytorch = format->format == Format::npz &&
                            !zip::first_name(start).ends_with(member_suffix) &&
                            pytorch::is_archive(members_of(*this));
    return is_pytorch ? &file_format(Format::pytorch) : format;
  }
  const bool is_hdf5 = !is_index_or_foreign(start) && has_hdf5_user_block(*source_, version_.size);
  const Guess guess = guess_format(is_hdf5 ? hdf5_signature : std::string_view{start}, path());
  return guess == Guess::index ? nullptr : &file_format(Format::safetensors);
}

bool Listing::has_known_format() const {
  const storage::Segment first{.length = std::min(identifying_size, version_.size)};
  if (first.length == 0) return false;
  const std::string start = fetch(*source_, 0, first.length, sparing_mode(*source_, {&first, 1}));
  return recognise(start) != nullptr || is_index_or_foreign(start) ||
         has_hdf5_user_block(*source_, version_.size);
}

bool Listing::is_npy() const {
  return fetch(*source_, 0, std::min(npy::magic.size(), version_.size)) == npy::magic;
}

ShardIndex Listing::as_index() const {
  if (version_.size > ShardIndex::max_size) {
    throw format_error(path(),
                       fmt::format("it is too large for an index: {} bytes, with a limit of {}",
                                   version_.size, ShardIndex::max_size));
  }
  ShardIndex index = parse_shard_index(fetch(*source_, 0, version_.size), path());
  const auto url = base::parse_url(path());
  const auto name =
      parse_model_name(std::filesystem::path{url ? url->path : path()}.filename().native());
  if (name && name->format == Format::hrz) {
    for (std::string& shard : index.shards) shard = name_in(Format::hrz, shard);
  }
  return index;
}

}  // namespace headrace::tensors
