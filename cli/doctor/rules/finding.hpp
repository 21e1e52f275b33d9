#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace headrace::diagnose {

/// From the best to the worst. `fail` stands in the way of GDS; `warn` does not.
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

  /// Fails for good. `remark` is a comment for Bash, and the fix adds that nothing need be done.
  [[nodiscard]] Finding impossible(Text summary, Text evidence, Text remark) const;

  /// Unknown, because `file` is missing or garbled. The fix shows it.
  [[nodiscard]] Finding unseen(Text what, Text file) const;
};

}  // namespace headrace::diagnose
