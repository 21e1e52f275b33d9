#pragma once

#include <cstdio>

#include <fmt/core.h>

#include <headrace/model.hpp>

namespace headrace::cli {

/// For a command that takes the whole model.
inline void warn_of_omissions(const Model& model) {
  if (const auto warning = model.warning()) fmt::print(stderr, "headrace: warning: {}\n", *warning);
}

}  // namespace headrace::cli
