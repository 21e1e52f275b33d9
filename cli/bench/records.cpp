// JSON and CSV, which share their fields.

#include <array>
#include <cstdio>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "bench/results.hpp"
#include "output.hpp"

namespace headrace::cli {
namespace {

Json record_of(const bench::Result& result) {
  const bench::Workload& workload = result.workload;
  Json record{{"operation", name_of(workload.operation)},
              {"state", name_of(workload.state)},
              {"request_bytes", workload.request_size},
              {"threads", workload.threads},
              {"requested_route", to_string(workload.route)}};
  if (!result.measurement) {
    record["skipped"] = result.refusal;
    return record;
  }
  const bench::Measurement& measured = *result.measurement;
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
  std::string list;
  for (const auto& item : value.items()) {
    if (!list.empty()) list += "; ";
    list += value.is_object() ? item.key() + "=" + item.value().dump()
                              : item.value().get<std::string>();
  }
  return text_cell(list);
}

}  // namespace

void print_bench_json(const BenchResults& results) {
  Json pairings = Json::array();
  for (const auto& [path, device] : results.pairings) {
    pairings.push_back({{"path", path.native()}, {"target", to_string(device)}});
  }
  Json ceilings = Json::object();
  for (const auto& [name, speed, noise] : results.survey.ceilings) {
    ceilings[name] = {{"bytes_per_second", speed}, {"noise", noise}};
  }
  Json workloads = Json::array();
  for (const bench::Result& result : results.survey.results) workloads.push_back(record_of(result));
  print_json({{"bytes", results.survey.bytes},
              {"files", pairings},
              {"ceilings", ceilings},
              {"workloads", workloads},
              {"notes", results.survey.notes}});
}

void print_bench_csv(const BenchResults& results) {
  constexpr std::array columns{"paths",
                               "targets",
                               "operation",
                               "state",
                               "request_bytes",
                               "threads",
                               "requested_route",
                               "bytes_per_second",
                               "noise",
                               "trials",
                               "requests",
                               "p50_seconds",
                               "p99_seconds",
                               "p999_seconds",
                               "cpu_seconds_per_gb",
                               "host_memory_bytes",
                               "limit",
                               "share_of_limit",
                               "routes",
                               "notes",
                               "skipped"};
  const auto print_row = [&](const auto& cell_in) {
    std::string line;
    for (const char* column : columns) line += cell_in(column) + ",";
    line.pop_back();
    fmt::print("{}\n", line);
  };
  print_row([](const char* column) { return std::string{column}; });
  for (const bench::Result& result : results.survey.results) {
    Json record = record_of(result);
    for (const auto& [path, device] : results.pairings) {
      record["paths"].push_back(path.native());
      record["targets"].push_back(to_string(device));
    }
    print_row([&](const char* column) { return cell_of(record[column]); });
  }
  for (const std::string& note : results.survey.notes) {
    fmt::print(stderr, "headrace: {}\n", base::printable(note));
  }
}

}  // namespace headrace::cli
