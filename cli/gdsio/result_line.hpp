#pragma once

#include <string>

#include "gdsio/run.hpp"

namespace headrace::bench::gdsio {

/// gdsio's result line, and with -J its statistics for each job. Scripts pick its fields by their
/// positions, so every space counts.
[[nodiscard]] std::string format_result(const Settings& settings, Proof proof,
                                        const Outcome& outcome);

}  // namespace headrace::bench::gdsio
