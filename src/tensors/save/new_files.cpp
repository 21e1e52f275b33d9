#include "tensors/save/new_files.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "cuda/allocation.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/formats/hrz/container.hpp"
#include "tensors/formats/safetensors_checksums.hpp"
#include "tensors/save/compressed_files.hpp"
#include "tensors/save/write_queue.hpp"
#include "transfer/access.hpp"
#include "transfer/request/steps.hpp"

namespace headrace::tensors {
namespace {

using detail::Access;

/// Headers are in host memory, whatever route the engine forces on tensors.
const TransferOptions for_frames{.route = Route::automatic, .cache = Cache::keep};

/// The tensors that are on one device. A piece's tag is its position in these lists.
struct DeviceWrites {
  std::vector<transfer::Piece> pieces;
  std::vector<std::span<std::byte>> targets;
  std::vector<std::uint32_t*> checksums;
  std::shared_ptr<transfer::ChecksumStep> step;
};

Report write_side_by_side(std::map<Device, DeviceWrites> devices, std::span<const File> files,
                          Format format, const SaveOptions& options, const Engine& engine) {
  if (devices.empty()) return {};
  std::vector<std::shared_ptr<storage::Source>> sources;
  for (const File& file : files) sources.push_back(Access::source(file));
  std::vector<transfer::Request> requests;
  for (auto& [device, writes] : devices) {
    std::vector<std::span<const std::byte>> wholes(writes.targets.size());
    if (format != Format::npy) std::ranges::copy(writes.targets, wholes.begin());
    writes.step = std::make_shared<transfer::ChecksumStep>(polynomial_of(format), std::move(wholes),
                                                           /*parts_stay=*/false);
    requests.emplace_back(Direction::write, sources, Access::runtime(engine).ledger)
        .set_extents(std::move(writes.pieces), writes.targets, writes.step);
  }
  const TransferOptions how{
      .stream = options.stream, .route = options.route, .cache = options.cache, .durable = true};
  Report report =
      wait_with_progress(Access::start(engine, requests, how, transfer::Caller::goes_on), options);
  for (const auto& [device, writes] : devices) {
    for (std::size_t tag = 0; tag < writes.checksums.size(); ++tag) {
      *writes.checksums[tag] = writes.step->checksum_of(tag);
    }
  }
  return report;
}

void write_to(const File& file, const std::vector<Frame>& frames) {
  std::vector<ConstExtent> extents;
  extents.reserve(frames.size());
  for (const auto& [offset, bytes] : frames)
    extents.push_back({&file, offset, bytes.size(), bytes.data()});
  Access::engine(file).write(extents, for_frames);
}

/// Allocates the whole file, so that a full disk shows at once, and no write has to extend it.
void reserve_tensors(const NewFile& file, storage::Source& source) {
  storage::Range all;
  for (std::size_t i = 0; i < file.infos.size(); ++i) {
    all.length = std::max(all.length, file.layout.offsets[i] + file.infos[i].bytes);
  }
  source.begin_write();
  try {
    source.reserve({&all, 1}, all.length);
  } catch (...) {
    source.end_write(false);
    throw;
  }
  source.end_write(true);
}

/// Writes batches to their places in the files, and sums each tensor's checksum from its pieces.
class BatchWriter {
 public:
  BatchWriter(std::span<const NewFile> files, Format format, const SaveOptions& options,
              const Engine& engine)
      : engine_{engine},
        polynomial_{polynomial_of(format)},
        written_{create_files(files, engine)},
        writes_{tensor_bytes_in(files), options, engine} {
    for (std::uint32_t file = 0; file < files.size(); ++file) {
      sources_.push_back(Access::source(written_.files[file]));
      reserve_tensors(files[file], *sources_.back());
      for (std::size_t i = 0; i < files[file].infos.size(); ++i) {
        const std::uint64_t bytes = files[file].infos[i].bytes;
        tensors_.push_back({file, files[file].layout.offsets[i], bytes});
      }
    }
  }

  void start(TensorBatch batch) {
    std::erase_if(batch.pieces, [](const TensorPiece& piece) { return piece.memory.empty(); });
    if (batch.pieces.empty()) return;
    std::vector<transfer::Piece> pieces;
    std::vector<std::span<std::byte>> targets;
    for (const auto& [tensor, offset, memory] : batch.pieces) {
      pieces.push_back({.offset = tensors_[tensor].offset + offset,
                        .memory = memory.data(),
                        .length = memory.size(),
                        .source = tensors_[tensor].file,
                        .tag = static_cast<std::uint32_t>(pieces.size())});
      targets.push_back(memory);
    }
    auto step = std::make_shared<transfer::ChecksumStep>(
        polynomial_, std::vector<std::span<const std::byte>>{targets.begin(), targets.end()},
        /*parts_stay=*/false);
    const std::uint64_t bytes = transfer::count_bytes(pieces);
    transfer::Request request{Direction::write, sources_, Access::runtime(engine_).ledger};
    request.set_extents(std::move(pieces), targets, step);
    writes_.start(std::move(request), bytes,
                  [this, done = std::move(batch), step] { add_checksums(done, *step); });
  }

  [[nodiscard]] Written finish() && {
    written_.report = writes_.finish();
    auto tensor = tensors_.begin();
    for (std::vector<std::uint32_t>& of_file : written_.checksums) {
      for (std::uint32_t& checksum : of_file) {
        checksum = base::crc::finish(polynomial_, tensor->remainder, tensor->bytes);
        ++tensor;
      }
    }
    return std::move(written_);
  }

 private:
  struct PlacedTensor {
    std::uint32_t file;
    std::uint64_t offset;
    std::uint64_t bytes;
    std::uint32_t remainder = 0;  ///< Of the pieces that are written, as base/crc.hpp explains.
  };

  void add_checksums(const TensorBatch& batch, const transfer::ChecksumStep& step) {
    for (std::size_t tag = 0; tag < batch.pieces.size(); ++tag) {
      const auto& [number, offset, memory] = batch.pieces[tag];
      PlacedTensor& tensor = tensors_[number];
      const std::uint32_t inversions = base::crc::finish(polynomial_, 0, memory.size());
      tensor.remainder ^= base::crc::advance(polynomial_, step.checksum_of(tag) ^ inversions,
                                             tensor.bytes - offset - memory.size());
    }
  }

  const Engine& engine_;
  base::crc::Polynomial polynomial_;
  Written written_;
  std::vector<std::shared_ptr<storage::Source>> sources_;
  std::vector<PlacedTensor> tensors_;
  WriteQueue writes_;
};

}  // namespace

NewFile verbatim_file(std::filesystem::path path, std::span<const TensorInfo> infos,
                      std::string header) {
  Layout layout{{}, [header = std::move(header)](std::span<const std::uint32_t>) {
                  return std::vector<Frame>{{0, header}};
                }};
  for (const TensorInfo& tensor : infos) layout.offsets.push_back(tensor.offset);
  return {std::move(path), {}, std::move(layout), infos, {}, /*is_verbatim=*/true};
}

std::uint64_t tensor_bytes_in(std::span<const NewFile> files) {
  std::uint64_t bytes = 0;
  for (const NewFile& file : files) {
    for (const TensorInfo& tensor : file.infos) bytes += tensor.bytes;
  }
  return bytes;
}

Report wait_with_progress(const Transfer& transfer, const SaveOptions& options) try {
  while (options.on_progress && !transfer.wait_for(progress_period)) {
    options.on_progress(transfer.progress());
  }
  return transfer.wait();
} catch (...) {
  transfer.cancel();
  throw;
}

std::string Written::checksum_lists() const {
  std::string lists;
  for (const auto& of_file : checksums) lists += safetensors::format_checksums(of_file);
  return lists;
}

std::vector<std::filesystem::path> Written::temporary_paths() const {
  std::vector<std::filesystem::path> paths;
  paths.reserve(files.size());
  for (const File& file : files) paths.push_back(Access::source(file)->local()->temporary_name());
  return paths;
}

Written create_files(std::span<const NewFile> files, const Engine& engine) {
  Written written;
  for (const NewFile& file : files) {
    written.files.emplace_back(file.path, Mode::replace, engine);
    Access::source(written.files.back())->set_group_size(files.size());
    written.checksums.emplace_back(file.infos.size());
  }
  return written;
}

Written write_tensors(std::span<const NewFile> files, Format format, const SaveOptions& options,
                      const Engine& engine) {
  if (format == Format::hrz) return write_compressed(files, {}, options, engine);
  Written written = create_files(files, engine);
  std::map<Device, DeviceWrites> devices;
  for (std::uint32_t source = 0; source < files.size(); ++source) {
    const NewFile& file = files[source];
    for (std::size_t i = 0; i < file.tensors.size(); ++i) {
      const std::span memory = file.tensors[i].memory;
      if (memory.empty()) continue;
      DeviceWrites& writes = devices[cuda::device_of(memory)];
      writes.pieces.push_back({.offset = file.layout.offsets[i],
                               .memory = const_cast<std::byte*>(memory.data()),
                               .length = memory.size(),
                               .source = source,
                               .tag = static_cast<std::uint32_t>(writes.pieces.size())});
      writes.targets.emplace_back(writes.pieces.back().memory, memory.size());
      writes.checksums.push_back(&written.checksums[source][i]);
    }
  }
  written.report = write_side_by_side(std::move(devices), written.files, format, options, engine);
  if (options.on_progress) options.on_progress({written.report.bytes, written.report.bytes});
  return written;
}

Written write_batches(std::span<const NewFile> files, Format format, const NextBatch& next,
                      const SaveOptions& options, const Engine& engine) {
  if (format == Format::hrz) return write_compressed(files, next, options, engine);
  BatchWriter writer{files, format, options, engine};
  while (std::optional<TensorBatch> batch = next()) writer.start(std::move(*batch));
  return std::move(writer).finish();
}

void write_frames(std::span<const NewFile> files, const Written& written, std::uint32_t mark) {
  for (std::size_t i = 0; i < files.size(); ++i) {
    std::vector<Frame> frames = files[i].layout.frames(written.checksums[i]);
    if (mark != safetensors::no_mark && !files[i].is_verbatim) {
      safetensors::set_mark(frames.front().bytes, mark);
    }
    if (!written.blocks.empty()) {
      std::string& header = frames.front().bytes;
      header = hrz::format_front(header, files[i].infos, written.blocks[i]);
    }
    write_to(written.files[i], frames);
  }
}

Written write_files(std::span<const NewFile> files, Format format, const NextBatch& next,
                    const SaveOptions& options, const Engine& engine) {
  Written written = next ? write_batches(files, format, next, options, engine)
                         : write_tensors(files, format, options, engine);
  const bool is_sharded = files.size() > 1;
  write_frames(files, written,
               is_sharded ? safetensors::mark_of(written.checksum_lists()) : safetensors::no_mark);
  return written;
}

File write_text(const std::filesystem::path& path, std::string_view text, const Engine& engine) {
  File file{path, Mode::replace, engine};
  file.write(std::as_bytes(std::span{text}), 0, for_frames);
  return file;
}

}  // namespace headrace::tensors
