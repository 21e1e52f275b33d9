#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/file.hpp>
#include <headrace/model.hpp>
#include <headrace/save.hpp>

#include "tensors/formats/entry.hpp"
#include "tensors/save/batch.hpp"
#include "transfer/job/outcome.hpp"

namespace headrace::tensors {

/// One file of a save.
struct NewFile {
  std::filesystem::path path;
  std::span<const TensorWrite> tensors;
  Layout layout;
  std::span<const TensorInfo> infos;  ///< Of the same tensors.
  /// For each tensor that a snapshot has encoded. Its memory then has each padded block in the
  /// place of the plain one.
  std::vector<std::vector<codec::BlockCode>> codes{};
  bool is_verbatim = false;  ///< Whether its header must stay as it is.
};

/// A file with a given safetensors header, which includes its length and padding. `infos` are in
/// the header's order, with their offsets in the plain file. The tensors must come in batches.
[[nodiscard]] NewFile verbatim_file(std::filesystem::path path, std::span<const TensorInfo> infos,
                                    std::string header);

[[nodiscard]] std::uint64_t tensor_bytes_in(std::span<const NewFile> files);

/// The files of a save, written but not committed.
struct Written {
  std::vector<File> files;
  std::vector<std::vector<std::uint32_t>> checksums;            ///< By file and tensor.
  Report report;                                                ///< Of the tensors' bytes.
  std::vector<std::vector<std::vector<StoredBlock>>> blocks{};  ///< For .hrz, by file and tensor.

  /// The checksums as the headers list them. The mark of a save is computed from those of all
  /// shards.
  [[nodiscard]] std::string checksum_lists() const;

  /// Gives the files names under which they can be opened before their commit.
  [[nodiscard]] std::vector<std::filesystem::path> temporary_paths() const;
};

/// Gets the temporary paths of a save's finished files. What it throws abandons the save.
using CheckFiles = std::function<void(std::span<const std::filesystem::path>)>;

using transfer::add_report;

/// Creates the files, with nothing in them.
[[nodiscard]] Written create_files(std::span<const NewFile> files, const Engine& engine);

/// Writes the tensors of all files. Unless they are compressed, that is one transfer, from all
/// their devices side by side.
[[nodiscard]] Written write_tensors(std::span<const NewFile> files, Format format,
                                    const SaveOptions& options, const Engine& engine);

/// The same for tensors that come in batches. It writes some while `next` fetches others.
[[nodiscard]] Written write_batches(std::span<const NewFile> files, Format format,
                                    const NextBatch& next, const SaveOptions& options,
                                    const Engine& engine);

/// Writes headers and all else that is not a tensor. `mark` identifies the shards of one save, and
/// only safetensors and .hrz can store it.
void write_frames(std::span<const NewFile> files, const Written& written, std::uint32_t mark);

/// Both steps, for a save that has no other files. Without `next`, the tensors have their memory.
[[nodiscard]] Written write_files(std::span<const NewFile> files, Format format,
                                  const NextBatch& next, const SaveOptions& options,
                                  const Engine& engine);

/// An uncommitted file that holds `text`.
[[nodiscard]] File write_text(const std::filesystem::path& path, std::string_view text,
                              const Engine& engine);

/// Calls `options.on_progress` meanwhile, and cancels the transfer if that throws.
[[nodiscard]] Report wait_with_progress(const Transfer& transfer, const SaveOptions& options);

/// How often `SaveOptions::on_progress` is called.
inline constexpr std::chrono::milliseconds progress_period{50};

}  // namespace headrace::tensors
