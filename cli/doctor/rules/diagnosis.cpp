#include "doctor/rules/diagnosis.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "doctor/rules/fixes.hpp"
#include "doctor/rules/rules.hpp"

namespace headrace::diagnose {
namespace {

void append(Findings& findings, const Findings& more) {
  findings.insert(findings.end(), more.begin(), more.end());
}

const Finding* first_with(const Findings& findings, Status status) {
  const auto found = std::ranges::find(findings, status, &Finding::status);
  return found == findings.end() ? nullptr : &*found;
}

bool is_open(const Way& way) { return first_with(way.notes.required, Status::fail) == nullptr; }

/// Turns each `fail` into a `warn`, since GDS works all the same.
Findings softened(Findings findings, std::string_view reason) {
  for (Finding& finding : findings) {
    if (finding.status != Status::fail) continue;
    finding.status = Status::warn;
    finding.evidence += fmt::format("; {}", reason);
  }
  return findings;
}

/// The other way, in one finding.
Finding summarise(const Way& way, const Pair& pair) {
  Names obstacles;
  for (const Finding& finding : way.notes.required) {
    if (finding.status == Status::fail) obstacles.push_back(finding.summary);
  }
  return Check{"other-way", pair.subject()}.warn(
      fmt::format("GDS by {} is not set up either", way.name), join(obstacles, ". "),
      first_with(way.notes.required, Status::fail)->fix);
}

/// Adds the findings of the way that works, or else of the one that was tried. Gives its name.
std::string choose_way(const Pair& pair, Notes& notes) {
  const std::vector<Way> ways = check_ways(pair);
  auto chosen = std::ranges::find_if(ways, is_open);
  if (chosen == ways.end()) chosen = std::ranges::find(ways, true, &Way::is_set_up);
  if (chosen == ways.end()) --chosen;
  append(notes.required, chosen->notes.required);
  append(notes.advice, chosen->notes.advice);
  for (auto way = ways.begin(); way != ways.end(); ++way) {
    if (way == chosen) continue;
    if (!is_open(*chosen)) {
      notes.advice.push_back(summarise(*way, pair));
    } else if (way < chosen && way->is_set_up) {
      append(notes.advice, softened(way->notes.required, chosen->name + " serves instead"));
    }
  }
  return chosen->name;
}

const Trial* trial_of(const std::map<std::string, Trial>& trials, const std::string& device) {
  const auto found = trials.find(device);
  return found == trials.end() ? nullptr : &found->second;
}

std::string predicted_route(const Notes& notes, const Finding& driver) {
  if (driver.status == Status::fail) return "host";
  if (driver.status == Status::unknown) return "unknown";
  if (first_with(notes.required, Status::fail) != nullptr) return "staged";
  return first_with(notes.required, Status::unknown) != nullptr ? "unknown" : "gds";
}

void place_fixes(const Facts& facts, Findings& findings) {
  if (facts.kernel.container.empty()) return;
  for (Finding& finding : findings) finding.fix = fixes::from_a_container(finding.fix);
}

Findings explain_logs(const Facts& facts, const Diagnosis& diagnosis) {
  const bool could_have_gds = std::ranges::any_of(diagnosis.verdicts, &Verdict::is_gds_possible);
  Findings findings;
  if (could_have_gds && !diagnosis.is_all_gds()) {
    findings = explain_log({"the trial's log", facts.child_log});
  }
  if (facts.log) {
    Findings explained = explain_log(*facts.log);
    if (!could_have_gds && !facts.log->is_named) {
      for (Finding& finding : explained) finding.fix = fixes::nothing_to_do;
    }
    append(findings, explained);
    if (explained.empty()) {
      findings.push_back(Check{"log", facts.log->path}.ok("cuFile's log has no errors",
                                                          "no line is an error or a fall-back"));
    }
  }
  place_fixes(facts, findings);
  return findings;
}

/// Whether there is a GPU that could do GDS at all, and what affects the other routes too.
Notes check_machine(const Pair& pair, const Finding& driver) {
  const Facts& facts = pair.facts;
  Notes notes{.required = {check_platform(facts), driver},
              .advice = {check_locked_memory(facts.kernel)}};
  check_forced_route(facts, notes.advice);
  const auto has_no_gds = [](const Gpu& gpu) { return check_gpu(gpu).is_final; };
  if (pair.gpu != nullptr) {
    notes.required.push_back(check_gpu(*pair.gpu));
    check_slots(pair, notes.advice);
  } else if (driver.status == Status::ok) {
    notes.required.push_back(Check{"gpu"}.unseen("any GPU", "/proc/driver/nvidia/gpus"));
  } else if (!facts.gpus.empty() && std::ranges::all_of(facts.gpus, has_no_gds)) {
    // CUDA does not start, but the kernel shows that mending that would not bring GDS.
    notes.required.push_back(check_gpu(facts.gpus.front()));
  }
  return notes;
}

/// Adds what only GDS needs, and gives the name of its way.
std::string check_gds(const Pair& pair, Notes& notes) {
  // The checks that follow read the settings, so a flaw in that file must be named before them.
  notes.required.push_back(check_settings_file(pair.facts));
  check_storage(pair.facts, pair.place, notes);
  check_software(pair.facts, notes.required);
  std::string way = choose_way(pair, notes);
  check_mount(pair.place, notes);
  check_settings(pair.facts, pair.place, notes);
  if (pair.gpu != nullptr) {
    notes.advice.push_back(check_bar1(*pair.gpu));
    check_peer_traffic(pair, notes.advice);
  }
  return way;
}

/// What is broken comes before what merely bars GDS.
const Finding* first_to_fix(const Findings& required) {
  const auto fault = std::ranges::find_if(required, &Finding::is_fault);
  return fault != required.end() ? &*fault : first_with(required, Status::fail);
}

Verdict judge(const Pair& pair, const Finding& driver, Findings& findings) {
  const Facts& facts = pair.facts;
  Verdict verdict{.path = pair.place.path, .device = pair.gpu != nullptr ? pair.gpu->id : "host"};
  const Trial* const read = trial_of(pair.place.reads, verdict.device);
  Notes notes = check_machine(pair, driver);
  verdict.is_gds_possible = std::ranges::none_of(notes.required, &Finding::is_final) ||
                            (read != nullptr && read->route == "gds");
  const std::string way = verdict.is_gds_possible ? check_gds(pair, notes) : "";
  verdict.route = predicted_route(notes, driver);

  const Finding transfer =
      check_read(pair, read, first_with(notes.required, Status::fail) != nullptr);
  verdict.is_confirmed = read != nullptr && read->error.empty();
  if (verdict.is_confirmed) verdict.route = read->route;
  if (transfer.is_fault && driver.status != Status::fail) verdict.route = "unknown";
  if (verdict.route == "gds") {
    // Where the rules were wrong, so may their idea of the way be.
    if (first_with(notes.required, Status::fail) == nullptr) verdict.way = way;
    notes.required = softened(std::move(notes.required), "a direct transfer worked all the same");
  }
  // A broken transfer matters more than any lack of GDS, and less than a broken driver.
  notes.required.insert(transfer.is_fault ? notes.required.begin() + 2 : notes.required.end(),
                        transfer);
  if (const Trial* write = trial_of(pair.place.writes, verdict.device)) {
    notes.required.push_back(check_write(pair, *write));
  }
  if (verdict.route == "staged") check_fall_back(facts, notes.advice);
  for (Findings* some : {&notes.required, &notes.advice}) place_fixes(facts, *some);
  if (const Finding* first = first_to_fix(notes.required)) {
    verdict.first_fix = *first;
  } else if (const Finding* unseen = first_with(notes.required, Status::unknown)) {
    verdict.doubt = unseen->summary;
  }
  append(findings, notes.required);
  append(findings, notes.advice);
  return verdict;
}

/// Many pairs share a finding. The worst version of each is kept.
Findings in_order(const Findings& findings) {
  Findings kept;
  std::map<std::string, bool> is_seen;
  for (const Status status : {Status::fail, Status::warn, Status::unknown, Status::ok}) {
    for (const Finding& finding : findings) {
      if (finding.status != status) continue;
      if (!std::exchange(is_seen[finding.id + " " + finding.subject], true))
        kept.push_back(finding);
    }
  }
  return kept;
}

}  // namespace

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
    findings.push_back(Check{"trial"}.fault("The trial did not get to its end",
                                            "after the reads, its process " + facts.child_failure,
                                            fixes::kernel_log));
    for (Verdict& verdict : diagnosis.verdicts) verdict.first_fix = findings.back();
  }
  append(findings, explain_logs(facts, diagnosis));
  diagnosis.findings = in_order(findings);
  return diagnosis;
}

}  // namespace headrace::diagnose
