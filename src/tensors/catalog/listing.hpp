#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <headrace/model.hpp>

#include "base/crc_polynomial.hpp"
#include "storage/source.hpp"
#include "tensors/formats/identify.hpp"
#include "tensors/formats/pytorch.hpp"
#include "tensors/formats/safetensors.hpp"
#include "tensors/formats/shard_index.hpp"

namespace headrace::tensors {

class Listing;

/// What the headers of one file say.
struct FileContents {
  std::vector<Entry> entries{};
  std::vector<Omission> omissions{};
  Metadata metadata{};
  std::uint32_t mark = safetensors::no_mark;
  std::vector<Omission> objects{};  ///< As in `pytorch::Contents`, like the next.
  pytorch::Structure structure{};
};

/// All that loading and saving need to know of a format. A new format adds one to the table
/// in listing.cpp, where they stand in the order in which they are tried on a file.
struct FileFormat {
  Format format;
  std::string_view name;
  std::array<std::string_view, 4> suffixes;  ///< Those that a save goes by. The unused are empty.
  base::crc::Polynomial polynomial;          ///< Of the checksums that it stores.
  /// Whether the first `identifying_size` bytes of a file prove the format.
  bool (*recognises)(std::string_view start);
  FileContents (*list)(const Listing& file);
  /// Places tensors in a new file. Throws for what the format cannot hold. Null if it is only read.
  /// For .hrz, the new file is the safetensors file that is to be compressed.
  Layout (*lay_out)(std::span<const TensorInfo> tensors, const Metadata& metadata,
                    std::string_view path);
};

[[nodiscard]] const FileFormat& file_format(Format format) noexcept;

/// The format whose suffix ends `name`, or null.
[[nodiscard]] const FileFormat* format_by_suffix(std::string_view name) noexcept;

/// The source must outlive it.
[[nodiscard]] Fetch fetcher_for(const storage::Source& source);

/// An open file whose headers are to be read. It fetches the bytes that the parsers ask for.
class Listing {
 public:
  explicit Listing(const std::filesystem::path& path);
  explicit Listing(std::shared_ptr<storage::Source> source)
      : source_{std::move(source)}, version_{source_->version()} {}

  [[nodiscard]] const std::string& path() const noexcept { return source_->name(); }
  [[nodiscard]] const std::shared_ptr<storage::Source>& source() const noexcept { return source_; }
  [[nodiscard]] storage::Version version() const noexcept { return version_; }

  /// Null for an index of shards. Throws `bad_format` for a file that is no model.
  [[nodiscard]] const FileFormat* format() const;

  /// An index that is named as one of .hrz files gives their names.
  [[nodiscard]] ShardIndex as_index() const;

  /// Unlike `format`, these take any file.
  [[nodiscard]] bool has_known_format() const;
  [[nodiscard]] bool is_npy() const;

 private:
  std::shared_ptr<storage::Source> source_;
  storage::Version version_;
};

}  // namespace headrace::tensors
