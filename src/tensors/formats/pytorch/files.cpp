#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "base/crc.hpp"
#include "base/size.hpp"
#include "tensors/formats/identify.hpp"
#include "tensors/formats/pytorch.hpp"
#include "tensors/formats/pytorch/values.hpp"

namespace headrace::tensors::pytorch {
namespace {

constexpr std::string_view pickle_name = "/data.pkl";

/// An archive has one folder, of any name, around all its members.
bool is_main_pickle(std::string_view name) {
  return name.ends_with(pickle_name) && name.find('/') == name.size() - pickle_name.size();
}

Error oversized_pickle(std::string_view path) {
  return format_error(path,
                      fmt::format("its pickle passes the limit of {} bytes", pickle::max_size),
                      "Save its large values, such as NumPy arrays, as tensors");
}

pickle::Pickle read_main_pickle(const zip::Member& member, const FetchMember& fetch,
                                std::string_view path) {
  if (member.size > pickle::max_size) throw oversized_pickle(path);
  const std::string bytes = fetch(member);
  const std::uint32_t found =
      base::crc::checksum(base::crc::Polynomial::zip, std::as_bytes(std::span{bytes}));
  if (member.checksum != 0 && member.checksum != found) {
    throw Error{{.code = ErrorCode::bad_checksum,
                 .operation = "load",
                 .path = std::string{path},
                 .cause = fmt::format(
                     "its pickle is damaged: its checksum is {:08x}, but {:08x} was stored", found,
                     member.checksum),
                 .hint = "Get a new copy of the file"}};
  }
  if (auto whole = pickle::read(bytes, path)) return std::move(*whole);
  throw format_error(path, "its pickle is damaged: it has no end");
}

bool says_big_endian(const zip::Member& member, const FetchMember& fetch, std::string_view path) {
  const std::string order = member.size <= std::string_view{"little"}.size() ? fetch(member) : "";
  if (order == "little" || order == "big") return order == "big";
  throw format_error(path, "its byte order is neither 'little' nor 'big'");
}

/// Reads the parts of a legacy file in their order.
class LegacyFile {
 public:
  LegacyFile(const Fetch& fetch, std::uint64_t size, std::string_view path)
      : fetch_{&fetch}, size_{size}, path_{path} {}

  /// Only its end shows a pickle's length, so this fetches more until that is in sight.
  pickle::Pickle next_pickle() {
    while (true) {
      if (auto whole = pickle::read(std::string_view{start_}.substr(position_), path_)) {
        position_ += whole->size;
        return std::move(*whole);
      }
      if (start_.size() == size_) {
        throw format_error(path_, "it is cut short, as by an incomplete download, within a pickle",
                           "Download or copy it again");
      }
      if (start_.size() == pickle::max_size) throw oversized_pickle(path_);
      const std::uint64_t wanted = std::max<std::uint64_t>(4 * start_.size(), 64 * base::kib);
      start_ += fetch_one(*fetch_, start_.size(),
                          std::min({wanted, size_, pickle::max_size}) - start_.size());
    }
  }

  /// `keys` lists the storages in the file's order. Only `main` knows the size of their elements.
  Storages next_storages(const pickle::Pickle& main, const pickle::Pickle& keys) {
    const std::map<std::string_view, StorageReference> references = storage_references(main, path_);
    Storages storages;
    std::vector<Frame> counts;
    std::vector<std::uint64_t> expected;
    for (const pickle::Id id : keys.values[keys.root].items) {
      const std::string& key = keys.values[id].text;
      const auto found = references.find(key);
      if (found == references.end() || storages.contains(key)) {
        throw format_error(
            path_, fmt::format("it lists the storage {} twice, or never uses it", quote_name(key)));
      }
      const StorageReference& reference = found->second;
      const auto bits = count_bits({reference.count}, 8 * reference.item_size);
      if (!bits) throw format_error(path_, "a storage is larger than any file");
      counts.push_back({position_, std::string(count_size, '\0')});
      expected.push_back(reference.count);
      storages[key] = {.offset = position_ + count_size, .size = *bits / 8};
      position_ += count_size + (*bits / 8);
      if (position_ > size_) {
        throw cut_short(path_, size_, "the storage " + quote_name(key), position_);
      }
    }
    (*fetch_)(counts);
    for (std::size_t i = 0; i < counts.size(); ++i) {
      if (little_endian_at(counts[i].bytes, 0, count_size) == expected[i]) continue;
      throw format_error(path_, fmt::format("the storage at byte {} is not of the {} elements that "
                                            "its pickle gives it",
                                            counts[i].offset, expected[i]));
    }
    return storages;
  }

 private:
  static constexpr std::size_t count_size = 8;

  const Fetch* fetch_;
  std::uint64_t size_;
  std::string_view path_;
  std::string start_;
  std::uint64_t position_ = 0;
};

}  // namespace

// A legacy file starts with the pickle of a magic number, which each protocol writes in its way.
bool recognises(std::string_view start) {
  if (is_zip(start)) return is_main_pickle(zip::first_name(start));
  constexpr std::string_view magic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";
  constexpr std::size_t unframed = 2;
  constexpr std::size_t framed = 11;
  const std::size_t place = start.find(magic);
  return (start.starts_with('\x80') && (place == unframed || place == framed)) ||
         start.starts_with("L119547037146038801333356L\n.");
}

bool is_archive(std::span<const zip::Member> members) {
  return std::ranges::any_of(members, is_main_pickle, &zip::Member::name);
}

Contents parse_archive(std::span<const zip::Member> members, const FetchMember& fetch,
                       std::string_view path, std::optional<std::string> key) {
  const auto main = std::ranges::find_if(members, is_main_pickle, &zip::Member::name);
  if (main == members.end()) throw format_error(path, "its zip directory lacks data.pkl");
  const std::string folder = main->name.substr(0, main->name.find('/') + 1);
  const auto named = [&](const char* name) {
    return std::ranges::find(members, folder + name, &zip::Member::name);
  };
  if (named("constants.pkl") != members.end()) {
    throw format_error(path, "it is a TorchScript program, not a file of torch.save",
                       "If you trust it, open it with torch.jit.load, and save its state_dict()");
  }
  const auto order = named("byteorder");
  const bool is_big_endian = order != members.end() && says_big_endian(*order, fetch, path);

  const std::string prefix = folder + "data/";
  Storages storages;
  for (const zip::Member& member : members) {
    if (!member.name.starts_with(prefix)) continue;
    Storage storage{.offset = member.offset,
                    .size = member.size,
                    .checksum = member.checksum,
                    .is_big_endian = is_big_endian};
    if (member.is_deflated) storage.compressed_size = member.stored_size;
    if (!storages.emplace(member.name.substr(prefix.size()), storage).second) {
      throw format_error(path, "it has a duplicate of the member " + quote_name(member.name));
    }
  }
  return describe(read_main_pickle(*main, fetch, path), storages, path, std::move(key));
}

Contents parse_legacy(const Fetch& fetch, std::uint64_t file_size, std::string_view path) {
  constexpr std::int64_t only_version = 1001;
  LegacyFile file{fetch, file_size, path};
  file.next_pickle();  // The magic number.
  if (const auto version = file.next_pickle();
      version.values[version.root].number != only_version) {
    throw format_error(path, "it is of an unknown version of PyTorch's legacy format");
  }
  file.next_pickle();  // Facts about the writer's machine. The storages are little-endian on any.
  const pickle::Pickle main = file.next_pickle();
  return describe(main, file.next_storages(main, file.next_pickle()), path);
}

}  // namespace headrace::tensors::pytorch
