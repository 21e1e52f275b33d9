#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <headrace/credentials.hpp>

#include "storage/remote/aws.hpp"

namespace headrace::storage::remote {

/// Null for no key.
using AwsKey = std::shared_ptr<const AwsCredentials>;

/// Names the program that asks botocore for a key, and prints it as a `credential_process` does. In
/// a process of its own, botocore needs no GIL, and no care at a fork or at the interpreter's exit.
void set_botocore_command(std::vector<std::string> arguments);

/// Where keys that expire come from: the program's provider, the profile's `credential_process` or
/// botocore. Sources with the same settings share their key within a process. It is thread-safe,
/// and the thread's `Interruption` ends its waits.
class KeySource {
 public:
  /// Nothing if the settings' own key applies, or if there is no such source.
  [[nodiscard]] static std::optional<KeySource> for_settings(const AwsSettings& settings);

  /// Starts a refresh if one is due. It waits only for the first key, or after an expiry.
  [[nodiscard]] AwsKey current() const;

  /// After the server has refused that key, or the lack of one: whether there is another to try.
  [[nodiscard]] bool replace(const AwsKey& refused) const;

  /// Why the last search for a key failed. Empty if it did not.
  [[nodiscard]] std::string failure() const;

 private:
  struct Shared;

  KeySource(std::string id, AwsCredentialProvider provider, bool is_last_resort);

  [[nodiscard]] Shared& shared() const;

  std::string id_;
  AwsCredentialProvider provider_;
  /// Whether it is asked only after a denial. Where no setting names a role, botocore tries the
  /// instance metadata service, for which a public bucket would wait seconds outside EC2.
  bool is_last_resort_;
};

}  // namespace headrace::storage::remote
