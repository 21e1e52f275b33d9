#pragma once

#include <string>
#include <string_view>

#include "gdsio/settings.hpp"

namespace headrace::bench::gdsio {

/// Reads the text of a job file: a [global] section, and one for each job. $NAME and ${NAME} come
/// from the environment. Throws `invalid_argument`, naming the line; `path` is for that.
[[nodiscard]] Settings parse_job_file(std::string_view text, const std::string& path);

/// The same from a file or a pipe, of up to 1 MiB.
[[nodiscard]] Settings read_job_file(const std::string& path);

}  // namespace headrace::bench::gdsio
