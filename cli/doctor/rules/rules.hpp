#pragma once

#include <string>
#include <string_view>

#include <fmt/core.h>

#include "doctor/facts/facts.hpp"
#include "doctor/rules/diagnosis.hpp"
#include "doctor/rules/fixes.hpp"

// The rules. All are pure: facts in, findings out.
namespace headrace::cli::doctor {

/// One path with one GPU, or with none.
struct PathAndGpu {
  const Facts& facts;
  const Place& place;
  const Gpu* gpu;

  [[nodiscard]] std::string device() const { return gpu == nullptr ? "host" : gpu->id; }
  [[nodiscard]] std::string subject() const {
    return gpu == nullptr ? place.path : place.path + ", " + gpu->id;
  }
};

/// Findings, by what they mean for the verdict.
struct GroupedFindings {
  Findings required{};  ///< A `fail` here prevents GDS. The lowest layer comes first.
  Findings advice{};
};

/// One of the methods by which cuFile does GDS, and what it lacks for a path and a GPU.
struct GdsMethod {
  std::string name;  ///< "p2pdma", "nvidia-fs" or "rdma".
  bool is_set_up = false;
  GroupedFindings groups{};
};

/// Fails if no GPU can be used.
[[nodiscard]] Finding check_driver(const Facts& facts);
[[nodiscard]] Finding check_platform(const Facts& facts);
[[nodiscard]] Finding check_gpu(const Gpu& gpu);
[[nodiscard]] Finding check_bar1(const Gpu& gpu);
[[nodiscard]] Finding check_locked_memory(const Kernel& kernel);
[[nodiscard]] Finding check_open_module(const Facts& facts);
[[nodiscard]] Finding check_cufile(const Facts& facts);

/// The file system and drives, which no package can fix; and then the mount's options.
void check_storage(const Facts& facts, const Place& place, GroupedFindings& groups);
void check_mount(const Place& place, GroupedFindings& groups);

/// Whether cuFile can use its settings at all; and then what they say.
[[nodiscard]] Finding check_settings_file(const Facts& facts);
void check_settings(const Facts& facts, const Place& place, GroupedFindings& groups);

void check_forced_route(const Facts& facts, Findings& advice);

/// For a path that has no GDS.
void check_fallback(const Facts& facts, Findings& advice);

/// The methods that serve the pair's kind of storage, in the order that cuFile prefers them.
[[nodiscard]] std::vector<GdsMethod> check_methods(const PathAndGpu& pair);

[[nodiscard]] bool asks_for_p2pdma(const Facts& facts);
[[nodiscard]] GdsMethod by_p2pdma(const PathAndGpu& pair, const std::string& driver);

/// Links, NUMA and distance, which matter to every route. The pair has a GPU.
void check_pcie_links(const PathAndGpu& pair, Findings& advice);

/// The IOMMU, ACS and the drives' bandwidth, which matter only to GDS. The pair has a GPU.
void check_peer_traffic(const PathAndGpu& pair, Findings& advice);

/// One finding for each kind of error in the log.
[[nodiscard]] Findings explain_log(const Log& log);

/// The kernel driver that moves the place's data, as nvidia-fs names it. Empty if it knows none.
[[nodiscard]] std::string storage_driver(const Place& place);

/// "16 GT/s x4".
[[nodiscard]] std::string describe(Link link);

/// The PCI tree by root complex, with NUMA nodes and NVLinks, as lines for people.
[[nodiscard]] Names draw_topology(const Facts& facts);

}  // namespace headrace::cli::doctor
