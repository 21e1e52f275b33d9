#include "tensors/formats/entry.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"

namespace headrace::tensors {

std::string fetch_one(const Fetch& fetch, std::uint64_t offset, std::size_t size) {
  Frame frame{offset, std::string(size, '\0')};
  fetch({&frame, 1});
  return std::move(frame.bytes);
}

std::optional<std::uint64_t> count_bits(const Shape& shape, std::uint64_t item_bits) noexcept {
  std::int64_t bits = 1;
  for (const std::uint64_t size : shape) {
    if (__builtin_mul_overflow(bits, std::max<std::uint64_t>(size, 1), &bits)) return std::nullopt;
  }
  if (__builtin_mul_overflow(bits, item_bits, &bits)) return std::nullopt;
  return std::ranges::count(shape, 0U) > 0 ? 0 : static_cast<std::uint64_t>(bits);
}

std::string format_shape(const Shape& shape) {
  std::string text;
  for (const std::uint64_t size : shape)
    text += fmt::format("{}{}", text.empty() ? "" : ", ", size);
  return fmt::format("[{}]", text);
}

std::string quote_name(std::string_view name) {
  constexpr std::size_t longest = 300;
  return base::quote(name.substr(0, longest)) + (name.size() > longest ? "..." : "");
}

Error format_error(std::string_view path, std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::bad_format,
                .operation = "load",
                .path = std::string{path},
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

Error cut_short(std::string_view path, std::uint64_t size, std::string_view what,
                std::uint64_t end) {
  return format_error(
      path,
      fmt::format(
          "it is cut short, as by an incomplete download: it has {} bytes, but {} ends at {}", size,
          what, end),
      "Download or copy it again");
}

Error save_refusal(std::string_view path, std::string cause, std::string hint, ErrorCode code) {
  return Error{{.code = code,
                .operation = "save",
                .path = std::string{path},
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

std::uint64_t little_endian_at(std::string_view bytes, std::size_t offset, std::size_t size) {
  std::uint64_t value = 0;
  while (size-- > 0) value = value << 8 | static_cast<unsigned char>(bytes.at(offset + size));
  return value;
}

void append_little_endian(std::string& bytes, std::uint64_t value, std::size_t size) {
  for (; size-- > 0; value >>= 8) bytes += static_cast<char>(value & 0xffU);
}

}  // namespace headrace::tensors
