#include "bench/plots.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "bench/results.hpp"

namespace headrace::cli {
namespace {

constexpr double plot_width = 960;
constexpr double label_width = 290;  // Left of a plot of rows.
constexpr double row_width = 570;
constexpr double row_height = 24;
constexpr std::size_t colours = 8;

std::string svg(double height, const std::string& content) {
  return fmt::format("<svg viewBox='0 0 {} {}' role='img'>\n{}</svg>\n", plot_width, height,
                     content);
}

std::string text(double x, double y, const char* anchor, std::string_view words) {
  return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}'>{}</text>\n", x, y + 4, anchor,
                     escape_html(words));
}

std::string line(const char* style, double x1, double y1, double x2, double y2) {
  return fmt::format("<line class='{}' x1='{:.1f}' y1='{:.1f}' x2='{:.1f}' y2='{:.1f}'/>\n", style,
                     x1, y1, x2, y2);
}

std::string dot(std::size_t colour, double x, double y, std::string_view title) {
  return fmt::format(
      "<circle class='c{}' cx='{:.1f}' cy='{:.1f}' r='4'><title>{}</title></circle>\n",
      colour % colours, x, y, escape_html(title));
}

double middle_of(std::size_t row) { return (static_cast<double>(row) + 0.5) * row_height; }

/// The least of 1, 2 or 5 times a power of ten that is not below `value`.
double round_up(double value) {
  const double power = std::pow(10, std::floor(std::log10(value)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= value) return factor * power;
  }
  return 10 * power;
}

}  // namespace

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

std::string plot_bars(std::span<const Bar> bars, FormatValue format) {
  double most = 1e-12;
  for (const Bar& bar : bars) most = std::max({most, bar.value, bar.mark.value_or(0)});
  std::string content;
  for (std::size_t row = 0; row < bars.size(); ++row) {
    const auto& [label, value, mark] = bars[row];
    const double y = middle_of(row);
    content += text(label_width - 10, y, "end", label);
    content += line("grid", label_width, y, label_width + row_width, y);
    content += fmt::format("<rect class='c0' x='{}' y='{}' width='{:.2f}' height='14'/>\n",
                           label_width, y - 7, row_width * value / most);
    if (mark) {
      const double x = label_width + (row_width * *mark / most);
      content += line("mark", x, y - 10, x, y + 10);
    }
    content += text(plot_width - 4, y, "end", format(value));
  }
  return svg(static_cast<double>(bars.size()) * row_height, content);
}

std::string plot_spreads(std::span<const Spread> spreads) {
  const auto decade = [](double seconds) { return std::log10(std::max(seconds, 1e-9)); };
  int first = 9;
  int last = -9;
  for (const Spread& spread : spreads) {
    first = std::min(first, static_cast<int>(std::floor(decade(spread.seconds.front()))));
    last = std::max(last, static_cast<int>(std::floor(decade(spread.seconds.back()))) + 1);
  }
  const auto x_of = [&](double seconds) {
    return label_width + (row_width * (decade(seconds) - first) / (last - first));
  };
  const double bottom = static_cast<double>(spreads.size()) * row_height;
  std::string content;
  for (int power = first; power <= last; ++power) {
    const double seconds = std::pow(10, power);
    content += line("grid", x_of(seconds), 0, x_of(seconds), bottom);
    content += text(x_of(seconds), middle_of(spreads.size()), "middle", format_duration(seconds));
  }
  for (std::size_t row = 0; row < spreads.size(); ++row) {
    const auto& [label, seconds] = spreads[row];
    const double y = middle_of(row);
    content += text(label_width - 10, y, "end", label);
    content += line("span", x_of(seconds.front()), y, x_of(seconds.back()), y);
    for (std::size_t i = seconds.size(); i-- > 0;) {
      content += dot(i, x_of(seconds[i]), y, format_duration(seconds[i]));
    }
  }
  return svg(bottom + row_height, content);
}

std::string plot_lines(std::span<const Line> lines, std::span<const std::string> ticks,
                       FormatValue format) {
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
    content += line("grid", left, y_of(i * step), right, y_of(i * step));
    content += text(left - 8, y_of(i * step), "end", format(i * step));
  }
  for (std::size_t tick = 0; tick < ticks.size(); tick += (ticks.size() / 10) + 1) {
    content += text(x_of(tick), bottom + 16, "middle", ticks[tick]);
  }
  for (std::size_t i = 0; i < lines.size(); ++i) {
    std::string points;
    for (std::size_t tick = 0; tick < ticks.size(); ++tick) {
      const auto& value = lines[i].values[tick];
      if (!value) continue;
      points += fmt::format("{:.1f},{:.1f} ", x_of(tick), y_of(*value));
      content += dot(i, x_of(tick), y_of(*value), lines[i].label + ": " + format(*value));
    }
    content += fmt::format("<polyline class='c{}' points='{}'/>\n", i % colours, points);
    content += dot(i, right + 24, middle_of(i), lines[i].label);
    content += text(right + 36, middle_of(i), "start", lines[i].label);
  }
  return svg(std::max(bottom + 30, middle_of(lines.size())), content);
}

}  // namespace headrace::cli
