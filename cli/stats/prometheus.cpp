#include <vector>

#include <fmt/core.h>

#include "base/text.hpp"
#include "stats/counters.hpp"
#include "transfer/request/request.hpp"

namespace headrace::cli::stats {
namespace {

struct Series {
  std::string labels;
  const CounterRow* row;
};

struct HistogramFamily {
  const char* name;
  const char* help;
  Histogram CounterRow::* buckets;
  std::uint64_t CounterRow::* sum;
  double per_unit;  ///< How many of the row's units make one of the metric's.
  // Buckets beyond these are folded in, since each one is a series that a server must store.
  std::size_t first_bucket;
  std::size_t last_bucket;
};

constexpr HistogramFamily sizes{.name = "headrace_operation_size_bytes",
                                .help = "The size of each I/O operation.",
                                .buckets = &CounterRow::size_bytes,
                                .sum = &CounterRow::bytes,
                                .per_unit = 1,
                                .first_bucket = 9,
                                .last_bucket = 26};
constexpr HistogramFamily latencies{.name = "headrace_operation_duration_seconds",
                                    .help = "The time that each I/O operation took.",
                                    .buckets = &CounterRow::latency_nanoseconds,
                                    .sum = &CounterRow::nanoseconds,
                                    .per_unit = 1e9,
                                    .first_bucket = 10,
                                    .last_bucket = 33};

/// Valid UTF-8 on one line, whatever `text` is.
std::string label_value(std::string_view text) {
  std::string value = "\"";
  for (const char letter : base::printable(text)) {
    if (letter == '\\' || letter == '"') value += '\\';
    value += letter;
  }
  return value + '"';
}

std::string labels_of(const Process& process, const CounterRow& row) {
  return fmt::format(R"(pid="{}",process={},device="{}",pci_address={},route="{}",direction="{}")",
                     process.id, label_value(process.name), to_string(row.device),
                     label_value(row.pci_address), to_string(row.route),
                     transfer::verb(row.direction));
}

std::string heading(std::string_view name, std::string_view type, std::string_view help) {
  return fmt::format("# HELP {0} {2}\n# TYPE {0} {1}\n", name, type, help);
}

std::string counter(std::string_view name, std::string_view help,
                    std::uint64_t CounterRow::* number, std::span<const Series> all) {
  std::string text = heading(name, "counter", help);
  for (const auto& [labels, row] : all) {
    text += fmt::format("{}{{{}}} {}\n", name, labels, row->*number);
  }
  return text;
}

std::string histogram(const HistogramFamily& family, std::span<const Series> all) {
  const auto in_units = [&](std::uint64_t value) {
    return static_cast<double>(value) / family.per_unit;
  };
  std::string text = heading(family.name, "histogram", family.help);
  for (const auto& [labels, row] : all) {
    const Histogram& buckets = row->*family.buckets;
    std::uint64_t count = 0;
    for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
      count += buckets[bucket];
      if (bucket < family.first_bucket || bucket > family.last_bucket) continue;
      text += fmt::format("{}_bucket{{{},le=\"{}\"}} {}\n", family.name, labels,
                          in_units(bucket_limit(bucket)), count);
    }
    text += fmt::format("{}_bucket{{{},le=\"+Inf\"}} {}\n", family.name, labels, count);
    text += fmt::format("{}_sum{{{}}} {}\n", family.name, labels, in_units(row->*family.sum));
    text += fmt::format("{}_count{{{}}} {}\n", family.name, labels, count);
  }
  return text;
}

// Untyped, since the module mixes totals with present values.
std::string module_counters(const NvidiaFs& nvidia_fs) {
  std::string text = heading("headrace_nvidia_fs", "untyped", "A counter of the nvidia-fs module.");
  for (const auto& [name, value] : nvidia_fs.counters) {
    text += fmt::format("headrace_nvidia_fs{{counter={}}} {}\n", label_value(name), value);
  }
  text += heading("headrace_nvidia_fs_gpu", "untyped", "A counter of nvidia-fs for one GPU.");
  for (const auto& [address, numbers] : nvidia_fs.gpus) {
    for (const auto& [name, value] : numbers) {
      text += fmt::format("headrace_nvidia_fs_gpu{{pci_address={},counter={}}} {}\n",
                          label_value(address), label_value(name), value);
    }
  }
  return text;
}

}  // namespace

std::string prometheus_text(std::span<const Process> processes,
                            const std::optional<NvidiaFs>& nvidia_fs) {
  std::vector<Series> all;
  for (const Process& process : processes) {
    for (const CounterRow& row : process.rows) all.push_back({labels_of(process, row), &row});
  }
  std::string text = heading("headrace_processes", "gauge", "Processes whose counters were read.");
  text += fmt::format("headrace_processes {}\n", processes.size());
  text += counter("headrace_bytes_total", "Bytes moved.", &CounterRow::bytes, all);
  text += counter("headrace_operations_total", "I/O operations completed.", &CounterRow::operations,
                  all);
  text += counter("headrace_errors_total", "I/O operations that failed.", &CounterRow::errors, all);
  text += histogram(sizes, all) + histogram(latencies, all);
  if (nvidia_fs) text += module_counters(*nvidia_fs);
  return text;
}

}  // namespace headrace::cli::stats
