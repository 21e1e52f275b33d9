#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/engine.hpp>

namespace headrace::bench {

struct Ceiling {
  std::string name;  ///< "link", "page-cache" or "disk".
  double bytes_per_second;
};

struct Workload {
  std::string name;  ///< "warm-read" or "cold-read".
  double bytes_per_second;
  Report report;  ///< Of its last run.
  Ceiling limit;  ///< The lowest on its way.
};

/// A machine's ceilings for one file, and the engine against them.
struct Survey {
  std::uint64_t bytes = 0;
  std::vector<Ceiling> ceilings{};
  std::vector<Workload> workloads{};
  std::vector<std::string> notes{};
};

struct SurveyOptions {
  /// A file, which is only read, or a folder to hold a nameless scratch file.
  std::filesystem::path path;
  Device device;
  /// Of the scratch file, or the most to read of a given one.
  std::uint64_t size;
  /// Told what is being measured.
  std::function<void(std::string_view)> on_stage;
};

inline constexpr std::uint64_t smallest_survey = std::uint64_t{1} << 20;

/// Checks the bytes of every read that it times.
[[nodiscard]] Survey survey(const Engine& engine, const SurveyOptions& options);

/// The lower of the link, if there is one, and what feeds it.
[[nodiscard]] Ceiling limit_of(const std::optional<Ceiling>& link, const Ceiling& supply);

}  // namespace headrace::bench
