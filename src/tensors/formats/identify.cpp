#include "tensors/formats/identify.hpp"

#include <algorithm>
#include <string>

#include "base/text.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/formats/npy.hpp"
#include "tensors/formats/safetensors.hpp"
#include "tensors/formats/zip_records.hpp"

namespace headrace::tensors {
namespace {

/// Such a length can start like any other kind of file, but none of those has its zero bytes.
bool has_plausible_length(std::string_view start) {
  if (start.size() < safetensors::length_size) return false;
  const std::uint64_t length = little_endian_at(start, 0, safetensors::length_size);
  return length > 0 && length <= safetensors::max_header_size;
}

bool has_header_after_length(std::string_view start) {
  return start.size() > safetensors::length_size &&
         base::trim(start.substr(safetensors::length_size)).starts_with('{');
}

bool is_text(std::string_view start) {
  return std::ranges::all_of(start.substr(0, safetensors::length_size), [](char letter) {
    return letter == '\n' || letter == '\r' || (letter >= ' ' && letter <= '~');
  });
}

bool is_pickle(std::string_view start) {
  return start.size() > 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
}

}  // namespace

FileKind identify(std::string_view start, std::string_view path) {
  if (has_plausible_length(start) && has_header_after_length(start)) return FileKind::safetensors;
  if (start.starts_with(npy::magic)) return FileKind::npy;
  if (start.starts_with(zip::local_header.signature) ||
      start.starts_with(zip::end_record.signature)) {
    return FileKind::zip;
  }
  if (has_plausible_length(start)) return FileKind::safetensors;

  constexpr const char* download_again = "Download or copy it again";
  if (start.find_first_not_of('\0') == std::string_view::npos) {
    throw format_error(path,
                       start.empty() ? "it is empty, as after an incomplete download"
                                     : "it starts with zeros, as after an incomplete download",
                       download_again);
  }
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  const std::string_view text =
      base::trim(start.substr(start.starts_with(byte_order_mark) ? 3 : 0));
  if (text.starts_with('{')) return FileKind::json;
  if (text.starts_with("version https://git-lfs")) {
    throw format_error(path, "it is a Git LFS pointer, not the model itself",
                       "Run `git lfs pull` in its repository");
  }
  if (text.starts_with('<') && text.find('\0') == std::string_view::npos) {
    throw format_error(path, "it is an HTML or XML page, such as a server's error, not the model",
                       "Read it, check the address and your access, and download the model again");
  }
  if (is_pickle(start))
    throw format_error(path, std::string{"it is "} + pickle_danger, pickle_hint);
  if (start.starts_with("GGUF")) {
    throw format_error(path, "it is a GGUF file", "Get the model's safetensors files");
  }
  if (start.size() <= safetensors::length_size ||
      (has_header_after_length(start) && !is_text(start))) {
    return FileKind::safetensors;  // Whose parser says what is wrong with the length.
  }
  throw format_error(path,
                     "it is not a safetensors, .npy or .npz file: it starts with " +
                         base::quote(start.substr(0, 40)),
                     "Check the path");
}

}  // namespace headrace::tensors
