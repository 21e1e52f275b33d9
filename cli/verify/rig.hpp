#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

#include <headrace/headrace.hpp>

#include "verify/held_signals.hpp"
#include "verify/trial.hpp"

namespace headrace::verify {

/// What one check of the selftest works with. Its folder goes away with it, on Ctrl-C too.
class Rig {
 public:
  /// Makes a hidden folder in `parent`, and throws if it cannot.
  Rig(const std::filesystem::path& parent, Engine engine, Device device, std::uint64_t seed);
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  [[nodiscard]] const Engine& engine() const noexcept { return engine_; }
  [[nodiscard]] Device device() const noexcept { return device_; }
  [[nodiscard]] std::filesystem::path path(std::string_view name) const { return folder_ / name; }

  /// Other bytes at each call.
  [[nodiscard]] Bytes random_bytes(std::size_t size);

  /// A copy of `bytes` on the device.
  [[nodiscard]] Buffer upload(std::span<const std::byte> bytes) const;

  /// The rig's one plain file, filled by plain calls and open for reading and writing.
  [[nodiscard]] File file_with(Bytes bytes) const;

 private:
  HeldSignals signals_;
  Engine engine_;
  Device device_;
  std::uint64_t seed_;
  std::filesystem::path folder_;
};

/// What a file holds, by plain calls.
[[nodiscard]] Bytes contents_of(const std::filesystem::path& path);

// These fail a check by throwing.
void require(bool holds, std::string_view otherwise);

/// `found` may be memory of any kind. `what` names it.
void require_bytes(std::string_view what, std::span<const std::byte> found,
                   std::span<const std::byte> expected);

}  // namespace headrace::verify
