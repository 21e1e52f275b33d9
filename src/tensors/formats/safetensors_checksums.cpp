#include "tensors/formats/safetensors_checksums.hpp"

#include <charconv>
#include <optional>

#include <fmt/core.h>

#include "base/crc.hpp"

namespace headrace::tensors::safetensors {
namespace {

/// Tools copy metadata along with tensors that they changed, but none writes this white space. It
/// is not first, since some readers look for `{"`.
constexpr std::string_view signature = "{\"__metadata__\":\t \t{";

/// The signature, the key and the version. The numbers follow, each but the tensors' with a colon.
constexpr std::string_view current_start = "{\"__metadata__\":\t \t{\"headrace.crc32c\":\"2:";
constexpr std::size_t digits = 8;
constexpr std::size_t header_checksum_at = current_start.size();
constexpr std::size_t mark_at = header_checksum_at + digits + 1;
constexpr std::size_t list_at = mark_at + digits + 1;

constexpr std::string_view version_1 = "1:";

std::uint32_t crc32c_of(std::string_view text) {
  return base::crc::checksum(base::crc::Polynomial::castagnoli, std::as_bytes(std::span{text}));
}

std::string to_digits(std::uint32_t number) { return fmt::format("{:08x}", number); }

/// The number that `text` starts with.
std::optional<std::uint32_t> from_digits(std::string_view text) {
  std::uint32_t number = 0;
  if (text.size() < digits) return std::nullopt;
  const char* const end = text.begin() + digits;
  if (std::from_chars(text.begin(), end, number, 16).ptr != end) return std::nullopt;
  return number;
}

/// It covers all that follows it.
std::string header_checksum_of(std::string_view json) {
  return to_digits(crc32c_of(json.substr(header_checksum_at + digits)));
}

bool has_right_checksum(std::string_view json) {
  if (json.size() < list_at) return false;
  const std::string_view stored = json.substr(header_checksum_at, digits);
  return from_digits(stored) && stored == header_checksum_of(json);
}

/// A list that does not fit the entries leaves them without checksums.
void apply_list(std::string_view list, std::span<Entry> entries) {
  if (list.size() != digits * entries.size()) return;
  for (Entry& entry : entries) {
    const auto checksum = from_digits(list);
    if (!checksum) return;
    entry.encoding.checksum = *checksum;
    list.remove_prefix(digits);
  }
  for (Entry& entry : entries) entry.info.has_checksum = true;
}

}  // namespace

std::string blank_header_start(std::size_t tensor_count) {
  const std::string blank = to_digits(0);
  return fmt::format("{}{}:{}:{}\"", current_start, blank, blank,
                     std::string(digits * tensor_count, '0'));
}

void fill_checksums(std::string& header, std::span<const std::uint32_t> checksums) {
  header.replace(length_size + list_at, digits * checksums.size(), format_checksums(checksums));
  set_mark(header, no_mark);
}

void set_mark(std::string& header, std::uint32_t mark) {
  header.replace(length_size + mark_at, digits, to_digits(mark));
  header.replace(length_size + header_checksum_at, digits,
                 header_checksum_of(std::string_view{header}.substr(length_size)));
}

std::string format_checksums(std::span<const std::uint32_t> checksums) {
  std::string list;
  for (const std::uint32_t checksum : checksums) list += to_digits(checksum);
  return list;
}

std::uint32_t mark_of(std::string_view lists) { return crc32c_of(lists); }

// The start and the checksum each show who wrote a header, and share no byte. Another tool's has
// neither. So damage to one of them leaves the other, and cannot pass for a rewrite.
void require_intact(std::string_view json, std::string_view path) {
  if (json.starts_with(current_start) == has_right_checksum(json)) return;
  throw Error{{.code = ErrorCode::bad_checksum,
               .operation = "load",
               .path = std::string{path},
               .cause = "its header is damaged: it does not agree with its stored checksum",
               .hint = "Get a new copy of the file. To take it as it is, load and save it with "
                       "the safetensors library"}};
}

void take_checksums(std::string_view json, Header& header) {
  const auto entry = header.metadata.find(checksum_key);
  if (entry == header.metadata.end()) return;
  const std::string_view value = entry->second;
  if (json.starts_with(current_start)) {
    header.mark = from_digits(json.substr(mark_at)).value_or(no_mark);
    const std::string_view rest = json.substr(list_at);
    apply_list(rest.substr(0, rest.find('"')), header.entries);
  } else if (json.starts_with(signature) && value.starts_with(version_1)) {
    apply_list(value.substr(version_1.size()), header.entries);
  }
  header.metadata.erase(entry);
}

}  // namespace headrace::tensors::safetensors
