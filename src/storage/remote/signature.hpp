#pragma once

#include <ctime>
#include <string>
#include <vector>

#include "base/url.hpp"
#include "storage/remote/aws.hpp"

// AWS's Signature Version 4. libcurl can sign too, but before 7.86 it leaves out headers that S3
// demands, and newer releases refuse some keys.
namespace headrace::storage::remote {

/// The headers that prove a GET of `url`, whose path and query are escaped already. `range` is the
/// value of its Range header, which is among those given. Throws `unsupported` without libcrypto.
[[nodiscard]] std::vector<std::string> signed_headers(const base::Url& url,
                                                      const std::string& range,
                                                      const AwsSettings& settings, std::time_t now);

}  // namespace headrace::storage::remote
