#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "tensors/formats/zip.hpp"

namespace headrace::tensors::zip {
namespace {

constexpr std::uint64_t stored = 0;
constexpr std::uint64_t deflated = 8;
constexpr std::uint64_t best_deflate_ratio = 1032;

bool starts(std::string_view bytes, Record record) {
  return bytes.size() >= record.size && bytes.starts_with(record.signature);
}

class Reader {
 public:
  Reader(const Fetch& fetch, std::uint64_t file_size, std::string_view path)
      : fetch_{&fetch}, end_{file_size}, path_{path} {}

  std::vector<Member> members() {
    const std::string directory = read_directory();
    std::vector<Member> members;
    for (std::string_view rest = directory; !rest.empty();) members.push_back(take_entry(rest));

    std::vector<Member*> order;
    order.reserve(members.size());
    for (Member& member : members) order.push_back(&member);
    std::ranges::sort(order, {}, &Member::offset);
    const std::vector<Frame> headers = fetch_local_headers(order);
    std::uint64_t free_from = 0;
    for (std::size_t i = 0; i < order.size(); ++i) {
      Member* const member = order[i];
      if (member->offset < free_from) throw fault(*member, "overlaps another");
      skip_local_header(*member, headers[i].bytes);
      free_from = member->offset + member->stored_size;
    }
    return members;
  }

 private:
  [[nodiscard]] Error damaged() const {
    return format_error(path_, "its zip directory is damaged");
  }

  [[nodiscard]] Error fault(const Member& member, std::string_view what,
                            std::string hint = malformed_hint) const {
    return format_error(path_, fmt::format("the member {} {}", quote_name(member.name), what),
                        std::move(hint));
  }

  [[nodiscard]] bool holds(std::uint64_t offset, std::uint64_t size) const {
    return offset <= end_ && size <= end_ - offset;
  }

  /// Empty unless the record is there.
  [[nodiscard]] std::string fetch_record(std::uint64_t offset, Record record) const {
    std::string bytes = holds(offset, record.size) ? fetch_one(*fetch_, offset, record.size) : "";
    return starts(bytes, record) ? bytes : "";
  }

  std::string read_directory() {
    const std::size_t tail_size = std::min<std::uint64_t>(end_, end_record.size + 0xffff);
    const std::string tail = fetch_one(*fetch_, end_ - tail_size, tail_size);
    const std::size_t at = tail_size < end_record.size
                               ? std::string::npos
                               : tail.rfind(end_record.signature, tail_size - end_record.size);
    if (at == std::string::npos) {
      throw format_error(
          path_, "it is cut short, as by an incomplete download: the zip directory is missing",
          "Download or copy it again");
    }
    end_ -= tail_size - at;
    std::uint64_t size = little_endian_at(tail, at + 12, 4);
    std::uint64_t offset = little_endian_at(tail, at + 16, 4);
    if (const auto locator = fetch_record(end_ - end_locator64.size, end_locator64);
        !locator.empty()) {
      const std::string record = fetch_record(little_endian_at(locator, 8, 8), end_record64);
      if (record.empty()) throw damaged();
      end_ = little_endian_at(locator, 8, 8);
      size = little_endian_at(record, 40, 8);
      offset = little_endian_at(record, 48, 8);
    }
    if (size > max_directory_size) {
      throw format_error(
          path_, fmt::format("its zip directory is too large: {} bytes, with a limit of {}", size,
                             max_directory_size));
    }
    // One that stopped short of the end would hide members.
    if (!holds(offset, size) || offset + size != end_) throw damaged();
    end_ = offset;
    return fetch_one(*fetch_, offset, size);
  }

  Member take_entry(std::string_view& rest) const {
    if (!starts(rest, directory_entry)) throw damaged();
    const auto field = [entry = rest](std::size_t offset, std::size_t size) {
      return little_endian_at(entry, offset, size);
    };
    const std::size_t extra_start = directory_entry.size + field(28, 2);
    const std::size_t entry_size = extra_start + field(30, 2) + field(32, 2);
    if (entry_size > rest.size()) throw damaged();
    Member member{.name = std::string{rest.substr(directory_entry.size, field(28, 2))},
                  .offset = field(42, 4),
                  .stored_size = field(20, 4),
                  .size = field(24, 4),
                  .checksum = static_cast<std::uint32_t>(field(16, 4)),
                  .is_deflated = field(10, 2) == deflated};
    widen(member, rest.substr(extra_start, field(30, 2)));
    rest.remove_prefix(entry_size);

    constexpr const char* save_again = "Save it again with numpy.savez or savez_compressed";
    if ((field(8, 2) & 1U) != 0) throw fault(member, "is encrypted", save_again);
    if (!member.is_deflated && field(10, 2) != stored) {
      throw fault(member, fmt::format("is compressed by method {}, not deflate", field(10, 2)),
                  save_again);
    }
    if (member.is_deflated ? member.size / best_deflate_ratio > member.stored_size
                           : member.size != member.stored_size) {
      throw fault(member, fmt::format("claims {} bytes, which the {} that are stored cannot hold",
                                      member.size, member.stored_size));
    }
    return member;
  }

  void widen(Member& member, std::string_view extras) const {
    while (extras.size() >= 4 && little_endian_at(extras, 0, 2) != zip64_tag) {
      extras.remove_prefix(std::min(extras.size(), 4 + little_endian_at(extras, 2, 2)));
    }
    std::string_view values =
        extras.size() < 4 ? "" : extras.substr(4, little_endian_at(extras, 2, 2));
    for (std::uint64_t* value : {&member.size, &member.stored_size, &member.offset}) {
      if (*value != see_zip64) continue;
      if (values.size() < 8) throw damaged();
      *value = little_endian_at(values, 0, 8);
      values.remove_prefix(8);
    }
  }

  /// Each with as much of a name as the directory gives it.
  [[nodiscard]] std::vector<Frame> fetch_local_headers(std::span<Member* const> members) const {
    std::vector<Frame> headers;
    headers.reserve(members.size());
    for (const Member* member : members) {
      const std::size_t size = local_header.size + member->name.size();
      if (!headers.empty() &&
          member->offset < headers.back().offset + headers.back().bytes.size()) {
        throw fault(*member, "overlaps another");
      }
      if (!holds(member->offset, size)) throw fault(*member, "is not where the directory says");
      headers.push_back({member->offset, std::string(size, '\0')});
    }
    (*fetch_)(headers);
    return headers;
  }

  void skip_local_header(Member& member, std::string_view header) const {
    if (!starts(header, local_header)) throw fault(member, "is not where the directory says");
    const std::uint64_t name_start = member.offset + local_header.size;
    const std::uint64_t name_size = little_endian_at(header, 26, 2);
    member.offset = name_start + name_size + little_endian_at(header, 28, 2);
    if (!holds(member.offset, member.stored_size)) throw fault(member, "leaves the file");
    if (name_size != member.name.size() || !header.ends_with(member.name)) {
      throw fault(member, "has another name in its own header");
    }
  }

  const Fetch* fetch_;
  std::uint64_t end_;  // Of what has not been accounted for.
  std::string_view path_;
};

}  // namespace

std::string_view first_name(std::string_view start) {
  if (!starts(start, local_header)) return {};
  return start.substr(local_header.size, little_endian_at(start, 26, 2));
}

std::vector<Member> list(const Fetch& fetch, std::uint64_t file_size, std::string_view path) {
  return Reader{fetch, file_size, path}.members();
}

}  // namespace headrace::tensors::zip
