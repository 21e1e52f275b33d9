#pragma once

#include <cstdint>
#include <vector>

#include "bench/workload.hpp"
#include "gdsio/settings.hpp"

namespace headrace::bench::gdsio {

/// The ways through cuFile claim GPUDirect Storage by their labels.
enum class Proof {
  required,  ///< They fail unless a probe shows that the data bypasses host memory.
  waived,    ///< They run however cuFile can, under other labels.
};

struct Outcome {
  std::vector<std::vector<Tally>> jobs;  ///< Each with a tally for each of its threads.
  std::uint64_t requested_bytes = 0;
};

/// Runs settings that have passed `check`. A write creates or grows its files, and never shrinks
/// one.
[[nodiscard]] Outcome run(const Settings& settings, Proof proof);

}  // namespace headrace::bench::gdsio
