#include "tensors/formats/identify.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/formats/safetensors.hpp"
#include "tensors/formats/zip.hpp"

namespace headrace::tensors {
namespace {

using namespace std::string_view_literals;

/// A format that Headrace knows, and does not read.
struct ForeignFormat {
  std::string_view signature;
  const char* description;
  const char* hint;
  std::size_t offset = 0;
};

constexpr const char* unpack_hint = "Unpack it, and name the file inside";
constexpr const char* tar_hint =
    "Unpack it, and name the file inside. For samples in tar archives, use NVIDIA's DALI";
constexpr const char* image_hint = "Decode images with NVIDIA's DALI";
constexpr const char* netcdf_hint =
    "Convert it to NetCDF-4, as `nccopy -k nc4` does, and open that with headrace.open_array";

constexpr auto foreign_formats = std::to_array<ForeignFormat>({
    {hdf5_signature, "an HDF5 or NetCDF-4 file",
     "Open its arrays with headrace.open_array, in Python"},
    {"CDF\1", "a NetCDF-3 file", netcdf_hint},
    {"CDF\2", "a NetCDF-3 file", netcdf_hint},
    {"CDF\5", "a NetCDF-3 file", netcdf_hint},
    {"GGUF", "a GGUF file", "Get the model's safetensors files"},
    {"MATLAB 5.0 MAT-file", "a MATLAB file",
     "Read it with scipy.io.loadmat, and save its arrays with numpy.save"},
    {"MATLAB 7.3 MAT-file", "a MATLAB file",
     "Read it with h5py, and save its arrays with numpy.save"},
    {"PAR1", "a Parquet file",
     "Read it with cuDF, or with pyarrow, and save its columns with numpy.save"},
    {"\x89PNG\r\n\x1a\n", "a PNG image", image_hint},
    {"JFIF\0"sv, "a JPEG image", image_hint, 6},
    {"Exif\0\0"sv, "a JPEG image", image_hint, 6},
    {"WEBPVP8", "a WebP image", image_hint, 8},
    {"ARROW1", "an Arrow file", "Read it with pyarrow, and save its columns with numpy.save"},
    {"SIMPLE  =", "a FITS file", "Read it with astropy, and save its arrays with numpy.save"},
    {"\x1f\x8b\x08", "a gzip file", unpack_hint},
    {"\x28\xb5\x2f\xfd", "a Zstandard file", unpack_hint},
    {"\3757zXZ\0"sv, "an xz file", unpack_hint},
    {"1AY&SY", "a bzip2 file", unpack_hint, 4},
    {"ustar\0"sv, "a tar archive", tar_hint, 257},
    {"ustar  \0"sv, "a tar archive", tar_hint, 257},
    {"version https://git-lfs", "a Git LFS pointer, not the model itself",
     "Run `git lfs pull` in its repository"},
});

const ForeignFormat* foreign_format_of(std::string_view start) {
  const auto* const found = std::ranges::find_if(foreign_formats, [&](const ForeignFormat& format) {
    return start.substr(std::min(format.offset, start.size())).starts_with(format.signature);
  });
  return found == foreign_formats.end() ? nullptr : found;
}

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

/// A pickle with frames.
bool is_surely_pickle(std::string_view start) {
  return start.starts_with("\x80\x04\x95") || start.starts_with("\x80\x05\x95");
}

std::string_view as_text(std::string_view start) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  return base::trim(start.substr(start.starts_with(byte_order_mark) ? 3 : 0));
}

}  // namespace

// The integers 5 and 123 also make a length and a brace, so a key or the end must follow.
bool is_safetensors(std::string_view start) {
  if (!has_plausible_length(start) || !has_header_after_length(start)) return false;
  const std::string_view members = base::trim(start.substr(safetensors::length_size)).substr(1);
  return base::trim(members).find_first_of("\"}") == 0;
}

bool is_zip(std::string_view start) {
  return start.starts_with(zip::local_header.signature) ||
         start.starts_with(zip::end_record.signature);
}

Guess guess_format(std::string_view start, std::string_view path) {
  if (has_plausible_length(start) && has_header_after_length(start)) return Guess::safetensors;
  if (const ForeignFormat* format = foreign_format_of(start)) {
    throw format_error(path, fmt::format("it is {}", format->description), format->hint);
  }
  // Plain integers can pass for a length too, but no JSON follows theirs.
  const bool has_plain_integers = start.find('\0', safetensors::length_size) < start.find('"');
  if (has_plausible_length(start) && !has_plain_integers) return Guess::safetensors;

  if (start.find_first_not_of('\0') == std::string_view::npos) {
    throw format_error(path,
                       start.empty() ? "it is empty, as after an incomplete download"
                                     : "it starts with zeros, as after an incomplete download",
                       "Download or copy it again");
  }
  const std::string_view text = as_text(start);
  if (start.starts_with("\xff\xfe{\0"sv) || start.starts_with("\xfe\xff\0{"sv)) {
    throw format_error(path, "it is JSON in UTF-16", "Save it as UTF-8");
  }
  if (text.starts_with('{')) return Guess::index;
  if (text.starts_with('<') && text.find('\0') == std::string_view::npos) {
    throw format_error(path, "it is an HTML or XML page, such as a server's error, not the model",
                       "Read it, check the address and your access, and download the model again");
  }
  if (is_pickle(start)) {
    throw format_error(path, "it is a pickle that torch.save did not write",
                       "If you trust it, load it in Python, and save its tensors");
  }
  if (start.size() <= safetensors::length_size ||
      (has_header_after_length(start) && !is_text(start))) {
    return Guess::safetensors;  // Whose parser says what is wrong with the length.
  }
  throw format_error(
      path,
      "it is not a safetensors, .hrz, PyTorch, .npy or .npz file, nor an index: it starts with " +
          base::quote(start.substr(0, 40)),
      "Check the path. An index must be JSON with nothing around it");
}

bool is_index_or_foreign(std::string_view start) {
  const bool is_index =
      as_text(start).starts_with('{') && start.find(R"("weight_map")") != std::string_view::npos;
  return is_index || is_surely_pickle(start) || foreign_format_of(start) != nullptr;
}

Error offering_raw(const Error& error, std::string_view option) {
  if (error.code() != ErrorCode::bad_format) return error;
  ErrorDetails details = error.details();
  details.hint += fmt::format(". To take it as plain bytes, header and all, {}", option);
  return Error{std::move(details), error.where()};
}

Error distributed_checkpoint_refusal(std::string_view path) {
  return format_error(
      path, "it is of torch.distributed.checkpoint, and cannot be read without its '.metadata'",
      "Name a local folder that has all the files of a finished save");
}

}  // namespace headrace::tensors
