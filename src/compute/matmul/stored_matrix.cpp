#include "compute/matmul/stored_matrix.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <limits>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "arrays/array_reader.hpp"
#include "base/clock.hpp"
#include "base/size.hpp"
#include "base/text.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"
#include "platform/system_files.hpp"
#include "storage/local/path.hpp"
#include "storage/memory_source.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/catalog/joined.hpp"
#include "tensors/catalog/listing.hpp"
#include "tensors/dtype_table.hpp"
#include "tensors/formats/npy.hpp"
#include "tensors/load/step.hpp"
#include "transfer/access.hpp"

namespace headrace::compute::matmul {
namespace {

using detail::Access;

unsigned size_of(DType type) { return bits_of(type) / 8; }

void require_floating(const StoredMatrix& matrix) {
  constexpr std::array types{DType::float16, DType::bfloat16, DType::float32, DType::float64};
  if (std::ranges::count(types, matrix.dtype) > 0) return;
  const std::string_view type = matrix.dtype == DType::opaque
                                    ? "a type or a byte order that only NumPy has"
                                    : to_string(matrix.dtype);
  throw refusal(fmt::format("{} holds {}", matrix.name, type),
                "Convert it to float16, bfloat16, float32 or float64", ErrorCode::unsupported);
}

StoredMatrix in_file(const tensors::Catalog& catalog, const std::string& name) {
  if (const std::size_t count = tensors::count_arrays(catalog); count != 1) {
    throw refusal(fmt::format("{} holds {} arrays", name, count),
                  "Give a file with just one, such as a .npy file");
  }
  const TensorInfo& tensor = catalog.tensors.front();
  const tensors::Encoding& encoding = catalog.encodings.front();
  if (encoding.deflated) {
    throw refusal(fmt::format("{} is compressed, and so cannot be read in tiles", name),
                  "Save it with numpy.save", ErrorCode::unsupported);
  }
  if (catalog.format == Format::hrz) {
    throw refusal(fmt::format("{} is an .hrz file, whose blocks cannot be read in tiles", name),
                  "Load it first, or restore it with `headrace convert --decompress`",
                  ErrorCode::unsupported);
  }
  if (tensors::is_in_parts(catalog, 0)) {
    throw refusal(fmt::format("{} holds a matrix in parts, which cannot be read in tiles", name),
                  "Join them with `headrace convert`", ErrorCode::unsupported);
  }
  if (!encoding.strides.empty()) {
    throw refusal(fmt::format("{} holds a strided view, which cannot be read in tiles", name),
                  "Save it after .contiguous()", ErrorCode::unsupported);
  }
  StoredMatrix matrix{.name = name,
                      .dtype = tensor.dtype,
                      .shape = tensor.shape,
                      .bytes = tensor.bytes,
                      .is_fortran_order = encoding.is_fortran_order,
                      .is_big_endian = encoding.is_big_endian,
                      .checksum = tensors::running_checksum_of(catalog, 0),
                      .source = catalog.sources[tensor.file],
                      .version = catalog.versions[tensor.file],
                      .offset = tensor.offset};
  require_floating(matrix);
  return matrix;
}

StoredMatrix in_array(const arrays::SharedFiles& array) {
  const arrays::RowFile& first = array->files().front();
  const std::string name = base::quote(first.source->name());
  if (array->files().size() == 1 && first.format) {
    tensors::Catalog catalog;
    catalog.format = *first.format;
    arrays::add_to_catalog(first, first.source, catalog);
    return in_file(catalog, name);
  }
  const TensorInfo& info = array->info();
  StoredMatrix matrix{.name = name,
                      .dtype = info.dtype,
                      .shape = info.shape,
                      .bytes = info.bytes,
                      .is_big_endian = first.tensor.encoding.is_big_endian,
                      .source = arrays::source_of(array)};
  if (!matrix.source) {
    throw refusal(fmt::format("the files from {} cannot be read in tiles as one", name),
                  "Join files that are all chunked, or all plain, in C order and of one byte order",
                  ErrorCode::unsupported);
  }
  matrix.version = matrix.source->version();
  for (const arrays::RowFile& file : array->files()) matrix.joined_files.push_back(file.identity);
  require_floating(matrix);
  return matrix;
}

StoredMatrix of_any_kind(const MatmulInput& input, const char* name) {
  if (const auto* const path = std::get_if<std::filesystem::path>(&input)) {
    return in_file(tensors::open_catalog(*path), base::quote(path->native()));
  }
  if (const auto* const array = std::get_if<StoredArray>(&input)) {
    return in_array(arrays::files_of(*array));
  }
  const auto& [memory, dtype, shape, is_fortran_order] = std::get<ConstMatrix>(input);
  return in_memory(
      {{const_cast<std::byte*>(memory.data()), memory.size()}, dtype, shape, is_fortran_order},
      name);
}

transfer::Piece extent_of(const StoredMatrix& matrix, const Patch& patch, std::byte* memory) {
  const unsigned size = size_of(matrix.dtype);
  const std::uint64_t stride = matrix.line_length() * size;
  const transfer::Piece lines{
      .offset = matrix.offset + (patch.lines.first * stride) + (patch.run.first * size),
      .memory = memory,
      .length = patch.run.count * size,
      .count = patch.lines.count,
      .file_stride = stride};
  return lines.is_dense_in_file() ? lines.within(0, 0, lines.bytes()) : lines;
}

/// Forced routes and cache settings are about files.
TransferOptions options_for(const StoredMatrix& matrix, const TransferOptions& options) {
  if (matrix.is_file()) return options;
  return {.stream = options.stream, .route = Route::automatic, .cache = Cache::keep};
}

std::shared_ptr<tensors::LoadStep> converting_step(const StoredMatrix& matrix, DType type,
                                                   std::byte* destination) {
  std::vector<tensors::Delivery> deliveries;
  deliveries.push_back({.memory = destination,
                        .origin = destination,
                        .conversion = {.from = tensors::traits_of(matrix.dtype).number.value(),
                                       .to = tensors::traits_of(type).number.value(),
                                       .swaps = matrix.is_big_endian}});
  // A step needs its catalog only to verify checksums.
  return std::make_shared<tensors::LoadStep>(std::make_shared<tensors::Catalog>(),
                                             std::move(deliveries), false);
}

/// A range of bytes in a file, or in the address space.
struct Occupied {
  storage::Identity holder;
  std::uint64_t first = 0;
  std::uint64_t end = UINT64_MAX;
};

/// Nothing for any but a regular file: pinned memory may map a device, at meaningless offsets.
std::optional<storage::Identity> identity_of(const std::filesystem::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return storage::Identity{.volume = status.st_dev, .object = status.st_ino};
}

/// A whole file, or memory together with the parts of files that it maps.
std::vector<Occupied> occupied_by(const StoredMatrix& matrix) {
  if (matrix.is_file()) {
    std::vector<Occupied> files{{matrix.source->identity()}};
    for (const storage::Identity file : matrix.joined_files) files.push_back({file});
    return files;
  }
  constexpr storage::Identity address_space{.volume = UINT64_MAX};
  const std::uint64_t start = base::address_of(matrix.memory.data());
  const std::uint64_t end = start + matrix.bytes;
  std::vector<Occupied> ranges{{address_space, start, end}};
  if (!matrix.device.is_host()) return ranges;
  const std::string maps = platform::SystemFiles{}.read("/proc/self/maps");
  for (const auto& [path, offset, length] : platform::mapped_ranges(maps, start, end)) {
    if (const auto file = identity_of(path)) ranges.push_back({*file, offset, offset + length});
  }
  return ranges;
}

void require_outside(const std::vector<Occupied>& output, const StoredMatrix& input) {
  for (const Occupied& read : occupied_by(input)) {
    const auto overlaps = [&](const Occupied& written) {
      return written.holder == read.holder &&
             std::max(written.first, read.first) < std::min(written.end, read.end);
    };
    if (std::ranges::none_of(output, overlaps)) continue;
    throw refusal(fmt::format("the output is also an input, {}", input.name),
                  "Give the result a place of its own");
  }
}

/// Evenly spaced lines in GPU memory.
struct Lines {
  CUdeviceptr first = 0;
  std::uint64_t stride = 0;
};

CUresult queue_copy(Lines to, Lines from, std::uint64_t length, std::uint64_t count,
                    StreamView stream) {
  const cuda::ContextScope cuda{stream.device()};
  if (count == 1) return cuda->copy_async(to.first, from.first, length, cuda::handle(stream));
  CUDA_MEMCPY2D all{};
  all.srcMemoryType = all.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
  all.srcDevice = from.first;
  all.srcPitch = from.stride;
  all.dstDevice = to.first;
  all.dstPitch = to.stride;
  all.WidthInBytes = length;
  all.Height = count;
  CUresult result = cuda->copy_lines_async(&all, cuda::handle(stream));
  if (result != CUDA_ERROR_INVALID_VALUE) return result;
  // The driver may refuse any stride that it did not choose itself.
  result = CUDA_SUCCESS;
  for (std::uint64_t line = 0; line < count && result == CUDA_SUCCESS; ++line) {
    result = cuda->copy_async(to.first + (line * to.stride), from.first + (line * from.stride),
                              length, cuda::handle(stream));
  }
  return result;
}

}  // namespace

std::uint64_t StoredMatrix::line_length() const noexcept {
  if (shape.empty()) return 1;
  if (shape.size() == 1) return shape[0];
  // A single row or column is one line in either order.
  if (shape[0] == 1 || shape[1] == 1) return shape[0] * shape[1];
  return is_fortran_order ? shape[0] : shape[1];
}

bool StoredMatrix::is_usable_in_place(Device where, DType type) const noexcept {
  return !is_file() && device == where && dtype == type &&
         base::address_of(memory.data()) % size_of(type) == 0 &&
         line_length() <= std::numeric_limits<std::int32_t>::max();
}

Transfer StoredMatrix::start_read(const Patch& patch, std::byte* destination, DType type,
                                  const TransferOptions& options, const Engine& engine) const {
  transfer::Request request{Direction::read, {&source, 1}, Access::runtime(engine).ledger};
  // This comes after the request has noted the file's version, so that no change goes unseen.
  if (source->version() != version) {
    throw Error{{.code = ErrorCode::file_changed,
                 .operation = "multiply",
                 .path = source->name(),
                 .cause = "the file changed while it was being multiplied",
                 .hint = "Try again when nothing is writing to it"}};
  }
  transfer::Piece extent = extent_of(*this, patch, destination);
  const bool is_checked = options.verify && checksum;
  if (type == dtype && !is_big_endian && !is_checked) {
    request.set_extents({extent});
  } else {
    const std::span target{destination, patch.lines.count * patch.run.count * size_of(type)};
    std::shared_ptr<transfer::Step> step = converting_step(*this, type, destination);
    if (step->delivers()) extent.granule = size_of(dtype);
    if (is_checked) {
      const tensors::CheckedExtent checked{checksum, extent};
      step = tensors::with_running_checksums(std::move(step), {&checked, 1});
    }
    request.set_extents({extent}, {&target, 1}, std::move(step));
  }
  return Access::start(engine, std::move(request), options_for(*this, options),
                       transfer::Caller::goes_on);
}

Transfer StoredMatrix::start_write(const Patch& patch, std::byte* origin,
                                   const TransferOptions& options, const Engine& engine) const {
  transfer::Request request{Direction::write, {&source, 1}, Access::runtime(engine).ledger};
  request.set_extents({extent_of(*this, patch, origin)});
  return Access::start(engine, std::move(request), options_for(*this, options),
                       transfer::Caller::waits);
}

StoredMatrix open_input(const MatmulInput& input, const char* name) {
  StoredMatrix matrix = of_any_kind(input, name);
  if (matrix.shape.size() == 1 || matrix.shape.size() == 2) return matrix;
  throw refusal(
      fmt::format("{} has the shape {}", matrix.name, tensors::format_shape(matrix.shape)),
      "Give a matrix or a vector");
}

StoredMatrix in_memory(const Matrix& matrix, const char* name) {
  StoredMatrix stored{.name = name,
                      .dtype = matrix.dtype,
                      .shape = matrix.shape,
                      .is_fortran_order = matrix.is_fortran_order};
  require_floating(stored);
  const auto bits = tensors::count_bits(matrix.shape, bits_of(matrix.dtype));
  if (!bits || *bits / 8 > matrix.memory.size()) {
    throw refusal(fmt::format("{} is {} of {}, but its memory has only {} bytes", name,
                              tensors::format_shape(matrix.shape), to_string(matrix.dtype),
                              matrix.memory.size()),
                  "Check its shape and type", ErrorCode::out_of_range);
  }
  stored.bytes = *bits / 8;
  stored.memory = matrix.memory.first(stored.bytes);
  transfer::Placement placement;
  placement.add(stored.memory.data(), stored.bytes, Direction::read);
  stored.device = placement.target();
  stored.user = placement.user();
  stored.source = std::make_shared<storage::MemorySource>(stored.memory, name);
  stored.version = stored.source->version();
  return stored;
}

void require_apart(const StoredMatrix& output, const StoredMatrix& input) {
  require_outside(occupied_by(output), input);
}

void require_usable_output(const std::filesystem::path& output, const StoredMatrix& a,
                           const StoredMatrix& b) {
  const std::filesystem::path path = storage::local_path(output);
  if (const auto file = identity_of(path)) {
    for (const StoredMatrix* input : {&a, &b}) require_outside({{*file}}, *input);
  }
  const std::string suffix = base::lower_case(path.extension().native());
  if (!path.has_filename() || suffix == ".safetensors" || suffix == ".hrz" || suffix == ".npz") {
    throw refusal(fmt::format("{} is no name for a .npy file", base::quote(path.native())),
                  "Give it the suffix .npy");
  }
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return;
  const tensors::Listing file{path};
  if (file.version().size == 0 || file.is_npy()) return;
  throw refusal(fmt::format("the output would replace {}, which is not a .npy file",
                            base::quote(path.native())),
                "Give the result another name, or remove that file first");
}

void widen_for_npy(TensorInfo& product, Report& report) {
  if (product.dtype != DType::bfloat16) return;
  product.dtype = DType::float32;
  product.bytes *= 2;
  report.notes.emplace_back("the result is float32, since .npy has no bfloat16");
}

StoredMatrix start_npy(const File& file, const TensorInfo& result) {
  const std::string header = tensors::npy::header_for(result, file.path().native());
  const std::shared_ptr<storage::Source>& source = Access::source(file);
  const storage::Range whole{0, header.size() + result.bytes};
  storage::require_within_size_limit(source->name(), whole.end());
  source->reserve({&whole, 1}, whole.end());
  file.write(std::as_bytes(std::span{header}), 0,
             {.route = Route::automatic, .cache = Cache::keep});
  return {.name = base::quote(file.path().native()),
          .dtype = result.dtype,
          .shape = result.shape,
          .bytes = result.bytes,
          .source = source,
          .offset = header.size()};
}

Error refusal(std::string cause, std::string hint, ErrorCode code) {
  return Error{
      {.code = code, .operation = "multiply", .cause = std::move(cause), .hint = std::move(hint)}};
}

GpuCopy::GpuCopy(const StoredMatrix& matrix, Device device, DType type) : matrix_{&matrix} {
  if (device.is_host() || matrix.device.is_host() || matrix.dtype != type) return;
  crossing_ = cuda::crossing_between(device, matrix.device, matrix.memory.data());
  note_ = cuda::note_on(crossing_, device, matrix.device);
  if (crossing_ != cuda::Crossing::relayed) stream_.emplace(device);
}

Report GpuCopy::move(Direction direction, const Patch& patch, std::byte* tile) const {
  const auto start = base::Clock::now();
  const transfer::Piece extent = extent_of(*matrix_, patch, tile);
  const std::uint64_t bytes = extent.bytes();
  Lines to{cuda::device_pointer(tile), extent.length};
  // The matrix's `memory` starts at its `offset`.
  Lines from{cuda::device_pointer(matrix_->memory.data()) + (extent.offset - matrix_->offset),
             extent.file_stride};
  if (direction == Direction::write) std::swap(to, from);

  const StreamView stream = stream_.value();  // NOLINT(bugprone-unchecked-optional-access)
  const CUresult result = queue_copy(to, from, extent.length, extent.count, stream);
  stream.synchronize();
  cuda::check(result, "copy a tile");
  return {.bytes = bytes,
          .seconds = base::seconds_since(start),
          .target = stream.device(),
          .routes = {{std::string{to_string(crossing_)}, bytes}}};
}

}  // namespace headrace::compute::matmul
