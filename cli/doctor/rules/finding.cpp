#include <fmt/core.h>

#include "doctor/rules/diagnosis.hpp"
#include "doctor/rules/fixes.hpp"
#include "doctor/text.hpp"

namespace headrace::cli::doctor {
namespace {

Finding make(const Check& check, Status status, Check::Text summary, Check::Text evidence,
             Check::Text fix) {
  return {.id = check.id,
          .status = status,
          .subject = base::printable(check.subject),
          .summary = base::printable(summary),
          .evidence = base::printable(evidence),
          .fix = std::string{fix}};
}

}  // namespace

std::string_view to_string(Status status) noexcept {
  switch (status) {
    case Status::ok: return "ok";
    case Status::warn: return "warn";
    case Status::fail: return "fail";
    case Status::unknown: break;
  }
  return "unknown";
}

Finding Check::ok(Text summary, Text evidence, Text fix) const {
  return make(*this, Status::ok, summary, evidence, fix);
}

Finding Check::unknown(Text summary, Text evidence, Text fix) const {
  return make(*this, Status::unknown, summary, evidence, fix);
}

Finding Check::warn(Text summary, Text evidence, Text fix) const {
  return make(*this, Status::warn, summary, evidence, fix);
}

Finding Check::fail(Text summary, Text evidence, Text fix) const {
  return make(*this, Status::fail, summary, evidence, fix);
}

Finding Check::fault(Text summary, Text evidence, Text fix) const {
  Finding finding = fail(summary, evidence, fix);
  finding.is_fault = true;
  return finding;
}

Finding Check::impossible(Text summary, Text evidence, Text remark) const {
  Finding finding = fail(summary, evidence, fmt::format("{}\n{}", remark, fixes::nothing_to_do));
  finding.is_final = true;
  return finding;
}

Finding Check::unseen(Text what, Text file) const {
  return unknown(fmt::format("Cannot see {}", what),
                 fmt::format("{} is missing, unreadable or garbled", file),
                 fmt::format("# Look on the host, outside any container or sandbox:\n"
                             "ls -lL {0} && grep -s -m 20 . {0}",
                             shell_quote(file)));
}

}  // namespace headrace::cli::doctor
