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

void set_default_variable(const char* name, std::string_view value) {
  struct Extended {
    std::string variable;
    std::vector<char*> list{};
  };
  // A reader may be in any list that was ever published, so none is changed or freed.
  static auto* const published = new std::list<Extended>;
  static std::mutex mutex;
  const std::scoped_lock lock{mutex};
  if (std::getenv(name) != nullptr) return;

  Extended& extended = published->emplace_back(Extended{fmt::format("{}={}", name, value)});
  for (char** each = environ; each != nullptr && *each != nullptr; ++each) {
    extended.list.push_back(*each);
  }
  extended.list.insert(extended.list.end(), {extended.variable.data(), nullptr});
  std::atomic_ref{environ}.store(extended.list.data(), std::memory_order_release);
}

}  // namespace headrace::base
