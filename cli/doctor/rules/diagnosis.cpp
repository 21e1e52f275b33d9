// Applies the rules, and turns their findings and the test transfers into verdicts.

#include "doctor/rules/diagnosis.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "doctor/rules/fixes.hpp"
#include "doctor/rules/rules.hpp"
#include "doctor/text.hpp"

namespace headrace::cli::doctor {
namespace {

Finding make_finding(const Check& check, Status status, Check::Text summary, Check::Text evidence,
                     Check::Text fix) {
  return {.id = check.id,
          .status = status,
          .subject = base::printable(check.subject),
          .summary = base::printable(summary),
          .evidence = base::printable(evidence),
          .fix = std::string{fix}};
}

/// The outcome of a test transfer in one direction.
struct TransferResult {
  std::string route{};
  std::string refusal{};  ///< Why the route gds was refused.
  std::string error{};
};

/// Nothing unless a transfer finished. A write is tried only where a read was direct.
std::optional<TransferResult> result_of(const PathAndGpu& pair, std::string_view direction) {
  const auto text = [&](const char* name) {
    return pair.facts.observed.text(
        fmt::format("{}.{}.{}.{}", pair.place.key, pair.device(), direction, name));
  };
  const TransferResult result{text("route"), text("refusal"), text("error")};
  return result.route.empty() && result.error.empty() ? std::nullopt : std::optional{result};
}

const char* proof_of_gds(const CuFile& cufile) {
  return cufile.has_statistics == false ? "cuFile moved data with compat mode forbidden"
                                        : "cuFile's statistics show that it was direct";
}

/// With `is_explained`, a rule already says why GDS is missing.
Finding check_read(const PathAndGpu& pair, const std::optional<TransferResult>& read,
                   bool is_explained) {
  const Check check{"transfer", pair.subject()};
  const std::string& failure = pair.facts.child_failure;
  if (!read && pair.place.untried.empty() && !failure.empty()) {
    return check.fault("A test transfer did not finish", "its process " + failure,
                       fixes::kernel_log);
  }
  if (!read) {
    return check.unknown(
        "No transfer was tried",
        pair.place.untried.empty() ? "this is a saved copy of a machine" : pair.place.untried,
        "# On that machine, name a file with data, or a folder you can write:\n"
        "headrace doctor " +
            shell_quote(pair.place.path));
  }
  if (!read->error.empty())
    return check.fault("A test transfer failed", read->error, fixes::trace(pair.place));
  const std::string summary =
      fmt::format("A test read arrived intact, by the route {}", read->route);
  if (read->route == "gds") return check.ok(summary, proof_of_gds(pair.facts.cufile));
  if (read->refusal.empty()) return check.ok(summary, "its bytes equal those of a plain read");
  const std::string evidence = "GDS was not used: " + read->refusal;
  if (is_explained) return check.ok(summary, evidence);
  return check.fail("Every check passed, but a test read was not direct", evidence,
                    fixes::trace(pair.place));
}

Finding check_write(const PathAndGpu& pair, const TransferResult& write) {
  const Check check{"write", pair.subject()};
  if (!write.error.empty()) {
    return check.fault("A test write failed", write.error, fixes::trace(pair.place));
  }
  if (write.route == "gds") {
    return check.ok("A test write arrived intact, by the route gds",
                    proof_of_gds(pair.facts.cufile));
  }
  return check.warn(
      "Reads use GDS, but writes do not; if they get an I/O error, the IOMMU is the likely cause",
      write.refusal, fixes::trace(pair.place));
}

void append(Findings& findings, const Findings& more) {
  findings.insert(findings.end(), more.begin(), more.end());
}

const Finding* first_with(const Findings& findings, Status status) {
  const auto found = std::ranges::find(findings, status, &Finding::status);
  return found == findings.end() ? nullptr : &*found;
}

bool is_usable(const GdsMethod& method) {
  return first_with(method.groups.required, Status::fail) == nullptr;
}

/// Turns each `fail` into a `warn`, since GDS works all the same.
Findings as_warnings(Findings findings, std::string_view reason) {
  for (Finding& finding : findings) {
    if (finding.status != Status::fail) continue;
    finding.status = Status::warn;
    finding.evidence += fmt::format("; {}", reason);
  }
  return findings;
}

/// Sums up in one finding why a method is not usable.
Finding summarise(const GdsMethod& method, const PathAndGpu& pair) {
  Names obstacles;
  for (const Finding& finding : method.groups.required) {
    if (finding.status == Status::fail) obstacles.push_back(finding.summary);
  }
  return Check{"other-way", pair.subject()}.warn(
      fmt::format("GDS through {} is not set up either", method.name), join(obstacles, ". "),
      first_with(method.groups.required, Status::fail)->fix);
}

/// Adds the findings of the method that works, or else of the one that was tried. Returns its name.
std::string choose_method(const PathAndGpu& pair, GroupedFindings& groups) {
  const std::vector<GdsMethod> methods = check_methods(pair);
  auto chosen = std::ranges::find_if(methods, is_usable);
  if (chosen == methods.end()) chosen = std::ranges::find(methods, true, &GdsMethod::is_set_up);
  if (chosen == methods.end()) --chosen;
  append(groups.required, chosen->groups.required);
  append(groups.advice, chosen->groups.advice);
  for (auto method = methods.begin(); method != methods.end(); ++method) {
    if (method == chosen) continue;
    if (!is_usable(*chosen)) {
      groups.advice.push_back(summarise(*method, pair));
    } else if (method < chosen && method->is_set_up) {
      append(groups.advice,
             as_warnings(method->groups.required, chosen->name + " is used instead"));
    }
  }
  return chosen->name;
}

std::string predicted_route(const GroupedFindings& groups, const Finding& driver) {
  if (driver.status == Status::fail) return "host";
  if (driver.status == Status::unknown) return "unknown";
  if (first_with(groups.required, Status::fail) != nullptr) return "staged";
  return first_with(groups.required, Status::unknown) != nullptr ? "unknown" : "gds";
}

/// In a container, says which fixes only its host can make.
void mark_host_fixes(const Facts& facts, Findings& findings) {
  if (facts.kernel.container.empty()) return;
  for (Finding& finding : findings) {
    const std::string for_the_host = lines_with(
        finding.fix, {"Reboot ", "sudo modprobe", "/etc/fstab", "sudo setpci", "sudo systemctl"});
    if (!for_the_host.empty()) finding.fix.insert(0, "# On the host, not in this container:\n");
  }
}

Findings explain_logs(const Facts& facts, const Diagnosis& diagnosis) {
  const bool could_have_gds = std::ranges::any_of(diagnosis.verdicts, &Verdict::is_gds_possible);
  Findings findings;
  if (could_have_gds && !diagnosis.is_all_gds()) {
    findings = explain_log({"the test's log", facts.observed.text("child.log")});
  }
  if (facts.log) {
    Findings explained = explain_log(*facts.log);
    if (!could_have_gds && !facts.log->is_named) {
      for (Finding& finding : explained) finding.fix = fixes::nothing_to_do;
    }
    append(findings, explained);
    if (explained.empty()) {
      findings.push_back(Check{"log", facts.log->path}.ok(
          "cuFile's log has no errors", "no line reports an error or compat mode"));
    }
  }
  mark_host_fixes(facts, findings);
  return findings;
}

/// Whether there is a GPU that could do GDS at all, and what affects the other routes too.
GroupedFindings check_machine(const PathAndGpu& pair, const Finding& driver) {
  const Facts& facts = pair.facts;
  GroupedFindings groups{.required = {check_platform(facts), driver},
                         .advice = {check_locked_memory(facts.kernel)}};
  check_forced_route(facts, groups.advice);
  const auto has_no_gds = [](const Gpu& gpu) { return check_gpu(gpu).is_final; };
  if (pair.gpu != nullptr) {
    groups.required.push_back(check_gpu(*pair.gpu));
    check_pcie_links(pair, groups.advice);
  } else if (driver.status == Status::ok) {
    groups.required.push_back(Check{"gpu"}.unseen("any GPU", "/proc/driver/nvidia/gpus"));
  } else if (!facts.gpus.empty() && std::ranges::all_of(facts.gpus, has_no_gds)) {
    // CUDA does not start, but the kernel shows that the GPUs could not do GDS even if it did.
    groups.required.push_back(check_gpu(facts.gpus.front()));
  }
  return groups;
}

/// Adds what only GDS needs, and returns the name of the method.
std::string check_gds(const PathAndGpu& pair, GroupedFindings& groups) {
  // The checks that follow read the settings, so a flaw in that file must be named before them.
  groups.required.push_back(check_settings_file(pair.facts));
  check_storage(pair.facts, pair.place, groups);
  append(groups.required, {check_open_module(pair.facts), check_cufile(pair.facts)});
  std::string method = choose_method(pair, groups);
  check_mount(pair.place, groups);
  check_settings(pair.facts, pair.place, groups);
  if (pair.gpu != nullptr) {
    groups.advice.push_back(check_bar1(*pair.gpu));
    check_peer_traffic(pair, groups.advice);
  }
  return method;
}

/// What is broken comes before what only prevents GDS.
const Finding* first_to_fix(const Findings& required) {
  const auto fault = std::ranges::find_if(required, &Finding::is_fault);
  return fault != required.end() ? &*fault : first_with(required, Status::fail);
}

Verdict judge(const PathAndGpu& pair, const Finding& driver, Findings& findings) {
  const Facts& facts = pair.facts;
  Verdict verdict{.path = pair.place.path, .device = pair.device()};
  const auto read = result_of(pair, "read");
  GroupedFindings groups = check_machine(pair, driver);
  verdict.is_gds_possible =
      std::ranges::none_of(groups.required, &Finding::is_final) || (read && read->route == "gds");
  const std::string method = verdict.is_gds_possible ? check_gds(pair, groups) : "";
  verdict.route = predicted_route(groups, driver);

  const Finding transfer =
      check_read(pair, read, first_with(groups.required, Status::fail) != nullptr);
  verdict.is_confirmed = read && read->error.empty();
  if (verdict.is_confirmed) verdict.route = read->route;
  if (transfer.is_fault && driver.status != Status::fail) verdict.route = "unknown";
  if (verdict.route == "gds") {
    // If the rules wrongly ruled out GDS, they may be wrong about the method too.
    if (first_with(groups.required, Status::fail) == nullptr) verdict.method = method;
    groups.required = as_warnings(std::move(groups.required), "a direct transfer worked anyway");
  }
  // A broken transfer matters more than any lack of GDS, and less than a broken driver.
  groups.required.insert(transfer.is_fault ? groups.required.begin() + 2 : groups.required.end(),
                         transfer);
  if (const auto write = result_of(pair, "write")) {
    groups.required.push_back(check_write(pair, *write));
  }
  if (verdict.route == "staged") check_fallback(facts, groups.advice);
  for (Findings* some : {&groups.required, &groups.advice}) mark_host_fixes(facts, *some);
  if (const Finding* first = first_to_fix(groups.required)) {
    verdict.first_fix = *first;
  } else if (const Finding* unseen = first_with(groups.required, Status::unknown)) {
    verdict.first_unknown = unseen->summary;
  }
  append(findings, groups.required);
  append(findings, groups.advice);
  return verdict;
}

/// Many pairs share a finding. The worst version of each is kept.
Findings in_order(const Findings& findings) {
  Findings kept;
  std::set<std::string> seen;
  for (const Status status : {Status::fail, Status::warn, Status::unknown, Status::ok}) {
    for (const Finding& finding : findings) {
      if (finding.status != status) continue;
      if (seen.insert(finding.id + " " + finding.subject).second) kept.push_back(finding);
    }
  }
  return kept;
}

}  // namespace

std::string_view to_string(Status status) noexcept {
  return std::array{"ok", "unknown", "warn", "fail"}[static_cast<std::size_t>(status)];
}

Finding Check::ok(Text summary, Text evidence, Text fix) const {
  return make_finding(*this, Status::ok, summary, evidence, fix);
}

Finding Check::unknown(Text summary, Text evidence, Text fix) const {
  return make_finding(*this, Status::unknown, summary, evidence, fix);
}

Finding Check::warn(Text summary, Text evidence, Text fix) const {
  return make_finding(*this, Status::warn, summary, evidence, fix);
}

Finding Check::fail(Text summary, Text evidence, Text fix) const {
  return make_finding(*this, Status::fail, summary, evidence, fix);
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

bool Diagnosis::has_fault() const { return std::ranges::any_of(findings, &Finding::is_fault); }

bool Diagnosis::is_all_gds() const {
  return std::ranges::all_of(verdicts, [](const Verdict& one) { return one.route == "gds"; });
}

Diagnosis diagnose(const Facts& facts) {
  Diagnosis diagnosis;
  Findings findings;
  const Finding driver = check_driver(facts);
  for (const Place& place : facts.places) {
    if (driver.status == Status::fail || facts.gpus.empty()) {
      diagnosis.verdicts.push_back(judge({facts, place, nullptr}, driver, findings));
      continue;
    }
    for (const Gpu& gpu : facts.gpus) {
      diagnosis.verdicts.push_back(judge({facts, place, &gpu}, driver, findings));
    }
  }
  if (!facts.child_failure.empty() && std::ranges::none_of(findings, &Finding::is_fault)) {
    findings.push_back(Check{"trial"}.fault("The test transfers did not finish",
                                            "after the reads, its process " + facts.child_failure,
                                            fixes::kernel_log));
    for (Verdict& verdict : diagnosis.verdicts) verdict.first_fix = findings.back();
  }
  append(findings, explain_logs(facts, diagnosis));
  diagnosis.findings = in_order(findings);
  return diagnosis;
}

}  // namespace headrace::cli::doctor
