#pragma once

#include <ctime>
#include <string>
#include <string_view>
#include <vector>

#include "base/url.hpp"

namespace headrace::storage::remote {

/// What AWS's variables and files say. A `KeySource` gets the keys that they only point to.
struct AwsSettings {
  std::string key_id;  ///< Empty for requests that are not signed.
  std::string secret;
  std::string session_token;
  std::string region;
  std::string endpoint;  ///< Empty for AWS itself.
  std::string ca_file;
  std::string addressing_style;  ///< "path" or "virtual". Anything else is botocore's "auto".
  bool uses_fips = false;
  bool uses_dual_stack = false;

  bool has_key_in_variables = false;
  bool names_role = false;       ///< Or a sign-in. Either comes before the profile's own key.
  bool is_in_container = false;  ///< One that is given keys by a server.
  std::string credential_process{};
  std::string profile{};  ///< All its settings, to tell one profile from another. A secret.

  /// Throws `invalid_argument` for settings that cannot work. `name` is for messages.
  [[nodiscard]] static AwsSettings from_environment(const std::string& name);
};

/// Whether it is fit to be part of a host's name. Other stores than AWS's have regions in capitals.
[[nodiscard]] bool is_region(std::string_view text);

/// Throws `unsupported` for S3 Express, Outposts and ARNs, which are addressed and signed in other
/// ways. `name` is for messages.
void require_general_bucket(const base::Url& object, const AwsSettings& settings,
                            const std::string& name);

/// The HTTP address of an s3 URL, as botocore makes it. Its path is escaped as a signature wants.
[[nodiscard]] std::string address_of(const base::Url& object, const AwsSettings& settings);

// AWS's Signature Version 4. libcurl can sign too, but before 7.86 it leaves out headers that S3
// demands, and newer releases refuse some keys.

/// The headers that sign a GET of `url`, whose path and query are escaped already. `range` is the
/// value of its Range header, which is among those given. Throws `unsupported` without libcrypto.
[[nodiscard]] std::vector<std::string> signed_headers(const base::Url& url,
                                                      const std::string& range,
                                                      const AwsSettings& settings, std::time_t now);

}  // namespace headrace::storage::remote
