// Reads cubins, which are ELF files, and the fatbins that bundle them with PTX. NVIDIA documents
// neither the records that describe parameters nor the bundle; the tests read what its tools write.

#include <elf.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>

#include "compute/kernels/contents.hpp"

namespace headrace::compute {
namespace {

std::string_view part(std::string_view bytes, std::uint64_t offset, std::uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) {
    throw bad_code("the binary is cut short or damaged");
  }
  return bytes.substr(offset, size);
}

template <typename Record>
Record read(std::string_view bytes, std::uint64_t offset = 0) {
  Record record;
  std::ranges::copy(part(bytes, offset, sizeof record), reinterpret_cast<char*>(&record));
  return record;
}

std::string_view name_at(std::string_view strings, std::uint64_t offset) {
  constexpr std::size_t longest = 1 << 16;
  const std::string_view rest = strings.substr(part(strings, 0, offset).size(), longest);
  return part(rest, 0, rest.find('\0'));
}

struct Attribute {
  static constexpr std::uint8_t sized = 4;
  static constexpr std::uint8_t parameter = 0x17;
  static constexpr std::uint8_t large_parameter = 0x45;

  std::uint8_t format, kind;
  std::uint16_t size;
};

struct ParameterRecord {
  std::uint32_t unused;
  std::uint16_t ordinal, offset;
  std::uint32_t size_and_flags;
};

/// From a kernel's `.nv.info` section.
std::vector<RawParameter> read_parameters(std::string_view records) {
  std::map<std::size_t, std::size_t> sizes;
  while (!records.empty()) {
    const auto [format, kind, size] = read<Attribute>(records);
    const auto value = part(records, sizeof(Attribute), format == Attribute::sized ? size : 0);
    records.remove_prefix(sizeof(Attribute) + value.size());
    if (kind != Attribute::parameter && kind != Attribute::large_parameter) continue;
    const auto record = read<ParameterRecord>(value);
    sizes[record.ordinal] =
        kind == Attribute::parameter ? record.size_and_flags >> 18 : record.size_and_flags & 0xffff;
  }
  std::vector<RawParameter> parameters;
  for (const auto& [ordinal, size] : sizes) {
    if (ordinal != parameters.size()) throw bad_code("the cubin leaves out a parameter");
    parameters.push_back({.size = size});
  }
  return parameters;
}

class Cubin {
 public:
  explicit Cubin(std::string_view image) : image_{image}, header_{read<Elf64_Ehdr>(image)} {
    if (header_.e_machine != EM_CUDA) throw bad_code("it is an ELF file, but not for a GPU");
    part(image, header_.e_phoff, header_.e_phnum * sizeof(Elf64_Phdr));
    const std::string_view names = bytes_of(section(header_.e_shstrndx));
    for (std::size_t index = 0; index < header_.e_shnum; ++index) {
      // Sections of NVIDIA's own types may have a size and yet no bytes.
      const Elf64_Shdr found = section(index);
      if (found.sh_type == SHT_PROGBITS) static_cast<void>(bytes_of(found));
      sections_.emplace(name_at(names, found.sh_name), found);
    }
  }

  [[nodiscard]] Contents contents() const {
    constexpr unsigned is_kernel = 0x10;
    const unsigned chip = header_.e_flags >> (header_.e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff;
    Contents contents{.cubin_chips = {static_cast<int>(chip)}};
    const auto table = sections_.find(".symtab");
    if (table == sections_.end()) return contents;
    const std::string_view symbols = bytes_of(table->second);
    const std::string_view names = bytes_of(section(table->second.sh_link));
    for (std::size_t at = 0; at < symbols.size(); at += sizeof(Elf64_Sym)) {
      const auto symbol = read<Elf64_Sym>(symbols, at);
      const std::string name{name_at(names, symbol.st_name)};
      if (symbol.st_shndx == SHN_UNDEF || name.starts_with('$')) continue;
      if (ELF64_ST_TYPE(symbol.st_info) == STT_OBJECT) contents.variables.push_back(name);
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || (symbol.st_other & is_kernel) == 0) continue;
      const auto records = sections_.find(".nv.info." + name);
      if (records == sections_.end()) throw bad_code("the cubin does not describe a kernel");
      contents.entries.push_back(
          {.symbol = name, .parameters = read_parameters(bytes_of(records->second))});
    }
    return contents;
  }

 private:
  [[nodiscard]] Elf64_Shdr section(std::size_t index) const {
    const auto headers = part(image_, header_.e_shoff, header_.e_shnum * sizeof(Elf64_Shdr));
    return read<Elf64_Shdr>(headers, index * sizeof(Elf64_Shdr));
  }

  [[nodiscard]] std::string_view bytes_of(const Elf64_Shdr& header) const {
    return part(image_, header.sh_offset, header.sh_size);
  }

  std::string_view image_;
  Elf64_Ehdr header_;
  std::map<std::string_view, Elf64_Shdr> sections_;
};

struct BundleHeader {
  std::uint32_t magic;
  std::uint16_t version, header_size;
  std::uint64_t size;
};

struct MemberHeader {
  static constexpr std::uint16_t ptx = 1;
  static constexpr std::uint16_t cubin = 2;

  std::uint16_t kind, version;
  std::uint32_t header_size;
  std::uint64_t size;
  std::uint32_t compressed_size, unused;
  std::uint16_t minor, major;
  std::uint32_t chip;
};

}  // namespace

Contents read_cubin(std::string_view image) { return Cubin{image}.contents(); }

Contents read_fatbin(std::string_view image) {
  const auto bundle = read<BundleHeader>(image);
  Contents contents{.is_compressed = true};
  for (auto members = part(image, bundle.header_size, bundle.size); !members.empty();) {
    const auto member = read<MemberHeader>(members);
    if (member.header_size < sizeof member) throw bad_code("the fatbin is damaged");
    const std::string_view code = part(members, member.header_size, member.size);
    members.remove_prefix(member.header_size + code.size());
    const bool holds_ptx = member.kind == MemberHeader::ptx;
    if (!holds_ptx && member.kind != MemberHeader::cubin) continue;
    (holds_ptx ? contents.ptx_chips : contents.cubin_chips)
        .push_back(static_cast<int>(member.chip));
    if (holds_ptx) contents.ptx_version = (10 * member.major) + member.minor;
    if (member.compressed_size != 0 || !contents.is_compressed) continue;
    // Every member is the same program.
    Contents inner = holds_ptx ? read_ptx(code.substr(0, code.find('\0'))) : read_cubin(code);
    contents.entries = std::move(inner.entries);
    contents.variables = std::move(inner.variables);
    contents.is_compressed = false;
  }
  if (contents.ptx_chips.empty() && contents.cubin_chips.empty()) {
    throw bad_code("the fatbin holds no PTX and no cubin");
  }
  return contents;
}

}  // namespace headrace::compute
