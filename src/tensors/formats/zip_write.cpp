#include <initializer_list>
#include <utility>

#include <fmt/core.h>

#include "base/crc.hpp"
#include "tensors/formats/zip.hpp"

// Every size and offset is written in its 64-bit form, so that small and large archives are alike.
namespace headrace::tensors::zip {
namespace {

constexpr std::uint64_t zip64_version = 45;
constexpr std::uint64_t made_on_unix = 0x300;
constexpr std::uint64_t utf8_names = 0x800;
constexpr std::uint64_t earliest_date = 0x21;  // So that equal tensors give equal files.
constexpr std::uint64_t regular_file = 0100644U << 16;
constexpr std::size_t local_extra_size = 20;
constexpr std::size_t directory_extra_size = 28;

struct Field {
  std::uint64_t value;
  std::size_t size;
};

void append(std::string& bytes, std::initializer_list<Field> fields) {
  for (const auto& [value, size] : fields) append_little_endian(bytes, value, size);
}

/// What a member's two headers have in common.
std::string description(const NewMember& member, std::uint32_t tensor_checksum) {
  constexpr auto polynomial = base::crc::Polynomial::zip;
  const std::uint32_t prefix =
      base::crc::checksum(polynomial, std::as_bytes(std::span{member.prefix}));
  const std::uint32_t checksum =
      base::crc::advance(polynomial, prefix, member.tensor_bytes) ^ tensor_checksum;
  std::string bytes;
  append(bytes, {{zip64_version, 2}, {utf8_names, 2}, {0, 4}, {earliest_date, 2}, {checksum, 4}});
  append(bytes, {{see_zip64, 4}, {see_zip64, 4}, {member.name.size(), 2}});
  return bytes;
}

void append_end(std::string& directory, std::uint64_t offset, std::uint64_t count) {
  const std::uint64_t size = directory.size();
  directory += end_record64.signature;
  append(directory, {{end_record64.size - 12, 8}, {zip64_version, 2}, {zip64_version, 2}, {0, 8}});
  append(directory, {{count, 8}, {count, 8}, {size, 8}, {offset, 8}});
  directory += end_locator64.signature;
  append(directory, {{0, 4}, {offset + size, 8}, {1, 4}});
  const std::uint64_t short_count = std::min<std::uint64_t>(count, 0xffff);
  directory += end_record.signature;
  append(directory, {{0, 4}, {short_count, 2}, {short_count, 2}});
  append(directory, {{size, 4}, {std::min(offset, see_zip64), 4}, {0, 2}});
}

std::vector<Frame> frames_of(std::span<const NewMember> members,
                             std::span<const std::uint32_t> checksums) {
  // NumPy knows an archive by its first bytes, and a 64-bit end record is not among them.
  if (members.empty()) return {{0, std::string{end_record.signature}.append(18, '\0')}};
  std::vector<Frame> frames;
  std::string directory;
  std::uint64_t offset = 0;
  for (std::size_t i = 0; i < members.size(); ++i) {
    const NewMember& member = members[i];
    const std::uint64_t size = member.prefix.size() + member.tensor_bytes;
    const std::string common = description(member, checksums[i]);

    std::string local = std::string{local_header.signature} + common;
    append(local, {{local_extra_size, 2}});
    local += member.name;
    append(local, {{zip64_tag, 2}, {local_extra_size - 4, 2}, {size, 8}, {size, 8}});

    directory += directory_entry.signature;
    append(directory, {{made_on_unix | zip64_version, 2}});
    directory += common;
    append(directory, {{directory_extra_size, 2}, {0, 6}, {regular_file, 4}, {see_zip64, 4}});
    directory += member.name;
    append(directory,
           {{zip64_tag, 2}, {directory_extra_size - 4, 2}, {size, 8}, {size, 8}, {offset, 8}});

    frames.push_back({offset, local + member.prefix});
    offset += local.size() + size;
  }
  append_end(directory, offset, members.size());
  frames.push_back({offset, std::move(directory)});
  return frames;
}

}  // namespace

Layout lay_out(std::vector<NewMember> members, std::string_view path) {
  std::vector<std::uint64_t> offsets;
  std::uint64_t end = 0;
  std::uint64_t directory_size = 0;
  for (const auto& [name, prefix, tensor_bytes] : members) {
    if (name.size() > 0xffff || name.find('\0') != std::string::npos) {
      throw save_refusal(path, fmt::format("an archive cannot hold the name {}", quote_name(name)),
                         "Use a name of under 64 KiB, with no null character");
    }
    offsets.push_back(end + local_header.size + name.size() + local_extra_size + prefix.size());
    end = offsets.back() + tensor_bytes;
    directory_size += directory_entry.size + name.size() + directory_extra_size;
  }
  if (directory_size > max_directory_size) {
    throw save_refusal(path,
                       fmt::format("its directory would be too large: {} bytes, with a limit of {}",
                                   directory_size, max_directory_size),
                       "Use fewer tensors or shorter names");
  }
  return {std::move(offsets),
          [members = std::move(members)](std::span<const std::uint32_t> checksums) {
            return frames_of(members, checksums);
          }};
}

}  // namespace headrace::tensors::zip
