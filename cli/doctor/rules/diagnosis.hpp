#pragma once

#include <optional>
#include <string>
#include <vector>

#include "doctor/facts/facts.hpp"
#include "doctor/rules/finding.hpp"

namespace headrace::diagnose {

/// The route that cold reads of one path get to one device.
struct Verdict {
  std::string path{};
  std::string device{};         ///< "cuda:0", a GPU's address, or "host".
  std::string route{};          ///< "gds", "staged", "host" or "unknown".
  bool is_confirmed = false;    ///< By a real transfer.
  bool is_gds_possible = true;  ///< With this GPU and platform, if all else were set up.
  std::string way{};            ///< For gds: "nvidia-fs", "p2pdma" or "rdma", if known.
  std::optional<Finding> first_fix{};
  std::string doubt{};  ///< For the route unknown: the first thing that cannot be seen.
};

struct Diagnosis {
  std::vector<Verdict> verdicts{};
  Findings findings{};  ///< The worst first, and of those the deepest.

  [[nodiscard]] bool has_fault() const;
  [[nodiscard]] bool is_all_gds() const;
};

/// Applies every rule to every pair of a path and a GPU. A real transfer outranks the rules.
[[nodiscard]] Diagnosis diagnose(const Facts& facts);

}  // namespace headrace::diagnose
