#pragma once

#include <string>

#include "doctor/facts/facts.hpp"
#include "doctor/rules/finding.hpp"

// The rules. All are pure: facts in, findings out.
namespace headrace::diagnose {

/// One path with one GPU, or with none.
struct Pair {
  const Facts& facts;
  const Place& place;
  const Gpu* gpu;

  [[nodiscard]] std::string subject() const {
    return gpu == nullptr ? place.path : place.path + ", " + gpu->id;
  }
};

/// Findings, by what they mean for the verdict.
struct Notes {
  Findings required{};  ///< A `fail` bars GDS, and an `unknown` leaves it open. The deepest first.
  Findings advice{};
};

/// One of cuFile's direct ways, and whether it is open to a pair.
struct Way {
  std::string name;  ///< "p2pdma", "nvidia-fs" or "rdma".
  bool is_set_up = false;
  Notes notes{};
};

/// Fails if no GPU can be used.
[[nodiscard]] Finding check_driver(const Facts& facts);
[[nodiscard]] Finding check_platform(const Facts& facts);
[[nodiscard]] Finding check_gpu(const Gpu& gpu);
[[nodiscard]] Finding check_bar1(const Gpu& gpu);
[[nodiscard]] Finding check_locked_memory(const Kernel& kernel);
void check_software(const Facts& facts, Findings& required);

/// What the data lies on, which no package can mend; and then how it is mounted.
void check_storage(const Facts& facts, const Place& place, Notes& notes);
void check_mount(const Place& place, Notes& notes);

/// Whether cuFile can use its settings at all; and then what they say.
[[nodiscard]] Finding check_settings_file(const Facts& facts);
void check_settings(const Facts& facts, const Place& place, Notes& notes);

void check_forced_route(const Facts& facts, Findings& advice);

/// For a path that has no GDS.
void check_fall_back(const Facts& facts, Findings& advice);

/// The ways that serve the pair's kind of storage, in the order that cuFile prefers them.
[[nodiscard]] std::vector<Way> check_ways(const Pair& pair);

[[nodiscard]] bool asks_for_p2pdma(const Facts& facts);
[[nodiscard]] Way by_p2pdma(const Pair& pair, const std::string& driver);

/// `read` is null if none ended. `is_explained`: some check already says why it was not direct.
[[nodiscard]] Finding check_read(const Pair& pair, const Trial* read, bool is_explained);
[[nodiscard]] Finding check_write(const Pair& pair, const Trial& write);

/// Links, NUMA and distance, which matter to every route. The pair has a GPU.
void check_slots(const Pair& pair, Findings& advice);

/// The IOMMU, ACS and the ceiling, which matter only to GDS. The pair has a GPU.
void check_peer_traffic(const Pair& pair, Findings& advice);

/// One finding for each kind of error in the log.
[[nodiscard]] Findings explain_log(const Log& log);

/// The kernel driver that moves the place's data, as nvidia-fs names it. Empty if it knows none.
[[nodiscard]] std::string storage_driver(const Place& place);

}  // namespace headrace::diagnose
