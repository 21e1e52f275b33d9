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

/// The tensors that are on one device. A piece's tag is its position in these lists.
struct DeviceWrites {
  std::vector<transfer::Piece> pieces;
  std::vector<std::span<std::byte>> targets;
  std::vector<std::uint32_t*> checksums;
  std::shared_ptr<transfer::ChecksumStep> step;
};

Report wait_with_progress(const Transfer& transfer, const SaveOptions& options) try {
  while (options.on_progress && !transfer.wait_for(progress_period)) {
    options.on_progress(transfer.progress());
  }
  return transfer.wait();
} catch (...) {
  transfer.cancel();
  throw;
}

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
  std::map<Device, DeviceWrites> devices;
  for (std::uint32_t source = 0; source < files.size(); ++source) {
    const NewFile& file = files[source];
    written.files.emplace_back(file.path, Mode::replace, engine);
    Access::source(written.files.back())->set_group_size(files.size());
    written.checksums[source].resize(file.tensors.size());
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
