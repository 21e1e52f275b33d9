#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Plots as markup for `bench`'s page. They need no script, and take their colours from its style.
namespace headrace::cli {

/// `text` as it must be written in an element or a quoted attribute.
[[nodiscard]] std::string escape_html(std::string_view text);

using FormatValue = std::string (*)(double);

struct Bar {
  std::string label;
  double value;
  std::optional<double> mark{};  ///< Drawn as a tick on the bar's row.
};

[[nodiscard]] std::string plot_bars(std::span<const Bar> bars, FormatValue format);

struct Spread {
  std::string label;
  std::vector<double> seconds;  ///< Ascending, and at least one.
};

/// A dot for each duration, on a logarithmic scale.
[[nodiscard]] std::string plot_spreads(std::span<const Spread> spreads);

struct Line {
  std::string label;
  std::vector<std::optional<double>> values;  ///< One for each tick.
};

[[nodiscard]] std::string plot_lines(std::span<const Line> lines,
                                     std::span<const std::string> ticks, FormatValue format);

}  // namespace headrace::cli
