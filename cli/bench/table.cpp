#include <algorithm>

#include <fmt/core.h>

#include "base/text.hpp"
#include "bench/results.hpp"
#include "output.hpp"

namespace headrace::cli {
namespace {

using bench::Measurement;
using bench::Result;
using Row = std::vector<std::string>;

std::string in_words(std::string name) {
  std::ranges::replace(name, '-', ' ');
  return name;
}

std::string format_noise(double noise) { return fmt::format("{:.1f}%", 100 * noise); }

Row start_row(const bench::Workload& workload) {
  return {format_kind(workload), format_request_size(workload.request_size),
          std::to_string(workload.threads)};
}

void print_table(const TextTable& table) {
  std::vector<std::size_t> widths(table.is_numeric.size());
  for (const Row& row : table.rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  fmt::print("\n");
  for (const Row& row : table.rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += table.is_numeric[i] ? fmt::format("{:>{}}  ", row[i], widths[i])
                                  : fmt::format("{:<{}}  ", row[i], widths[i]);
    }
    fmt::print("{}\n", base::trim(line));
  }
}

}  // namespace

std::string format_kind(const bench::Workload& workload) {
  return fmt::format("{} {}", name_of(workload.state), name_of(workload.operation));
}

std::string format_request_size(std::uint64_t bytes) {
  if (bytes % base::gib == 0) return fmt::format("{} GiB", bytes / base::gib);
  if (bytes % base::mib == 0) return fmt::format("{} MiB", bytes / base::mib);
  return fmt::format("{} KiB", bytes / base::kib);
}

std::string format_duration(double seconds) {
  const auto with_unit = [](double value, const char* unit) {
    return fmt::format("{:.{}f} {}", value, value < 9.995 ? 2 : value < 99.95 ? 1 : 0, unit);
  };
  if (seconds < 999.5e-6) return with_unit(seconds * 1e6, "us");
  return seconds < 999.5e-3 ? with_unit(seconds * 1e3, "ms") : with_unit(seconds, "s");
}

std::vector<std::string> describe_pairings(const BenchResults& results) {
  std::vector<std::string> lines;
  for (std::size_t i = 0; i < results.pairings.size(); ++i) {
    lines.push_back(fmt::format("{} between {} and {}", base::format_size(results.survey.bytes),
                                base::quote(results.pairings[i].path.native()),
                                results.targets[i]));
  }
  return lines;
}

TextTable ceilings_table(const bench::Survey& survey) {
  TextTable table{{{"Ceiling", "Speed", "Noise"}}, {false, true, true}};
  for (const auto& [name, speed, noise] : survey.ceilings) {
    table.rows.push_back({in_words(name), format_speed(speed), format_noise(noise)});
  }
  return table;
}

TextTable results_table(const bench::Survey& survey) {
  TextTable table{
      {{"Workload", "Request", "Threads", "Speed", "Noise", "p50", "p99", "p99.9", "CPU/GB",
        "Memory", "Share", "Limit", "Route"}},
      {false, true, true, true, true, true, true, true, true, true, true, false, false}};
  for (const Result& result : survey.results) {
    if (!result.measurement) continue;
    const Measurement& measured = *result.measurement;
    const bool is_forced = result.workload.route != Route::automatic;
    Row& row = table.rows.emplace_back(start_row(result.workload));
    row.insert(
        row.end(),
        {format_speed(measured.bytes_per_second), format_noise(measured.noise),
         format_duration(measured.p50_seconds), format_duration(measured.p99_seconds),
         format_duration(measured.p999_seconds), format_duration(measured.cpu_seconds_per_gb),
         base::format_size(measured.host_memory_bytes),
         fmt::format("{:.0f}%", 100 * result.share_of_limit()), in_words(result.limit.name),
         format_routes(measured.report) + (is_forced ? " (forced)" : "")});
  }
  return table;
}

TextTable comparison_table(const bench::Survey& survey) {
  TextTable table{{{"Workload", "Request", "Threads", "GDS on", "GDS off", "On/off", "p99 on",
                    "p99 off", "CPU/GB on", "CPU/GB off"}},
                  {false, true, true, true, true, true, true, true, true, true}};
  for (std::size_t i = 0; i + 1 < survey.results.size(); i += 2) {
    const auto& on = survey.results[i].measurement;
    const auto& off = survey.results[i + 1].measurement;
    Row& row = table.rows.emplace_back(start_row(survey.results[i].workload));
    const auto add = [&](auto format, double Measurement::* figure) {
      for (const auto* side : {&on, &off}) row.push_back(*side ? format(**side.*figure) : "-");
    };
    add(format_speed, &Measurement::bytes_per_second);
    row.push_back(on && off ? fmt::format("{:.2f}", on->bytes_per_second / off->bytes_per_second)
                            : "-");
    add(format_duration, &Measurement::p99_seconds);
    add(format_duration, &Measurement::cpu_seconds_per_gb);
  }
  return table;
}

std::vector<std::string> all_notes(const bench::Survey& survey) {
  std::vector<std::string> notes = survey.notes;
  for (const Result& result : survey.results) {
    for (const std::string& text : result.measurement
                                       ? result.measurement->report.notes
                                       : Row{fmt::format("skipped: {}", result.refusal)}) {
      std::string note = fmt::format("{}: {}", format_kind(result.workload), text);
      if (std::ranges::count(notes, note) == 0) notes.push_back(std::move(note));
    }
  }
  return notes;
}

void print_bench_table(const BenchResults& results) {
  for (const std::string& line : describe_pairings(results)) fmt::print("Measured {}\n", line);
  print_table(ceilings_table(results.survey));
  print_table(results_table(results.survey));
  if (results.is_comparison) print_table(comparison_table(results.survey));
  const auto notes = all_notes(results.survey);
  if (!notes.empty()) fmt::print("\n");
  print_notes(notes);
}

}  // namespace headrace::cli
