#include "platform/system_files.hpp"

#include <fstream>
#include <sstream>

namespace headrace::platform {

namespace fs = std::filesystem;

std::string SystemFiles::read(std::string_view path) const {
  const std::ifstream file{root_ / fs::path{path}.relative_path()};
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

bool SystemFiles::exists(std::string_view path) const {
  std::error_code ignored;
  return fs::exists(root_ / fs::path{path}.relative_path(), ignored);
}

}  // namespace headrace::platform
