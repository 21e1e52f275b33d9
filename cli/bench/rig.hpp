#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <headrace/buffer.hpp>
#include <headrace/file.hpp>

#include "bench/block_sums.hpp"
#include "bench/scratch_file.hpp"
#include "bench/sweep.hpp"
#include "storage/local/open_file.hpp"

namespace headrace::bench {

struct Pairing {
  /// A file, which is only read, or a folder to hold a scratch file.
  std::filesystem::path path;
  Device device;
};

/// A file under test, and memory that mirrors it: each byte has the same offset in both. So all
/// that a trial moved is still there to be checked when the clock has stopped.
class Rig {
 public:
  Rig(Pairing pairing, ScratchFile::Naming naming);

  [[nodiscard]] const Pairing& pairing() const noexcept { return pairing_; }
  [[nodiscard]] bool is_scratch() const noexcept { return scratch_.has_value(); }
  [[nodiscard]] bool has_disk() const;
  [[nodiscard]] const storage::OpenFile& raw() const noexcept { return raw_; }
  [[nodiscard]] std::span<std::byte> memory() noexcept { return memory_; }

  /// Writable only if it is a scratch file.
  [[nodiscard]] File open(const Engine& engine) const;

  /// Takes the memory, and for a scratch file the disk space, for `size` bytes of whole blocks.
  void reserve(std::uint64_t size);

  /// Gives a scratch file its random bytes.
  void fill_file();

  /// Learns what the file holds, to check transfers against.
  void learn_file();

  /// Gives whether the file is now in that state.
  [[nodiscard]] bool bring_to(State state);

  /// Makes the memory differ from the file in every block.
  void prepare_read();
  void prepare_write();

  /// These throw unless `moved` different bytes have arrived since, and nothing else has changed.
  void check_read(std::uint64_t moved) const;
  void check_write(std::uint64_t moved);

 private:
  void require_no(const std::optional<std::string>& fault) const;

  Pairing pairing_;
  std::optional<ScratchFile> scratch_;
  storage::OpenFile raw_;
  Buffer memory_;
  BlockSums in_file_;
  BlockSums in_memory_;  // As it was prepared.
  std::uint64_t fillings_ = 0;
};

}  // namespace headrace::bench
