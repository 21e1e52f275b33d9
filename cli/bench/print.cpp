// The results as tables, JSON and CSV.

#include "bench/print.hpp"

#include <algorithm>
#include <cstdio>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/clock.hpp"
#include "base/text.hpp"
#include "output.hpp"

namespace headrace::cli::bench {
namespace {

using Row = std::vector<std::string>;

std::string in_words(std::string name) {
  if (name == "link") return "PCIe";
  std::ranges::replace(name, '-', ' ');
  return name;
}

std::string format_noise(double noise) { return fmt::format("{:.1f}%", 100 * noise); }

Row start_row(const Workload& workload) {
  return {format_kind(workload), format_request_size(workload.request_size),
          std::to_string(workload.threads)};
}

void print_table(const TextTable& table) { fmt::print("\n{}\n", join(table.lines(2), "\n")); }

Json record_of(const WorkloadResult& result) {
  const Workload& workload = result.workload;
  Json record{{"operation", name_of(workload.operation)},
              {"state", name_of(workload.state)},
              {"request_bytes", workload.request_size},
              {"threads", workload.threads},
              {"requested_route", to_string(workload.route)}};
  if (!result.measurement) {
    record["skipped"] = result.refusal;
    return record;
  }
  const Measurement& measured = *result.measurement;
  record.update({{"bytes_per_second", measured.bytes_per_second},
                 {"noise", measured.noise},
                 {"trials", measured.trials},
                 {"requests", measured.requests},
                 {"p50_seconds", measured.p50_seconds},
                 {"p99_seconds", measured.p99_seconds},
                 {"p999_seconds", measured.p999_seconds},
                 {"cpu_seconds_per_gb", measured.cpu_seconds_per_gb},
                 {"host_memory_bytes", measured.host_memory_bytes},
                 {"limit", result.limit.name},
                 {"share_of_limit", result.share_of_limit()},
                 {"routes", measured.report.routes},
                 {"notes", measured.report.notes}});
  return record;
}

/// A spreadsheet takes a cell that starts with one of a few signs for a formula, quoted or not.
std::string text_cell(std::string_view text) {
  const std::string safe = base::printable(text);
  const std::string_view start = base::trim(safe).substr(0, 1);
  std::string cell = start.find_first_of("=+-@") == 0 ? "\"'" : "\"";
  for (const char letter : safe) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

std::string cell_of(const Json& value) {
  if (value.is_number()) return value.dump();
  if (value.is_null()) return {};
  if (value.is_string()) return text_cell(value.get<std::string>());
  Row items;
  for (const auto& item : value.items()) {
    items.push_back(value.is_object() ? item.key() + "=" + item.value().dump()
                                      : item.value().get<std::string>());
  }
  return text_cell(join(items, "; "));
}

}  // namespace

std::string format_kind(const Workload& workload) {
  return fmt::format("{} {}", name_of(workload.state), name_of(workload.operation));
}

std::string format_request_size(std::uint64_t bytes) {
  if (bytes % base::gib == 0) return fmt::format("{} GiB", bytes / base::gib);
  if (bytes % base::mib == 0) return fmt::format("{} MiB", bytes / base::mib);
  return fmt::format("{} KiB", bytes / base::kib);
}

std::vector<std::string> describe_setup(const BenchResults& results) {
  std::vector<std::string> lines;
  for (const Pairing& pairing : results.pairings) {
    lines.push_back(fmt::format("Measured {} between {} and {}", base::format_size(results.bytes),
                                base::quote(pairing.path.native()), pairing.target));
    lines.push_back(base::printable(
        fmt::format("File system {}, drive {}", pairing.file_system, pairing.drive)));
  }
  lines.push_back(fmt::format("Host {} with {}, Headrace " HEADRACE_VERSION ", {}",
                              base::printable(results.host), format_count(results.cpus, "CPU"),
                              results.date));
  return lines;
}

TextTable limits_table(const BenchResults& results) {
  TextTable table{"<>>", {{"Hardware limit", "Throughput", "Noise"}}};
  for (const auto& [name, speed, noise] : results.limits) {
    table.rows.push_back({in_words(name), format_speed(speed), format_noise(noise)});
  }
  return table;
}

TextTable results_table(const BenchResults& results) {
  TextTable table{"<>>>>>>>>>><<",
                  {{"Workload", "Request", "Threads", "Throughput", "Noise", "p50", "p99", "p99.9",
                    "CPU/GB", "Memory", "Of limit", "Limit", "Route"}}};
  for (const WorkloadResult& result : results.workloads) {
    if (!result.measurement) continue;
    const Measurement& measured = *result.measurement;
    const bool is_forced = result.workload.route != Route::automatic;
    Row& row = table.rows.emplace_back(start_row(result.workload));
    row.insert(
        row.end(),
        {format_speed(measured.bytes_per_second), format_noise(measured.noise),
         base::format_time(measured.p50_seconds), base::format_time(measured.p99_seconds),
         base::format_time(measured.p999_seconds), base::format_time(measured.cpu_seconds_per_gb),
         base::format_size(measured.host_memory_bytes),
         fmt::format("{:.0f}%", 100 * result.share_of_limit()), in_words(result.limit.name),
         format_routes(measured.report) + (is_forced ? " (forced)" : "")});
  }
  return table;
}

TextTable comparison_table(const BenchResults& results) {
  TextTable table{"<>>>>>>>>>",
                  {{"Workload", "Request", "Threads", "GDS on", "GDS off", "On/off", "p99 on",
                    "p99 off", "CPU/GB on", "CPU/GB off"}}};
  for (std::size_t i = 0; i + 1 < results.workloads.size(); i += 2) {
    const auto& on = results.workloads[i].measurement;
    const auto& off = results.workloads[i + 1].measurement;
    Row& row = table.rows.emplace_back(start_row(results.workloads[i].workload));
    const auto add = [&](auto format, double Measurement::* figure) {
      for (const auto* side : {&on, &off}) row.push_back(*side ? format(**side.*figure) : "-");
    };
    add(format_speed, &Measurement::bytes_per_second);
    row.push_back(on && off ? fmt::format("{:.2f}", on->bytes_per_second / off->bytes_per_second)
                            : "-");
    add(base::format_time, &Measurement::p99_seconds);
    add(base::format_time, &Measurement::cpu_seconds_per_gb);
  }
  return table;
}

std::vector<std::string> all_notes(const BenchResults& results) {
  std::vector<std::string> notes = results.notes;
  for (const WorkloadResult& result : results.workloads) {
    Row own =
        result.measurement ? result.measurement->report.notes : Row{"skipped: " + result.refusal};
    for (std::string& note : own) note.insert(0, format_kind(result.workload) + ": ");
    add_new_notes(notes, own);
  }
  return notes;
}

void print_tables(const BenchResults& results) {
  for (const std::string& line : describe_setup(results)) fmt::print("{}\n", line);
  print_table(limits_table(results));
  print_table(results_table(results));
  if (results.is_comparison) print_table(comparison_table(results));
  const auto notes = all_notes(results);
  if (!notes.empty()) fmt::print("\n");
  print_notes(notes);
  fmt::print("\n{}\n", describe_bottleneck(results));
}

void print_as_json(const BenchResults& results) {
  Json pairings = Json::array();
  for (const Pairing& pairing : results.pairings) {
    pairings.push_back({{"path", pairing.path.native()},
                        {"target", to_string(pairing.device)},
                        {"file_system", pairing.file_system},
                        {"drive", pairing.drive}});
  }
  Json limits = Json::object();
  for (const auto& [name, speed, noise] : results.limits) {
    limits[name] = {{"bytes_per_second", speed}, {"noise", noise}};
  }
  Json workloads = Json::array();
  for (const WorkloadResult& result : results.workloads) workloads.push_back(record_of(result));
  print_json({{"host", results.host},
              {"date", results.date},
              {"version", HEADRACE_VERSION},
              {"cpus", results.cpus},
              {"bytes", results.bytes},
              {"files", pairings},
              {"ceilings", limits},
              {"workloads", workloads},
              {"notes", results.notes},
              {"bottleneck", describe_bottleneck(results)}});
}

void print_as_csv(const BenchResults& results) {
  constexpr std::string_view heading =
      "paths,targets,operation,state,request_bytes,threads,requested_route,bytes_per_second,noise,"
      "trials,requests,p50_seconds,p99_seconds,p999_seconds,cpu_seconds_per_gb,host_memory_bytes,"
      "limit,share_of_limit,routes,notes,skipped";
  fmt::print("{}\n", heading);
  for (const WorkloadResult& result : results.workloads) {
    Json record = record_of(result);
    for (const Pairing& pairing : results.pairings) {
      record["paths"].push_back(pairing.path.native());
      record["targets"].push_back(to_string(pairing.device));
    }
    Row cells;
    for (const auto column : base::split(heading, ','))
      cells.push_back(cell_of(record[std::string{column}]));
    fmt::print("{}\n", join(cells, ","));
  }
  for (const std::string& note : results.notes) {
    fmt::print(stderr, "headrace: {}\n", base::printable(note));
  }
}

}  // namespace headrace::cli::bench
