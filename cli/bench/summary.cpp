// What the results are of, and what they show to be the bottleneck.

#include <algorithm>

#include <fmt/core.h>

#include "bench/benchmark.hpp"
#include "doctor/facts/facts.hpp"
#include "output.hpp"

namespace headrace::cli::bench {
namespace {

/// A workload that gets this share of a hardware limit, or of the CPUs, is limited by it.
constexpr double saturated = 0.75;

/// The fastest workload of the first kind that was measured, by the order of `Operation`. So it is
/// a sequential read, which is what a load does, if there was one. Null if there is none.
const WorkloadResult* best_workload(const BenchResults& results, CacheState state) {
  const auto rank = [](const WorkloadResult& result) {
    return std::pair{result.workload.operation, -result.measurement->bytes_per_second};
  };
  const WorkloadResult* best = nullptr;
  for (const WorkloadResult& result : results.workloads) {
    if (!result.measurement || result.workload.state != state) continue;
    if (best == nullptr || rank(result) < rank(*best)) best = &result;
  }
  return best;
}

std::string describe_workload(const WorkloadResult& result, unsigned cpus) {
  const Measurement& measured = *result.measurement;
  const Operation operation = result.workload.operation;
  const std::string subject = fmt::format(
      "{} {}{} ({})", name_of(result.workload.state), is_random(operation) ? "random " : "",
      writes(operation) ? "writes" : "reads", format_speed(measured.bytes_per_second));
  const std::string& limit = result.limit.name;
  const char* const hardware = limit == "link"             ? "PCIe"
                               : limit.starts_with("disk") ? "the drive"
                                                           : "the page cache";
  const double share = result.share_of_limit();
  if (share > 1 + tolerated_error) {
    return fmt::format("{} exceed what was measured for {}, so their limit is unclear", subject,
                       hardware);
  }
  if (share >= saturated) return fmt::format("{} are limited by {}", subject, hardware);
  const double busy_cpus = measured.cpu_seconds_per_gb * measured.bytes_per_second / 1e9;
  if (busy_cpus >= saturated * cpus) return subject + " are limited by the CPUs";
  return fmt::format("{} reach no hardware limit ({:.0f}% of what {} allows)", subject, 100 * share,
                     hardware);
}

}  // namespace

std::string describe_bottleneck(const BenchResults& results) {
  const WorkloadResult* const cold =
      results.has_holes ? nullptr : best_workload(results, CacheState::cold);
  const WorkloadResult* const warm = best_workload(results, CacheState::warm);
  if (cold == nullptr && warm == nullptr)
    return "A file with holes cannot show what limits this machine.";
  std::vector<std::string> clauses;
  std::vector<std::string> unmeasured;
  for (const auto& [result, hardware] : {std::pair{cold, "the drive"}, {warm, "the page cache"}}) {
    if (result != nullptr) {
      clauses.push_back(describe_workload(*result, results.cpus));
    } else {
      unmeasured.emplace_back(hardware);
    }
  }
  if (std::ranges::count(results.limits, "link", &HardwareLimit::name) == 0)
    unmeasured.emplace_back("PCIe");
  const std::string sentence = "On this machine, " + join(clauses, ", and ");
  if (unmeasured.empty()) return sentence + ".";
  return fmt::format("{}; {} {} not measured.", sentence, join(unmeasured, " and "),
                     unmeasured.size() == 1 ? "was" : "were");
}

void identify_storage(Pairing& pairing, const std::string& root) {
  doctor::MachineFiles files{root};
  doctor::Facts facts;
  const auto path = files.resolve(std::filesystem::absolute(pairing.path).native());
  doctor::gather_places(files, {path.value_or("/")}, facts);
  const doctor::Place& place = facts.places.front();
  std::vector<std::string> drives;
  const doctor::Volume volume = place.volume.value_or(doctor::Volume{});
  for (const doctor::Drive& drive : volume.drives) {
    const std::string model = files.line("/sys/block/" + drive.name + "/device/model");
    drives.push_back(model.empty() ? drive.name : drive.name + " " + model);
  }
  pairing.file_system = path && place.mount ? place.mount->type : "unknown";
  pairing.drive = path && !drives.empty() ? join(drives, ", ") : "unknown";
}

}  // namespace headrace::cli::bench
