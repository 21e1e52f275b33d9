#pragma once

#include <string>
#include <vector>

#include "bench/benchmark.hpp"
#include "output.hpp"

// The forms in which `bench` prints its results.
namespace headrace::cli::bench {

void print_tables(const BenchResults& results);
void print_as_json(const BenchResults& results);
void print_as_csv(const BenchResults& results);
void print_as_html(const BenchResults& results);

// What the terminal and the page both show.
[[nodiscard]] std::vector<std::string> describe_setup(const BenchResults& results);
[[nodiscard]] TextTable limits_table(const BenchResults& results);
[[nodiscard]] TextTable results_table(const BenchResults& results);
[[nodiscard]] TextTable comparison_table(const BenchResults& results);

/// The general notes, and each note or reason for skipping a workload once.
[[nodiscard]] std::vector<std::string> all_notes(const BenchResults& results);

/// "cold read".
[[nodiscard]] std::string format_kind(const Workload& workload);

/// "4 KiB", "16 MiB".
[[nodiscard]] std::string format_request_size(std::uint64_t bytes);

}  // namespace headrace::cli::bench
