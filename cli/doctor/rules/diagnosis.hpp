#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "doctor/facts/facts.hpp"

namespace headrace::cli::doctor {

/// From the best to the worst. `fail` prevents GDS; `warn` does not.
enum class Status { ok, unknown, warn, fail };

[[nodiscard]] std::string_view to_string(Status status) noexcept;

struct Finding {
  std::string id{};
  Status status = Status::ok;
  std::string subject{};  ///< A path, a GPU or both. Empty for the whole machine.
  std::string summary{};
  std::string evidence{};
  /// Text for Bash: comments and commands. No command destroys data or reboots, and no
  /// name from the machine appears outside a quoted word.
  std::string fix{};
  bool is_fault = false;  ///< Something is broken, which is more than GDS being absent.
  bool is_final = false;  ///< No package or setting can give GDS.
};

using Findings = std::vector<Finding>;

/// Makes the findings of one check.
struct Check {
  std::string id;
  std::string subject{};

  using Text = std::string_view;
  [[nodiscard]] Finding ok(Text summary, Text evidence, Text fix = {}) const;
  [[nodiscard]] Finding unknown(Text summary, Text evidence, Text fix) const;
  [[nodiscard]] Finding warn(Text summary, Text evidence, Text fix) const;
  [[nodiscard]] Finding fail(Text summary, Text evidence, Text fix) const;
  [[nodiscard]] Finding fault(Text summary, Text evidence, Text fix) const;

  /// A failure that nothing can fix. `remark` is a comment for Bash, and the fix adds that nothing
  /// need be done.
  [[nodiscard]] Finding impossible(Text summary, Text evidence, Text remark) const;

  /// Unknown, because `file` is missing or garbled. The fix shows it.
  [[nodiscard]] Finding unseen(Text what, Text file) const;
};

/// The route that cold reads of one path get to one device.
struct Verdict {
  std::string path{};
  std::string device{};         ///< "cuda:0", a GPU's address, or "host".
  std::string route{};          ///< "gds", "staged", "host" or "unknown".
  bool is_confirmed = false;    ///< By a real transfer.
  bool is_gds_possible = true;  ///< With this GPU and platform, if all else were set up.
  std::string method{};         ///< For gds: "nvidia-fs", "p2pdma" or "rdma", if known.
  std::optional<Finding> first_fix{};
  std::string first_unknown{};  ///< For the route unknown: the first check that could not be made.
};

struct Diagnosis {
  std::vector<Verdict> verdicts{};
  Findings findings{};  ///< The worst first, and among those the lowest layer first.

  [[nodiscard]] bool has_fault() const;
  [[nodiscard]] bool is_all_gds() const;
};

/// Applies every rule to every pair of a path and a GPU. A real transfer outranks the rules.
[[nodiscard]] Diagnosis diagnose(const Facts& facts);

}  // namespace headrace::cli::doctor
