#pragma once

#include <string>

#include "doctor/examination.hpp"

namespace headrace::diagnose {

/// The folder that a bundle unpacks to.
inline constexpr const char* bundle_folder = "headrace-machine";

/// What the examination read and observed, redacted, as a machine that gets the same findings.
[[nodiscard]] Snapshot make_bundle(const Examination& examination);

/// Writes that as a .tar.gz. `path` gets all of it or stays as it was, on Ctrl-C too. A file
/// there is refused, unless it is empty or a bundle.
void write_bundle(const Examination& examination, const std::string& path);

}  // namespace headrace::diagnose
