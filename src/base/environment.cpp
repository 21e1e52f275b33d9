#include "base/environment.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <list>
#include <mutex>
#include <string>
#include <vector>

#include <fmt/core.h>

namespace headrace::base {
namespace {

/// A reader may be in any list that was ever published, so none of this is changed or freed.
struct Published {
  std::mutex mutex;
  std::list<std::string> entries;
  std::list<std::vector<char*>> lists;
};

Published& published() {
  static auto* const only = new Published;
  return *only;
}

/// Replaces the environment by a copy. Either entry may be null.
void publish(char* added, const char* removed) {
  std::vector<char*>& list = published().lists.emplace_back();
  for (char** each = environ; each != nullptr && *each != nullptr; ++each) {
    if (*each != removed) list.push_back(*each);
  }
  list.insert(list.end(), {added, nullptr});
  std::atomic_ref{environ}.store(list.data(), std::memory_order_release);
}

}  // namespace

DefaultVariable::DefaultVariable(const char* name, std::string_view value) {
  const std::scoped_lock lock{published().mutex};
  if (std::getenv(name) != nullptr) return;
  entry_ = published().entries.emplace_back(fmt::format("{}={}", name, value)).data();
  publish(entry_, nullptr);
}

DefaultVariable::~DefaultVariable() {
  const std::scoped_lock lock{published().mutex};
  if (entry_ != nullptr) publish(nullptr, entry_);
}

}  // namespace headrace::base
