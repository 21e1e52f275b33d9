#include "tensors/save/new_files.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "cuda/allocation.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/formats/safetensors_checksums.hpp"
#include "transfer/access.hpp"
#include "transfer/request/steps.hpp"

namespace headrace::tensors {
namespace {

using detail::Access;

/// Headers are in host memory, whatever route the engine forces on tensors.
const TransferOptions for_frames{.route = Route::automatic, .cache = Cache::keep};

/// The tensors that are on one device.
struct Batch {
  std::vector<transfer::Piece> pieces;
  std::vector<std::span<std::byte>> targets;
  std::vector<std::uint32_t*> checksums;
};

Device device_of(std::span<const std::byte> memory) {
  const Location location = locate(memory.data());
  return cuda::is_host_memory(location.kind) ? Device::host() : location.device;
}

Report watch(const Transfer& transfer, const SaveOptions& options, Progress before) try {
  while (options.on_progress && !transfer.wait_for(progress_period)) {
    options.on_progress({before.bytes + transfer.progress().bytes, before.total_bytes});
  }
  return transfer.wait();
} catch (...) {
  transfer.cancel();
  throw;
}

Report write_batch(Batch batch, std::span<const File> files, Format format,
                   const SaveOptions& options, Progress before) {
  std::vector<std::shared_ptr<storage::Source>> sources;
  for (const File& file : files) sources.push_back(Access::source(file));
  std::vector<std::span<const std::byte>> wholes(batch.targets.size());
  if (format != Format::npy) std::ranges::copy(batch.targets, wholes.begin());
  const auto step = std::make_shared<transfer::ChecksumStep>(
      polynomial_of(format), std::move(wholes), /*parts_stay=*/false);

  const Engine& engine = Access::engine(files.front());
  transfer::Request request{Direction::write, sources, Access::runtime(engine).ledger};
  request.set_extents(std::move(batch.pieces), batch.targets, step);
  const TransferOptions how{
      .stream = options.stream, .route = options.route, .cache = options.cache, .durable = true};
  Report report = watch(Access::start(engine, std::move(request), how, transfer::Caller::goes_on),
                        options, before);
  for (std::size_t tag = 0; tag < batch.checksums.size(); ++tag) {
    *batch.checksums[tag] = step->checksum_of(tag);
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

}  // namespace

std::string Written::checksum_lists() const {
  std::string lists;
  for (const auto& of_file : checksums) lists += safetensors::format_checksums(of_file);
  return lists;
}

Written write_tensors(std::span<const NewFile> files, Format format, const SaveOptions& options,
                      const Engine& engine) {
  Written written;
  written.checksums.resize(files.size());
  std::map<Device, Batch> batches;
  std::uint64_t total_bytes = 0;
  for (std::uint32_t source = 0; source < files.size(); ++source) {
    const NewFile& file = files[source];
    written.files.emplace_back(file.path, Mode::replace, engine);
    written.checksums[source].resize(file.tensors.size());
    for (std::size_t i = 0; i < file.tensors.size(); ++i) {
      const std::span memory = file.tensors[i].memory;
      if (memory.empty()) continue;
      Batch& batch = batches[device_of(memory)];
      batch.pieces.push_back({.offset = file.layout.offsets[i],
                              .memory = const_cast<std::byte*>(memory.data()),
                              .length = memory.size(),
                              .source = source,
                              .tag = static_cast<std::uint32_t>(batch.pieces.size())});
      batch.targets.emplace_back(batch.pieces.back().memory, memory.size());
      batch.checksums.push_back(&written.checksums[source][i]);
      total_bytes += memory.size();
    }
  }
  for (auto& [device, batch] : batches) {
    add_report(written.report, write_batch(std::move(batch), written.files, format, options,
                                           {written.report.bytes, total_bytes}));
  }
  if (options.on_progress) options.on_progress({total_bytes, total_bytes});
  return written;
}

void write_frames(std::span<const NewFile> files, const Written& written, std::uint32_t mark) {
  for (std::size_t i = 0; i < files.size(); ++i) {
    std::vector<Frame> frames = files[i].layout.frames(written.checksums[i]);
    if (mark != safetensors::no_mark) safetensors::set_mark(frames.front().bytes, mark);
    write_to(written.files[i], frames);
  }
}

Written write_files(std::span<const NewFile> files, Format format, const SaveOptions& options,
                    const Engine& engine) {
  Written written = write_tensors(files, format, options, engine);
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
