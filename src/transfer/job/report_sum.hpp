#pragma once

#include <algorithm>
#include <string>

#include <headrace/report.hpp>

namespace headrace::transfer {

/// Counts one more transfer's bytes, routes and notes into the report of several.
inline void add_report(Report& total, const Report& part) {
  if (total.target.is_host()) total.target = part.target;
  total.bytes += part.bytes;
  for (const auto& [route, bytes] : part.routes) total.routes[route] += bytes;
  for (const std::string& note : part.notes) {
    if (std::ranges::count(total.notes, note) == 0) total.notes.push_back(note);
  }
}

}  // namespace headrace::transfer
