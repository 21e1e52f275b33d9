#include <algorithm>
#include <map>
#include <set>

#include <fmt/core.h>

#include "bench/plots.hpp"
#include "bench/results.hpp"
#include "output.hpp"

namespace headrace::cli {
namespace {

using bench::Result;
using bench::Workload;

constexpr const char* head = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>headrace bench</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em; }
h2 { margin: 1.6em 0 .2em; }
h3 { margin: 1em 0 .2em; font-size: 1em; }
p { margin: .2em 0 .6em; }
li { overflow-wrap: anywhere; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: .3em .55em; border-bottom: 1px solid #8884; text-align: left; white-space: nowrap; }
.number { text-align: right; }
svg { display: block; width: 100%; min-width: 720px; font-size: 12px; }
text, rect, circle { fill: currentColor; }
polyline { fill: none; stroke: currentColor; stroke-width: 2; }
.grid { stroke: #8884; }
.span { stroke: #888; stroke-width: 2; }
.mark { stroke: currentColor; stroke-width: 2; }
.c0 { color: #2b7bba; } .c1 { color: #e69f00; } .c2 { color: #d1495b; } .c3 { color: #009e73; }
.c4 { color: #9467bd; } .c5 { color: #56b4e9; } .c6 { color: #a0714f; } .c7 { color: #8a8a8a; }
</style>
<h1>headrace bench</h1>
)";

/// `caption` is markup.
void print_section(const char* title, const char* caption, const std::string& content) {
  if (content.empty()) return;
  fmt::print("<section>\n<h2>{}</h2>\n<p>{}</p>\n<div class='wide'>\n{}</div>\n</section>\n", title,
             caption, content);
}

std::string list_of(const std::vector<std::string>& items) {
  std::string markup;
  for (const std::string& item : items) markup += fmt::format("<li>{}</li>\n", escape_html(item));
  return items.empty() ? markup : "<ul>\n" + markup + "</ul>\n";
}

std::string table_of(const TextTable& table) {
  std::string markup = "<table>\n";
  for (const auto& row : table.rows) {
    markup += "<tr>";
    for (std::size_t i = 0; i < row.size(); ++i) {
      markup += fmt::format("<{0}{1}>{2}</{0}>", &row == &table.rows.front() ? "th" : "td",
                            table.is_numeric[i] ? " class='number'" : "", escape_html(row[i]));
    }
    markup += "</tr>\n";
  }
  return markup + "</table>\n";
}

std::string format_threads(std::uint64_t threads) { return format_count(threads, "thread"); }

std::string route_suffix(const Workload& workload) {
  return workload.route == Route::automatic ? "" : fmt::format(", {}", to_string(workload.route));
}

std::string label_of(const Workload& workload) {
  return fmt::format("{}, {}, {}{}", format_kind(workload),
                     format_request_size(workload.request_size), format_threads(workload.threads),
                     route_suffix(workload));
}

/// One of the two numbers that a sweep varies.
struct Axis {
  std::uint64_t (*value_of)(const Workload&);
  std::string (*format)(std::uint64_t);
};

constexpr Axis by_size{[](const Workload& workload) { return workload.request_size; },
                       format_request_size};
constexpr Axis by_threads{[](const Workload& workload) { return std::uint64_t{workload.threads}; },
                          format_threads};

/// Speed along one axis, with a line for each value of the other and each route. Empty unless the
/// results, which are of one kind, differ along it.
std::string plot_sweep(const std::vector<const Result*>& results, Axis along, Axis other) {
  std::set<std::uint64_t> steps;
  for (const Result* result : results) steps.insert(along.value_of(result->workload));
  if (steps.size() < 2) return {};
  std::vector<Line> lines;
  for (const Result* result : results) {
    const Workload& workload = result->workload;
    const std::string label = other.format(other.value_of(workload)) + route_suffix(workload);
    auto line = std::ranges::find(lines, label, &Line::label);
    if (line == lines.end())
      line = lines.insert(line, {label, decltype(Line::values)(steps.size())});
    const auto step = std::distance(steps.begin(), steps.find(along.value_of(workload)));
    line->values[static_cast<std::size_t>(step)] = result->measurement->bytes_per_second;
  }
  std::vector<std::string> ticks;
  for (const std::uint64_t step : steps) ticks.push_back(along.format(step));
  return fmt::format("<h3>{}</h3>\n{}", format_kind(results.front()->workload),
                     plot_lines(lines, ticks, format_speed));
}

std::string plot_sweeps(const bench::Survey& survey, Axis along, Axis other) {
  std::map<std::pair<bench::Operation, bench::State>, std::vector<const Result*>> kinds;
  for (const Result& result : survey.results) {
    if (result.measurement)
      kinds[{result.workload.operation, result.workload.state}].push_back(&result);
  }
  std::string markup;
  for (const auto& [kind, results] : kinds) markup += plot_sweep(results, along, other);
  return markup;
}

}  // namespace

void print_bench_page(const BenchResults& results) {
  const bench::Survey& survey = results.survey;
  std::vector<Bar> speeds;
  std::vector<Spread> latencies;
  std::vector<Bar> costs;
  for (const Result& result : survey.results) {
    if (!result.measurement) continue;
    const bench::Measurement& measured = *result.measurement;
    const std::string label = label_of(result.workload);
    speeds.push_back({label, measured.bytes_per_second, result.limit.bytes_per_second});
    latencies.push_back(
        {label, {measured.p50_seconds, measured.p99_seconds, measured.p999_seconds}});
    costs.push_back({label, measured.cpu_seconds_per_gb});
  }
  fmt::print("{}{}", head, list_of(describe_pairings(results)));
  if (results.is_comparison) {
    print_section("GPUDirect Storage on and off", "Off is the route staged.",
                  table_of(comparison_table(survey)));
  }
  print_section("Speed", "The median of the trials. A tick marks the lowest ceiling on the way.",
                plot_bars(speeds, format_speed));
  print_section("Speed by request size", "", plot_sweeps(survey, by_size, by_threads));
  print_section("Speed by threads", "", plot_sweeps(survey, by_threads, by_size));
  print_section("Latency",
                "Of one request: <b class='c0'>p50</b>, <b class='c1'>p99</b> and "
                "<b class='c2'>p99.9</b>.",
                plot_spreads(latencies));
  print_section("CPU time per GB", "In user code and in the kernel.",
                plot_bars(costs, format_duration));
  print_section("Ceilings", "What each link carries with nothing else in the way.",
                table_of(ceilings_table(survey)));
  print_section("All figures", "Noise is the trials' standard deviation, as a share of their mean.",
                table_of(results_table(survey)));
  print_section("Notes", "", list_of(all_notes(survey)));
  fmt::print("</html>\n");
}

}  // namespace headrace::cli
