#include "arrays/row_file.hpp"

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "arrays/row_cuts.hpp"
#include "base/text.hpp"
#include "base/url.hpp"
#include "storage/local/path.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/catalog/joined.hpp"
#include "tensors/catalog/listing.hpp"
#include "tensors/catalog/model_folder.hpp"
#include "tensors/formats/hrz/container.hpp"

namespace headrace::arrays {
namespace {

namespace fs = std::filesystem;
using tensors::quote_name;

Error refusal(const fs::path& path, ErrorCode code, std::string cause, std::string hint) {
  return Error{{.code = code,
                .operation = "read the rows of",
                .path = path,
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

/// Whether the options or the suffixes say that the files are raw. Nothing if the content decides.
std::optional<bool> is_raw_by_request(std::span<const fs::path> paths,
                                      const ChunkOptions& options) {
  if (options.raw == true && options.name) {
    throw refusal(paths.front(), ErrorCode::invalid_argument, "raw bytes have no tensor to name",
                  "Leave out `name` or `raw`");
  }
  if (options.raw) return options.raw;
  if (options.name || std::ranges::any_of(paths, tensors::names_model)) return false;
  return std::nullopt;
}

fs::path absolute_unless_url(const fs::path& path) {
  return base::is_url(path.native()) ? path : fs::absolute(path);
}

RowFile raw_file(const fs::path& path, const tensors::Listing& file, const ChunkOptions& options) {
  TensorInfo info{
      .name = base::printable(fs::path{base::without_secrets(path.native())}.filename().native()),
      .dtype = options.dtype.value_or(DType::uint8),
      .shape = options.row_shape,
      .offset = options.offset};
  const std::uint64_t row_bits = tensors::count_bits(info.shape, bits_of(info.dtype)).value_or(0);
  if (row_bits == 0 || row_bits % 8 != 0 || info.shape.size() >= tensors::max_rank) {
    throw refusal(path, ErrorCode::invalid_argument,
                  fmt::format("there can be no raw rows of {} with the shape {}",
                              to_string(info.dtype), tensors::format_shape(info.shape)),
                  "A row takes one or more whole bytes");
  }
  const std::uint64_t size = file.version().size;
  if (info.offset > size) {
    throw refusal(
        path, ErrorCode::out_of_range,
        fmt::format("the offset is {}, but the file has only {} bytes", info.offset, size),
        "Check the offset, and that the file is complete");
  }
  const std::uint64_t row_bytes = row_bits / 8;
  info.bytes = size - info.offset;
  if (const std::uint64_t rest = info.bytes % row_bytes; rest != 0) {
    throw refusal(path, ErrorCode::bad_format,
                  fmt::format("{} bytes are left after its last whole row of {}", rest, row_bytes),
                  "Check `dtype`, `row_shape` and `offset`, and that the file is complete");
  }
  info.shape.insert(info.shape.begin(), info.bytes / row_bytes);
  const bool swaps = options.is_big_endian && bits_of(info.dtype) > 8;
  return {.path = absolute_unless_url(file.path()),
          .tensor = {std::move(info), {.is_big_endian = swaps}},
          .identity = file.source()->identity(),
          .version = file.version(),
          .source = file.source()};
}

RowFile tensor_file(const fs::path& path, const ChunkOptions& options) {
  const tensors::Catalog catalog = tensors::open_catalog(path);
  if (options.offset != 0 || !options.row_shape.empty()) {
    throw refusal(path, ErrorCode::invalid_argument,
                  "`offset` and `row_shape` are for raw bytes, but this is taken for a tensor",
                  "Leave them out, or set `raw`");
  }
  if (const std::size_t count = tensors::count_arrays(catalog); !options.name && count != 1) {
    throw refusal(path, ErrorCode::invalid_argument,
                  fmt::format("it holds {} tensors, and none was named", count),
                  "Give a `name`; `headrace inspect` lists them");
  }
  const std::size_t number = options.name ? tensors::number_of(catalog, *options.name) : 0;
  const TensorInfo& info = catalog.tensors[number];
  if (info.shape.empty()) {
    throw refusal(path, ErrorCode::invalid_argument,
                  fmt::format("the tensor {} has no axis, and so no rows", quote_name(info.name)),
                  "Load it whole");
  }
  if (catalog.encodings[number].deflated) {
    throw refusal(path, ErrorCode::unsupported,
                  fmt::format("the array {} is compressed, so each read would have to inflate all "
                              "that comes before it",
                              quote_name(info.name)),
                  "Unzip the archive, and name the .npy file");
  }
  if (tensors::is_in_parts(catalog, number)) {
    throw refusal(path, ErrorCode::unsupported,
                  fmt::format("the tensor {} is stored in parts", quote_name(info.name)),
                  "Join them with `headrace convert`");
  }
  if (!catalog.encodings[number].strides.empty()) {
    throw refusal(path, ErrorCode::unsupported,
                  fmt::format("the tensor {} is stored as a strided view", quote_name(info.name)),
                  "Load it whole, or save it after .contiguous()");
  }
  tensors::hrz::require_decodable(info, catalog.encodings[number],
                                  catalog.paths[info.file].native());
  return {.path = absolute_unless_url(catalog.paths[info.file]),
          .tensor = {info, catalog.encodings[number]},
          .format = catalog.format,
          .checksum = catalog.encodings[number].blocks.empty()
                          ? tensors::running_checksum_of(catalog, number)
                          : nullptr,
          .identity = catalog.sources[info.file]->identity(),
          .version = catalog.versions[info.file],
          .source = catalog.sources[info.file]};
}

/// The first file's content decides for all, so that no stream mixes headers with rows.
RowFile file_by_content(const fs::path& path, const ChunkOptions& options,
                        std::optional<bool>& are_raw) try {
  if (are_raw == false) return tensor_file(path, options);
  const tensors::Listing file{path};
  const bool is_raw = !file.has_known_format();
  if (are_raw == true && !is_raw) {
    throw refusal(path, ErrorCode::invalid_argument,
                  "it has a header, but the files before it are raw bytes",
                  "Read it by itself, or set `raw` to take its header for data");
  }
  are_raw = is_raw;
  return is_raw ? raw_file(path, file, options) : tensor_file(path, options);
} catch (const Error& error) {
  if (are_raw == true) throw;
  throw tensors::offering_raw(error, "set `raw`");
}

}  // namespace

void require_alike(const RowFile& file, const RowFile& first) {
  if (have_like_rows(file.tensor.info, first.tensor.info)) return;
  throw refusal(file.path, ErrorCode::bad_format,
                fmt::format("it has {}, but {} has {}", describe_rows(file.tensor.info),
                            base::quote(base::without_secrets(first.path.native())),
                            describe_rows(first.tensor.info)),
                "The files of one array may differ only in their first axis");
}

TensorInfo joined_info(std::span<const RowFile> files, std::optional<DType> cast) {
  const TensorInfo& first = files.front().tensor.info;
  TensorInfo array{
      .name = first.name,
      .dtype = cast.value_or(first.dtype),
      .shape = first.shape,
      .numpy_type = cast.value_or(first.dtype) == DType::opaque ? first.numpy_type : ""};
  std::uint64_t& rows = array.shape.front() = 0;
  for (const RowFile& file : files) {
    const TensorInfo& tensor = file.tensor.info;
    rows += tensor.shape.front();
    array.bytes += tensor.shape.front() * bytes_of(tensor, {Range{0, 1}}, cast);
    if (std::max(rows, array.bytes) > std::numeric_limits<std::int64_t>::max() / 2) {
      throw tensors::format_error(base::without_secrets(file.path.native()),
                                  "with it, the rows or their bytes pass 2^62",
                                  "Read fewer files at a time");
    }
  }
  return array;
}

void add_to_catalog(const RowFile& file, std::shared_ptr<storage::Source> source,
                    tensors::Catalog& catalog) {
  catalog.tensors.emplace_back(file.tensor.info).file = catalog.paths.size();
  catalog.encodings.push_back(file.tensor.encoding);
  catalog.paths.push_back(file.path);
  catalog.sources.push_back(std::move(source));
  catalog.versions.push_back(file.version);
}

bool have_like_rows(const TensorInfo& one, const TensorInfo& other) {
  return one.dtype == other.dtype && one.numpy_type == other.numpy_type &&
         std::ranges::equal(std::span{one.shape}.subspan(1), std::span{other.shape}.subspan(1));
}

std::string describe_rows(const TensorInfo& tensor) {
  const std::string type = tensor.dtype == DType::opaque ? base::printable(tensor.numpy_type)
                                                         : std::string{to_string(tensor.dtype)};
  return fmt::format("{} of shape {}", type, tensors::format_shape(tensor.shape));
}

std::shared_ptr<storage::Source> RowFile::open() const {
  auto opened = source ? source : tensors::Listing{path}.source();
  if (opened->identity() == identity && opened->version() == version) return opened;
  throw refusal(path, ErrorCode::file_changed, "the file has changed since it was opened",
                "Open it again when nothing is writing to it");
}

void RowFile::require_unchanged() const { std::ignore = open(); }

std::vector<RowFile> list_row_files(std::span<const fs::path> given, const ChunkOptions& options,
                                    FileAccess access) {
  std::vector<fs::path> paths(given.size());
  std::ranges::transform(given, paths.begin(), storage::without_file_scheme);
  if (paths.empty()) {
    throw refusal({}, ErrorCode::invalid_argument, "the list of files is empty",
                  "Check the pattern that was to find them");
  }
  const std::optional<bool> is_raw = is_raw_by_request(paths, options);
  std::optional<bool> is_raw_by_content;
  const auto describe = [&](const fs::path& path) {
    if (!is_raw) return file_by_content(path, options, is_raw_by_content);
    return *is_raw ? raw_file(path, tensors::Listing{path}, options) : tensor_file(path, options);
  };
  std::vector<RowFile> files;
  files.reserve(paths.size());
  for (const fs::path& path : paths) {
    RowFile& file = files.emplace_back(describe(path));
    require_alike(file, files.front());
    if (access == FileAccess::random) {
      file.source->set_group_size(paths.size());
    } else if (paths.size() > RowCuts::most_files && !file.source->traits().needs_server) {
      file.source.reset();
    }
  }
  return files;
}

}  // namespace headrace::arrays
