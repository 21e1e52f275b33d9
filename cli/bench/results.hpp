#pragma once

#include <string>
#include <vector>

#include "bench/survey.hpp"

// The forms in which `bench` prints its results.
namespace headrace::cli {

struct BenchResults {
  std::vector<bench::Pairing> pairings{};
  std::vector<std::string> targets{};  ///< For each pairing, its device in words.
  bench::Survey survey{};
  bool is_comparison = false;  ///< The results come in pairs: GDS on, then off.
};

void print_bench_table(const BenchResults& results);
void print_bench_json(const BenchResults& results);
void print_bench_csv(const BenchResults& results);
void print_bench_page(const BenchResults& results);

/// Rows of text, the first of which is the heading.
struct TextTable {
  std::vector<std::vector<std::string>> rows;
  std::vector<bool> is_numeric;  ///< For each column.
};

// What the terminal and the page both show.
[[nodiscard]] std::vector<std::string> describe_pairings(const BenchResults& results);
[[nodiscard]] TextTable ceilings_table(const bench::Survey& survey);
[[nodiscard]] TextTable results_table(const bench::Survey& survey);
[[nodiscard]] TextTable comparison_table(const bench::Survey& survey);

/// The survey's notes, and each of the workloads' notes and refusals once.
[[nodiscard]] std::vector<std::string> all_notes(const bench::Survey& survey);

/// "cold read".
[[nodiscard]] std::string format_kind(const bench::Workload& workload);

/// "4 KiB", "16 MiB".
[[nodiscard]] std::string format_request_size(std::uint64_t bytes);

/// "85.0 us", "1.25 ms".
[[nodiscard]] std::string format_duration(double seconds);

}  // namespace headrace::cli
