#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include <headrace/export.hpp>

namespace headrace {

/// A key for S3.
struct AwsCredentials {
  std::string key_id;
  std::string secret;
  std::string session_token{};
  std::optional<std::chrono::system_clock::time_point> expiry{};
};

using AwsCredentialProvider = std::function<std::optional<AwsCredentials>()>;

/// Makes `provider` the source of keys for the s3 URLs that are opened from here on, unless
/// AWS_ACCESS_KEY_ID is set. An empty function removes it.
///
/// It is called on a thread of Headrace's, one call at a time: at the first request, five minutes
/// before its key expires (or halfway there, if that is later), and when S3 says that the key has
/// expired. Reads go on meanwhile if the old key is still valid. If it gives nothing or throws,
/// requests use the old key, or else the profile's, or are unsigned. The text of its exception then
/// appears in the error for a denied request, so it must hold no secret. The function is never
/// destroyed, and may be running while the process exits.
HEADRACE_API void set_aws_credential_provider(AwsCredentialProvider provider);

}  // namespace headrace
