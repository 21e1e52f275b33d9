#include <string>

#include "base/crc.hpp"
#include "base/size.hpp"
#include "tensor_checks.hpp"
#include "tensors/formats/hrz/container.hpp"

namespace headrace::tensors {
namespace {

/// A mutation would otherwise never get past the checksum.
std::string with_right_checksum(std::string file) {
  if (file.size() < 40) return file;
  const std::uint64_t table = base::align_up(40 + little_endian_at(file, 32, 4), 16);
  const std::string covered = file.substr(16, table + (16 * little_endian_at(file, 16, 4)) - 16);
  std::string checksum;
  append_little_endian(
      checksum,
      base::crc::checksum(base::crc::Polynomial::castagnoli, std::as_bytes(std::span{covered})), 4);
  return file.replace(12, 4, checksum);
}

/// A load relies on these facts to stay within the file and the memory.
void require_sound_blocks(const Entry& entry, std::uint64_t file_size) {
  std::uint64_t rest = entry.info.bytes;
  for (const auto& [offset, code] : entry.encoding.blocks) {
    const std::uint64_t plain_size = std::min<std::uint64_t>(rest, codec::block_size);
    rest -= plain_size;
    require(offset % codec::block_alignment == 0);
    require(offset < file_size && hrz::padded_size(code) <= file_size - offset);
    require(code.stored_size > 0 && code.stored_size <= plain_size);
    require(code.kind != codec::BlockKind::raw || code.stored_size == plain_size);
    require(code.kind <= codec::BlockKind::rans || entry.encoding.unknown_kind);
  }
  require(rest == 0);
}

}  // namespace
}  // namespace headrace::tensors

void headrace::fuzz_hrz(std::string_view input) {
  using namespace tensors;
  const std::string file = with_right_checksum(std::string{input});
  std::vector<Entry> entries = hrz::parse(fetcher_for(file), file.size(), "").entries;
  const hrz::Original original = hrz::original_of(fetcher_for(file), file.size(), "");
  for (std::size_t i = 0; i < entries.size(); ++i) {
    require_sound_blocks(entries[i], file.size());
    entries[i].info.offset = original.offsets.at(i);
    require_sound(entries[i].info, original.size);
  }
}
