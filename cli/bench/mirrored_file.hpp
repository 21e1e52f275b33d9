#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <headrace/buffer.hpp>
#include <headrace/file.hpp>

#include "bench/checksums.hpp"
#include "bench/sweep.hpp"
#include "scratch.hpp"
#include "storage/local/open_file.hpp"

namespace headrace::cli::bench {

struct Pairing {
  /// A file, which is only read, or a folder to hold a scratch file.
  std::filesystem::path path;
  Device device;
  std::string target;  ///< The device, for people.
  std::string file_system{};
  std::string drive{};
};

/// A file under test, and memory that mirrors it: each byte has the same offset in both. So
/// everything that a trial moved can be checked after the clock has stopped.
class MirroredFile {
 public:
  MirroredFile(Pairing pairing, Scratch::Kind kind);

  [[nodiscard]] const Pairing& pairing() const noexcept { return pairing_; }
  [[nodiscard]] bool is_scratch() const noexcept { return scratch_.has_value(); }
  [[nodiscard]] bool has_disk() const;
  [[nodiscard]] const storage::OpenFile& raw() const noexcept { return raw_; }
  [[nodiscard]] std::span<std::byte> memory() noexcept { return memory_; }

  /// Writable only if it is a scratch file.
  [[nodiscard]] File open(const Engine& engine) const;

  /// Takes the memory, and for a scratch file the disk space, for `size` bytes of whole blocks.
  void reserve(std::uint64_t size);

  /// Fills a scratch file with random bytes.
  void fill_file();

  /// Takes the checksums of the file, against which transfers are checked.
  void checksum_file();

  /// Returns whether the file is now in that state.
  [[nodiscard]] bool set_cache_state(CacheState state);

  /// Makes the memory differ from the file in every block.
  void prepare_read();
  void prepare_write();

  /// These throw unless `moved` bytes have arrived since the preparation, and no others changed.
  void check_read(std::uint64_t moved) const;
  void check_write(std::uint64_t moved);

 private:
  void throw_if_fault(const std::optional<std::string>& fault) const;

  Pairing pairing_;
  std::optional<Scratch> scratch_;
  storage::OpenFile raw_;
  Buffer memory_;
  BlockSums in_file_;
  BlockSums in_memory_;  // As it was prepared.
  std::uint64_t writes_prepared_ = 0;
};

}  // namespace headrace::cli::bench
