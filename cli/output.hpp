#pragma once

#include <exception>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include <headrace/report.hpp>
#include <headrace/transfer.hpp>

namespace headrace::cli {

using Json = nlohmann::ordered_json;

/// Rows of text, the first of which is the heading.
struct TextTable {
  std::string_view alignments;  ///< For each column, '<' for left or '>' for right.
  std::vector<std::vector<std::string>> rows;

  /// The rows in aligned columns, `gap` spaces apart.
  [[nodiscard]] std::vector<std::string> lines(std::size_t gap) const;
};

[[nodiscard]] std::string join(std::span<const std::string> parts, std::string_view separator);

/// Adds those of `more` that `notes` does not have yet.
void add_new_notes(std::vector<std::string>& notes, std::span<const std::string> more);

/// Prints the one JSON document of a run.
void print_json(const Json& document);

/// Prints the error for people, and with `as_json` on standard output too.
void print_error(const std::exception& error, bool as_json);

void print_notes(std::span<const std::string> notes);

/// "1 tensor", "2 tensors".
[[nodiscard]] std::string format_count(std::uint64_t count, std::string_view noun);

/// "52.1 GB/s".
[[nodiscard]] std::string format_speed(double bytes_per_second);

/// The plain size divided by the stored one, and 1 if both are 0.
[[nodiscard]] double compression_ratio(std::uint64_t stored_bytes, std::uint64_t plain_bytes);

/// "1.08 GB, a ratio of 1.49".
[[nodiscard]] std::string format_compressed(std::uint64_t stored_bytes, std::uint64_t plain_bytes);

/// "staged" for one route; "pinned 75%, staged 25%" for several.
[[nodiscard]] std::string format_routes(const Report& report);

/// A whole percentage that is 0 or 100 only if it is so exactly.
[[nodiscard]] std::string format_share(std::uint64_t part, std::uint64_t whole);

/// Prints the warning, if there is one, to standard error.
void warn(const std::optional<std::string>& warning);

/// One line on standard error that is redrawn in place, and gone at the end. Only on a terminal.
class StatusLine {
 public:
  StatusLine();
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;
  ~StatusLine();

  void show(std::string_view text);
  void show(Progress progress, double seconds);

 private:
  bool is_terminal_;
  bool is_shown_ = false;
};

}  // namespace headrace::cli
