// The results as one HTML page.

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/core.h>

#include "base/clock.hpp"
#include "bench/print.hpp"
#include "output.hpp"

namespace headrace::cli::bench {
namespace {

// The plots are SVG. They need no script, and take their colours from the page's style.

using Results = std::vector<const WorkloadResult*>;  // Each has a measurement.

struct Line {
  std::string label;
  std::vector<std::optional<double>> values;  ///< One for each tick.
};

constexpr double plot_width = 960;
constexpr double label_width = 290;  // Left of a plot of rows.
constexpr double row_width = 570;
constexpr double row_height = 24;
constexpr std::size_t colours = 8;

/// `text` as it must be written in an element or a quoted attribute.
std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (std::string_view{"&<>\"'"}.find(letter) == std::string_view::npos) {
      escaped += letter;
    } else {
      escaped += fmt::format("&#{};", int{letter});
    }
  }
  return escaped;
}

std::string svg(double height, const std::string& content) {
  return fmt::format("<svg viewBox='0 0 {} {}' role='img'>\n{}</svg>\n", plot_width, height,
                     content);
}

std::string svg_text(double x, double y, const char* anchor, std::string_view label) {
  return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}'>{}</text>\n", x, y + 4, anchor,
                     escape_html(label));
}

std::string svg_line(const char* style, double x1, double y1, double x2, double y2) {
  return fmt::format("<line class='{}' x1='{:.1f}' y1='{:.1f}' x2='{:.1f}' y2='{:.1f}'/>\n", style,
                     x1, y1, x2, y2);
}

std::string svg_dot(std::size_t colour, double x, double y, std::string_view title) {
  return fmt::format(
      "<circle class='c{}' cx='{:.1f}' cy='{:.1f}' r='4'><title>{}</title></circle>\n",
      colour % colours, x, y, escape_html(title));
}

double row_middle(std::size_t row) { return (static_cast<double>(row) + 0.5) * row_height; }

/// The least of 1, 2 or 5 times a power of ten that is not below `value`.
double round_up(double value) {
  const double power = std::pow(10, std::floor(std::log10(value)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= value) return factor * power;
  }
  return 10 * power;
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

/// A bar for one figure of each result. Throughput also gets a tick at its hardware limit.
std::string plot_bars(const Results& results, double Measurement::* figure) {
  const bool is_speed = figure == &Measurement::bytes_per_second;
  double most = 1e-12;
  for (const WorkloadResult* result : results) {
    most = std::max(
        {most, *result->measurement.*figure, is_speed ? result->limit.bytes_per_second : 0});
  }
  std::string content;
  for (std::size_t row = 0; row < results.size(); ++row) {
    const double value = *results[row]->measurement.*figure;
    const double y = row_middle(row);
    content += svg_text(label_width - 10, y, "end", label_of(results[row]->workload));
    content += svg_line("grid", label_width, y, label_width + row_width, y);
    content += fmt::format("<rect class='c0' x='{}' y='{}' width='{:.2f}' height='14'/>\n",
                           label_width, y - 7, row_width * value / most);
    if (is_speed) {
      const double x = label_width + (row_width * results[row]->limit.bytes_per_second / most);
      content += svg_line("mark", x, y - 10, x, y + 10);
    }
    content += svg_text(plot_width - 4, y, "end",
                        is_speed ? format_speed(value) : base::format_time(value));
  }
  return svg(static_cast<double>(results.size()) * row_height, content);
}

/// A dot for each percentile, on a logarithmic scale.
std::string plot_latencies(const Results& results) {
  const auto decade = [](double seconds) { return std::log10(std::max(seconds, 1e-9)); };
  int first = 9;
  int last = -9;
  for (const WorkloadResult* result : results) {
    first = std::min(first, static_cast<int>(std::floor(decade(result->measurement->p50_seconds))));
    last =
        std::max(last, static_cast<int>(std::floor(decade(result->measurement->p999_seconds))) + 1);
  }
  const auto x_of = [&](double seconds) {
    return label_width + (row_width * (decade(seconds) - first) / (last - first));
  };
  const double bottom = static_cast<double>(results.size()) * row_height;
  std::string content;
  for (int power = first; power <= last; ++power) {
    const double seconds = std::pow(10, power);
    content += svg_line("grid", x_of(seconds), 0, x_of(seconds), bottom);
    content +=
        svg_text(x_of(seconds), row_middle(results.size()), "middle", base::format_time(seconds));
  }
  for (std::size_t row = 0; row < results.size(); ++row) {
    const Measurement& measured = *results[row]->measurement;
    const std::array seconds{measured.p50_seconds, measured.p99_seconds, measured.p999_seconds};
    const double y = row_middle(row);
    content += svg_text(label_width - 10, y, "end", label_of(results[row]->workload));
    content += svg_line("span", x_of(seconds.front()), y, x_of(seconds.back()), y);
    for (std::size_t i = seconds.size(); i-- > 0;) {
      content += svg_dot(i, x_of(seconds[i]), y, base::format_time(seconds[i]));
    }
  }
  return svg(bottom + row_height, content);
}

std::string plot_lines(std::span<const Line> lines, std::span<const std::string> ticks) {
  constexpr double left = 90;
  constexpr double right = 660;
  constexpr double top = 12;
  constexpr double bottom = 230;
  double most = 1;
  for (const Line& each : lines) {
    for (const auto& value : each.values) most = std::max(most, value.value_or(0));
  }
  const double step = round_up(most / 5);
  const int steps = static_cast<int>(std::ceil(most / step));
  const auto y_of = [&](double value) {
    return bottom - ((bottom - top) * value / (steps * step));
  };
  const auto x_of = [&](std::size_t tick) {
    return left +
           ((right - left) * (static_cast<double>(tick) + 0.5) / static_cast<double>(ticks.size()));
  };
  std::string content;
  for (int i = 0; i <= steps; ++i) {
    content += svg_line("grid", left, y_of(i * step), right, y_of(i * step));
    content += svg_text(left - 8, y_of(i * step), "end", format_speed(i * step));
  }
  for (std::size_t tick = 0; tick < ticks.size(); tick += (ticks.size() / 10) + 1) {
    content += svg_text(x_of(tick), bottom + 16, "middle", ticks[tick]);
  }
  for (std::size_t i = 0; i < lines.size(); ++i) {
    std::string points;
    for (std::size_t tick = 0; tick < ticks.size(); ++tick) {
      const auto& value = lines[i].values[tick];
      if (!value) continue;
      points += fmt::format("{:.1f},{:.1f} ", x_of(tick), y_of(*value));
      content += svg_dot(i, x_of(tick), y_of(*value), lines[i].label + ": " + format_speed(*value));
    }
    content += fmt::format("<polyline class='c{}' points='{}'/>\n", i % colours, points);
    content += svg_dot(i, right + 24, row_middle(i), lines[i].label);
    content += svg_text(right + 36, row_middle(i), "start", lines[i].label);
  }
  return svg(std::max(bottom + 30, row_middle(lines.size())), content);
}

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
      markup +=
          fmt::format("<{0}{1}>{2}</{0}>", &row == &table.rows.front() ? "th" : "td",
                      table.alignments[i] == '>' ? " class='number'" : "", escape_html(row[i]));
    }
    markup += "</tr>\n";
  }
  return markup + "</table>\n";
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
std::string plot_sweep(const Results& results, Axis along, Axis other) {
  std::set<std::uint64_t> steps;
  for (const WorkloadResult* result : results) steps.insert(along.value_of(result->workload));
  if (steps.size() < 2) return {};
  std::vector<Line> lines;
  for (const WorkloadResult* result : results) {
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
                     plot_lines(lines, ticks));
}

std::string plot_sweeps(const Results& results, Axis along, Axis other) {
  std::map<std::pair<Operation, CacheState>, Results> kinds;
  for (const WorkloadResult* result : results) {
    kinds[{result->workload.operation, result->workload.state}].push_back(result);
  }
  std::string markup;
  for (const auto& [kind, alike] : kinds) markup += plot_sweep(alike, along, other);
  return markup;
}

}  // namespace

void print_as_html(const BenchResults& results) {
  Results measured;
  for (const WorkloadResult& result : results.workloads) {
    if (result.measurement) measured.push_back(&result);
  }
  fmt::print("{}{}", head, list_of(describe_setup(results)));
  if (results.is_comparison) {
    print_section("GPUDirect Storage on and off",
                  "Without GDS, the data is copied through host memory (the route staged).",
                  table_of(comparison_table(results)));
  }
  print_section("Throughput", "The median of the trials. A tick marks the hardware limit.",
                plot_bars(measured, &Measurement::bytes_per_second));
  print_section("Throughput by request size", "", plot_sweeps(measured, by_size, by_threads));
  print_section("Throughput by threads", "", plot_sweeps(measured, by_threads, by_size));
  print_section("Latency",
                "The time that one request takes: <b class='c0'>p50</b>, <b class='c1'>p99</b> and "
                "<b class='c2'>p99.9</b>.",
                plot_latencies(measured));
  print_section("CPU time per GB", "In user code and in the kernel.",
                plot_bars(measured, &Measurement::cpu_seconds_per_gb));
  print_section("Hardware limits", "Each is measured alone, with plain calls and without Headrace.",
                table_of(limits_table(results)));
  print_section("All figures", "Noise is the trials' standard deviation, as a share of their mean.",
                table_of(results_table(results)));
  print_section("Notes", "", list_of(all_notes(results)));
  fmt::print("<h2>Bottleneck</h2>\n<p>{}</p>\n</html>\n",
             escape_html(describe_bottleneck(results)));
}

}  // namespace headrace::cli::bench
