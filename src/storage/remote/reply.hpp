#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "storage/local/blocks.hpp"

// What a server's answer means. All pure.
namespace headrace::storage::remote {

/// Why an answer did not arrive whole.
struct TransportError {
  enum class Kind { transient, stall, permanent };

  Kind kind = Kind::transient;
  std::string cause;
  std::string hint{};
  int system_error = 0;
};

struct Reply {
  long status = 0;
  std::map<std::string, std::string, std::less<>> headers{};  ///< By names in lower case.
  std::string error_body{};  ///< The start of the body, if that is not the object's.
  std::string redirect{};    ///< An absolute URL.
  std::optional<TransportError> transport_error{};

  /// Empty if it is missing.
  [[nodiscard]] std::string header(std::string_view name) const;
  [[nodiscard]] bool has_content() const noexcept { return status == 200 || status == 206; }
  [[nodiscard]] bool is_redirect() const noexcept;

  /// Whether its content is a range of the object. Some servers send one with the status 200.
  [[nodiscard]] bool is_partial() const;

  /// Its Content-Encoding, in lower case. Empty for none.
  [[nodiscard]] std::string coding() const;

  /// Whether the same request may well succeed later.
  [[nodiscard]] bool is_transient_refusal() const;

  /// Whether S3 refuses the session token, as it does with the status 400 once that has expired.
  [[nodiscard]] bool refuses_token() const;

  /// The time until the quota is renewed, if this is a 429 whose RateLimit header says that one is
  /// used up.
  [[nodiscard]] std::optional<std::chrono::seconds> quota_renewal() const;

  /// Such as "403 (AccessDenied)". Of the body it takes only S3's code, since servers echo the
  /// request there, secrets and all.
  [[nodiscard]] std::string describe_status() const;

  /// The region that S3 says the bucket is in. Empty if it names none.
  [[nodiscard]] std::string region() const;
};

struct ContentRange {
  Range range;
  std::uint64_t total = 0;
};

/// Nothing unless it is a valid range of bytes, with the size of the whole.
[[nodiscard]] std::optional<ContentRange> parse_content_range(std::string_view text);

/// The wait after so many failures in a row. `jitter` is from 0 to 1, and keeps requests that
/// failed together from returning together.
[[nodiscard]] std::chrono::duration<double> back_off(unsigned failures, double jitter) noexcept;

}  // namespace headrace::storage::remote
