#pragma once

#include <string>

#include <headrace/counters.hpp>

#include "storage/local/open_file.hpp"

namespace headrace::transfer {

struct Proof {
  bool is_direct = false;
  bool are_batches_direct = false;
  std::string refusal{};  ///< Why not, unless `is_direct`.
};

/// Makes a small real transfer in a child process, and asks cuFile's statistics which way it went.
/// A cuFile without statistics is forbidden its compat mode, so that success is the proof. It takes
/// a child because both settings are process-wide, and because cuFile has hung or crashed on
/// machines that it does not support. A write is tried on a scratch file beside `file`.
[[nodiscard]] Proof probe_gds(const storage::OpenFile& file, Device device, Direction direction);

/// What the child prints, in one line, if it has proof. Any other line is the reason why not.
inline constexpr const char* probe_says_direct = "direct";
inline constexpr const char* probe_says_direct_with_batches = "direct, batches too";

}  // namespace headrace::transfer
