#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bench/measurement.hpp"

namespace headrace::bench {

struct Ceiling {
  std::string name{};  ///< "link", "page-cache", "disk-read", "disk-randread-4k-x16" and so on.
  double bytes_per_second = 0;
  double noise = 0;
};

struct Result {
  Workload workload{};
  std::optional<Measurement> measurement{};
  Ceiling limit{};        ///< With a measurement: the lowest ceiling on its way.
  std::string refusal{};  ///< Without one: why not.

  [[nodiscard]] double share_of_limit() const {
    return measurement->bytes_per_second / limit.bytes_per_second;
  }
};

/// A machine's ceilings, and the engine against them. Speeds are sums over all pairings.
struct Survey {
  std::uint64_t bytes = 0;  ///< Of each file.
  std::vector<Ceiling> ceilings{};
  std::vector<Result> results{};
  std::vector<std::string> notes{};
};

struct SurveyOptions {
  /// All run at once. Their devices are all GPUs, or all the host.
  std::vector<Pairing> pairings{};
  /// Of a scratch file, or the most to read of a given one. By default it suits the disk's speed.
  std::optional<std::uint64_t> size{};
  Sweep sweep{};
  MeasurementOptions measurement{};
  /// Told what is being measured.
  std::function<void(std::string_view)> on_stage = [](std::string_view) {};
};

/// A warning, if some of the figures cannot be relied on.
[[nodiscard]] std::optional<std::string> doubt_about(std::span<const Result> results);

inline constexpr std::uint64_t smallest_survey = std::uint64_t{1} << 20;

/// A workload that cannot run here gets a refusal. If none can, that is an `unsupported` error.
[[nodiscard]] Survey survey(const SurveyOptions& options);

}  // namespace headrace::bench
