#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "base/url.hpp"
#include "storage/local/blocks.hpp"
#include "storage/remote/aws.hpp"
#include "storage/remote/key_source.hpp"
#include "storage/remote/variables.hpp"

namespace headrace::storage::remote {

/// How long and how often a request is tried.
struct RetryPolicy {
  std::chrono::duration<double> timeout{10};  ///< For the next 16 KiB of a reply.
  unsigned attempts = 6;
  std::optional<std::vector<long>> statuses{};  ///< Those to retry, in place of the usual ones.
};

/// One GET.
struct Call {
  std::string address;
  std::vector<std::string> headers{};
  bool wants_content = true;  ///< If not, a reply that has content ends with its headers.
  std::string ca_file{};
  std::chrono::duration<double> timeout{};
  AwsKey key{};  ///< The one from a `KeySource` that signed it.
};

/// An object's address and credentials, from the URL and the environment. Only this class puts
/// a secret into a call.
class Endpoint {
 public:
  /// Throws `invalid_argument` for a URL or a setting that cannot work.
  explicit Endpoint(const base::Url& url);

  /// The URL with no secret in it.
  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] const RetryPolicy& retry_policy() const noexcept { return retry_policy_; }

  /// Whether it is an s3 URL with nothing after the bucket.
  [[nodiscard]] bool lacks_key() const noexcept { return aws_ && url_.path.size() <= 1; }

  /// Empty unless it is on S3.
  [[nodiscard]] std::string region() const { return aws_ ? aws_->region : ""; }
  void move_to_region(const std::string& region);

  /// Whether it has the origin of the object's address.
  [[nodiscard]] bool is_own(const base::Url& url) const;

  /// Whether it is one of the Hub's addresses that redirect to a file.
  [[nodiscard]] bool is_resolver(const std::string& address) const;

  /// A call for a range of `address`, which is the object's or one that a redirect has led to. It
  /// has only the credentials that are meant for that origin, and none if it brings its own.
  [[nodiscard]] Call call(const std::string& address, Range range) const;

  /// A call that only asks where the object is.
  [[nodiscard]] Call resolving_call(const std::string& address) const;

  /// Whether there is another key to try, after the server has refused this one or the lack of one.
  [[nodiscard]] bool replace_key(const AwsKey& refused) const {
    return key_source_ && key_source_->replace(refused);
  }

  /// A sentence on why no key or no fresh one could be had. Empty if nothing failed.
  [[nodiscard]] std::string key_failure() const;

  /// What to try when access is denied.
  [[nodiscard]] std::string access_hint() const;

 private:
  /// With every header but Range, and no signature.
  [[nodiscard]] Call unsigned_call(const std::string& address) const;

  base::Url url_;
  std::string name_;
  RetryPolicy retry_policy_;
  std::optional<AwsSettings> aws_;
  std::optional<KeySource> key_source_;
  BearerToken token_;
  Origins hub_;
  std::string ca_file_;
  std::string address_;
};

}  // namespace headrace::storage::remote
