#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "engine_arguments.hpp"

namespace headrace::cli {

struct LoadArguments {
  std::string path;
  std::optional<std::uint64_t> offset;
  std::optional<std::uint64_t> size;
  bool checksum = false;
  bool raw = false;
  bool no_verify = false;

  /// A folder is a model, and so is a file with a format's suffix.
  [[nodiscard]] bool names_model() const;
};

/// `headrace load`.
void load(const LoadArguments& arguments, const EngineArguments& shared);

}  // namespace headrace::cli
