#pragma once

#include <string>

namespace headrace::cli {

/// `headrace inspect`.
void inspect(const std::string& path, bool as_json);

}  // namespace headrace::cli
