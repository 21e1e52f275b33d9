#include "arrays/array_files.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include <fmt/core.h>

#include "arrays/blocks/block_grid.hpp"
#include "tensors/formats/npy_types.hpp"
#include "transfer/access.hpp"

namespace headrace::arrays {
namespace {

/// Keeping a block costs about this much, however few bytes it has.
constexpr std::uint64_t smallest_block = 512;

Error opening_error(const RowFile& file, std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "open",
                .path = file.source->name(),
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

/// The windows are a view of the file, whose first two strides overlap.
void cut_into_windows(RowFile& file, std::uint64_t window, std::uint64_t step) {
  TensorInfo& info = file.tensor.info;
  const std::uint64_t stored = std::exchange(info.shape.front(), window);
  info.shape.insert(info.shape.begin(), stored < window ? 0 : ((stored - window) / step) + 1);
  const auto bits = tensors::count_bits(info.shape, bits_of(info.dtype));
  if (!bits || info.shape.size() > tensors::max_rank) {
    throw opening_error(file, "its windows would have too many bytes or axes",
                        "Give a smaller `window` or a larger `step`");
  }
  info.bytes = *bits / 8;
  if (step == window || info.shape.front() <= 1) return;
  std::vector<std::uint64_t>& strides = file.tensor.encoding.strides;
  strides.assign(info.shape.size(), 1);
  for (std::size_t axis = strides.size() - 1; axis > 1; --axis) {
    strides[axis - 1] = strides[axis] * info.shape[axis];
  }
  strides[0] = strides[1] * step;
}

void apply_to_raw_file(RowFile& file, const ArrayOptions& options) {
  if (!options.dtype && options.raw != true) {
    throw opening_error(file, "it has no header that says what it holds",
                        "If it is raw numbers, give their `dtype`");
  }
  if (options.window == 0U || options.step == 0U || (options.step && !options.window)) {
    throw opening_error(file, "`window` or `step` is 0, or there is a `step` but no `window`",
                        "Give a `window` of one or more");
  }
  if (options.window) {
    cut_into_windows(file, *options.window, options.step.value_or(*options.window));
  }
}

void apply_to_tensor_file(RowFile& file, const ArrayOptions& options) {
  TensorInfo& info = file.tensor.info;
  if (options.window || options.step) {
    throw opening_error(file, "`window` and `step` are for raw bytes, but it has a header",
                        "Set `raw`, and skip the header with `offset`");
  }
  if (!options.dtype || *options.dtype == info.dtype) return;
  if (!tensors::npy::is_void_array_of(info, *options.dtype)) {
    throw opening_error(
        file, fmt::format("it has {}, not {}", describe_rows(info), to_string(*options.dtype)),
        "Leave out `dtype` here, and give it to a read for a cast");
  }
  info.dtype = *options.dtype;
  info.numpy_type.clear();
}

}  // namespace

ArrayFiles::ArrayFiles(std::vector<RowFile> files, Engine engine)
    : engine_{std::move(engine)}, files_{std::move(files)} {
  for (const RowFile& file : files_) {
    require_alike(file, files_.front());
    const tensors::Encoding& encoding = file.tensor.encoding;
    starts_.push_back(starts_.back() + file.tensor.info.shape.front());
    needs_server_ |= file.source->traits().needs_server;
    has_dense_rows_ &= !file.grid && !encoding.is_fortran_order && encoding.blocks.empty() &&
                       encoding.is_big_endian == files_.front().tensor.encoding.is_big_endian;
    is_all_in_blocks_ &= file.grid != nullptr;
    if (file.grid) {
      largest_block_ = std::max({largest_block_, file.grid->block_bytes(), smallest_block});
    }
  }
  info_ = joined_info(files_, std::nullopt);
  row_bytes_ = rows() == 0 ? 0 : info_.bytes / rows();
}

// Shuffled rows would make the branches of an ordinary search unpredictable.
std::size_t ArrayFiles::file_of(std::uint64_t row) const noexcept {
  std::size_t file = 0;
  for (std::size_t count = files_.size(); count > 1; count -= count / 2) {
    file += starts_[file + (count / 2)] <= row ? count / 2 : 0;
  }
  return file;
}

const SharedFiles& files_of(const StoredArray& array) noexcept {
  return detail::Access::state(array);
}

SharedFiles open_array_files(std::span<const std::filesystem::path> paths,
                             const ArrayOptions& options, const Engine& engine) {
  const ChunkOptions listing{.name = options.name,
                             .dtype = options.dtype,
                             .raw = options.raw,
                             .row_shape = options.row_shape,
                             .offset = options.offset,
                             .is_big_endian = options.is_big_endian};
  std::vector<RowFile> files = list_row_files(paths, listing, FileAccess::random);
  for (RowFile& file : files) {
    file.format ? apply_to_tensor_file(file, options) : apply_to_raw_file(file, options);
  }
  return std::make_shared<const ArrayFiles>(std::move(files), engine);
}

}  // namespace headrace::arrays
