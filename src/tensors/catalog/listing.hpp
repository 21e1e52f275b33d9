#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "storage/source.hpp"
#include "tensors/formats/identify.hpp"
#include "tensors/formats/safetensors.hpp"
#include "tensors/formats/shard_index.hpp"

namespace headrace::tensors {

/// What an `.npz` file holds.
struct Archive {
  std::vector<Entry> entries;
  std::vector<Omission> omissions;
};

/// An open file whose headers are to be read. It fetches the bytes that the parsers ask for.
class Listing {
 public:
  explicit Listing(const std::filesystem::path& path);
  explicit Listing(std::shared_ptr<storage::Source> source)
      : source_{std::move(source)}, version_{source_->version()} {}

  [[nodiscard]] const std::string& path() const noexcept { return source_->name(); }
  [[nodiscard]] const std::shared_ptr<storage::Source>& source() const noexcept { return source_; }
  [[nodiscard]] storage::Version version() const noexcept { return version_; }

  [[nodiscard]] FileKind kind() const;
  /// Unlike `kind`, these take any file.
  [[nodiscard]] bool has_known_format() const;
  [[nodiscard]] bool is_npy() const;

  [[nodiscard]] safetensors::Header as_safetensors() const;
  [[nodiscard]] ShardIndex as_index() const;
  [[nodiscard]] Entry as_npy() const;
  [[nodiscard]] Archive as_npz() const;

 private:
  std::shared_ptr<storage::Source> source_;
  storage::Version version_;
};

}  // namespace headrace::tensors
