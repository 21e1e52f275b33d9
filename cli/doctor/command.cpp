#include "command.hpp"

#include <algorithm>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "doctor/examination.hpp"
#include "doctor/rules/diagnosis.hpp"
#include "doctor/rules/rules.hpp"
#include "output.hpp"

namespace headrace::cli::doctor {
namespace {

void print_fix(const std::string& fix, std::string_view indent) {
  for (const std::string_view line : base::split(fix, '\n')) fmt::print("{}{}\n", indent, line);
}

std::string describe(const Verdict& verdict) {
  if (verdict.route == "unknown") {
    return "the route is unknown" +
           (verdict.first_unknown.empty() ? "" : ". " + verdict.first_unknown);
  }
  const char* const basis =
      verdict.is_confirmed ? "confirmed by a transfer" : "predicted, not tested";
  if (verdict.route != "gds")
    return fmt::format("route {}, without GDS ({})", verdict.route, basis);
  return fmt::format("route gds{}{} ({})", verdict.method.empty() ? "" : ", through ",
                     verdict.method, basis);
}

/// GPUs with the same verdict share a line.
void print_verdicts(const std::vector<Verdict>& verdicts) {
  Names devices;
  for (auto verdict = verdicts.begin(); verdict != verdicts.end(); ++verdict) {
    devices.push_back(base::printable(verdict->device));
    const auto next = verdict + 1;
    if (next != verdicts.end() && next->path == verdict->path &&
        describe(*next) == describe(*verdict)) {
      continue;
    }
    fmt::print("{} to {}: {}\n", base::quote(verdict->path), join(devices, ", "),
               base::printable(describe(*verdict)));
    devices.clear();
  }
}

/// A fault comes first, then a missing requirement of GDS, and last what cannot be fixed.
int urgency(const Finding& finding) { return finding.is_fault ? 2 : finding.is_final ? 0 : 1; }

void print_first_fix(const std::vector<Verdict>& verdicts) {
  const Finding* first = nullptr;
  for (const Verdict& verdict : verdicts) {
    if (!verdict.first_fix) continue;
    if (first == nullptr || urgency(*verdict.first_fix) > urgency(*first)) {
      first = &*verdict.first_fix;
    }
  }
  if (first == nullptr) return;
  const bool is_for_all = std::ranges::all_of(verdicts, [&](const Verdict& verdict) {
    return verdict.first_fix && verdict.first_fix->summary == first->summary;
  });
  fmt::print("{}{}: {}\n", first->is_final ? "GDS is impossible" : "Fix first",
             is_for_all || first->subject.empty() ? "" : ", for " + first->subject, first->summary);
  print_fix(first->fix, "    ");
}

void print_entry(const Findings& alike) {
  constexpr std::string_view indent = "         ";
  const Finding& first = alike.front();
  Names subjects;
  for (const Finding& finding : alike) {
    if (!finding.subject.empty()) subjects.push_back(finding.subject);
  }
  fmt::print("{:<8} {}{}: {}\n", to_string(first.status), first.id,
             subjects.empty() ? "" : " (" + join(subjects, "; ") + ")", first.summary);
  if (std::ranges::all_of(alike, [&](auto& other) { return other.evidence == first.evidence; })) {
    fmt::print("{}{}\n", indent, first.evidence);
  } else {
    for (const Finding& each : alike) fmt::print("{}{}: {}\n", indent, each.subject, each.evidence);
  }
  print_fix(first.fix, fmt::format("{}    ", indent));
}

/// Findings that differ only in subject and evidence, as those of eight GPUs do, share an entry.
void print_findings(const Findings& findings) {
  std::vector<Findings> entries;
  for (const Finding& finding : findings) {
    const auto entry = std::ranges::find_if(entries, [&](const Findings& alike) {
      const Finding& other = alike.front();
      return other.id == finding.id && other.status == finding.status &&
             other.summary == finding.summary && other.fix == finding.fix;
    });
    (entry != entries.end() ? *entry : entries.emplace_back()).push_back(finding);
  }
  std::ranges::for_each(entries, print_entry);
}

Json to_json(const Finding& finding) {
  return {{"id", finding.id},
          {"status", to_string(finding.status)},
          {"subject", finding.subject},
          {"summary", finding.summary},
          {"evidence", finding.evidence},
          {"fix", finding.fix}};
}

Json topology_json(const Facts& facts) {
  Json pci = Json::array();
  for (const auto& [address, device] : facts.pci) {
    const std::size_t depth = device.chain.size();
    pci.push_back({{"address", address},
                   {"kind", device.kind},
                   {"parent", depth > 1 ? device.chain[depth - 2] : device.root},
                   {"numa_node", device.numa_node ? Json(*device.numa_node) : Json()},
                   {"link", device.link.is_known() ? Json(describe(device.link)) : Json()}});
  }
  Json gpus = Json::array();
  for (const Gpu& gpu : facts.gpus) {
    gpus.push_back({{"device", gpu.id},
                    {"name", gpu.name},
                    {"address", gpu.address},
                    {"nvlinks", gpu.nvlinks}});
  }
  return {{"pci", std::move(pci)}, {"gpus", std::move(gpus)}};
}

/// The verdicts, the first thing to fix, the findings and the topology, for people.
void print_diagnosis(const Facts& facts, const Diagnosis& diagnosis) {
  print_verdicts(diagnosis.verdicts);
  print_first_fix(diagnosis.verdicts);
  fmt::print("\n");
  print_findings(diagnosis.findings);
  const Names topology = draw_topology(facts);
  fmt::print("\nTopology{}\n",
             topology.empty() ? ": no GPU, NVMe drive or network card was found" : "");
  for (const std::string& line : topology) fmt::print("  {}\n", line);
}

void print_diagnosis_json(const Facts& facts, const Diagnosis& diagnosis) {
  Json verdicts = Json::array();
  for (const Verdict& verdict : diagnosis.verdicts) {
    verdicts.push_back({{"path", verdict.path},
                        {"device", verdict.device},
                        {"route", verdict.route},
                        {"confirmed", verdict.is_confirmed},
                        {"gds_possible", verdict.is_gds_possible},
                        {"first_fix", verdict.first_fix ? Json(verdict.first_fix->id) : Json()}});
  }
  Json findings = Json::array();
  for (const Finding& finding : diagnosis.findings) findings.push_back(to_json(finding));
  print_json({{"verdicts", std::move(verdicts)},
              {"findings", std::move(findings)},
              {"topology", topology_json(facts)}});
}

class Doctor final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("doctor", "Check whether GPUDirect Storage (GDS) works, and how to fix it if not",
               "  headrace doctor /mnt/nvme\n  headrace doctor /data --require gds\n"
               "  headrace doctor --bundle support.tar.gz");
    flags.details =
        "The default of --log is CUFILE_LOGFILE_PATH, the newest log in cuFile's\n"
        "logging.dir, or the one in the working folder. --bundle replaces only an empty\n"
        "file or another bundle. --sysroot also takes a plain copy of /proc, /sys and the\n"
        "rest, and runs nothing.\n";
    flags.repeated("PATH", "", "The files or folders to check (default: .)",
                   [this](const std::string& path) { options_.paths.push_back(path); });
    flags.option(
        "--require", "gds", "Exit with status 1 unless GDS works for every path and GPU",
        [this](const std::string& route) {
          if (route != "gds") {
            throw usage_error(fmt::format("--require takes gds, not {}", base::quote(route)));
          }
          requires_gds_ = true;
        });
    flags.option("--sysroot", "DIR",
                 "Check an unpacked bundle, or another copy of a machine's system files",
                 [this](const std::string& folder) { options_.sysroot = folder; });
    flags.option("--bundle", "FILE",
                 "Write a .tar.gz for a bug report, without host names, user names or secrets",
                 [this](const std::string& file) { bundle_ = file; });
    flags.option("--log", "FILE", "Explain the errors in this cufile.log",
                 [this](const std::string& file) { options_.log = file; });
    flags.number("--timeout", options_.timeout_seconds, 1, 3600,
                 "The seconds to wait for the driver and the test transfers (default: 30)");
    flags.json(as_json_);
  }

  [[nodiscard]] int run() const override {
    const Examination examination = examine(options_);
    const Diagnosis diagnosis = diagnose(examination.facts);
    if (bundle_) write_bundle(examination, *bundle_);
    (as_json_ ? print_diagnosis_json : print_diagnosis)(examination.facts, diagnosis);
    if (bundle_ && !as_json_) fmt::print("\nWrote the bundle to {}\n", base::quote(*bundle_));
    return diagnosis.has_fault() || (requires_gds_ && !diagnosis.is_all_gds()) ? failed : done;
  }

 private:
  ExaminationOptions options_;
  std::optional<std::string> bundle_;
  bool requires_gds_ = false;
  bool as_json_ = false;
};

}  // namespace

}  // namespace headrace::cli::doctor

std::unique_ptr<headrace::cli::Command> headrace::cli::doctor_command() {
  return std::make_unique<doctor::Doctor>();
}
