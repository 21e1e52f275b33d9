#pragma once

#include <map>
#include <string>
#include <string_view>

#include "doctor/facts/mounts.hpp"

namespace headrace::diagnose {

/// Takes host names, user names, network addresses, serial numbers and secrets out of text. A name
/// always gets the same stand-in, such as "user1", so that paths still lead to their mounts.
class Redaction {
 public:
  void add_user(std::string_view name) { add(name, "user"); }
  void add_host(std::string_view name);
  void add_secret(std::string_view word);

  /// Learns the names in home folders and in "host:/export", "//host/share" and "user@host".
  void learn_from(std::string_view text);

  /// For free text.
  [[nodiscard]] std::string text(std::string_view text) const;

  /// Also cuts off each line where a label such as "wwid" or "token" announces a private value.
  [[nodiscard]] std::string log(std::string_view text) const;

  /// Leaves alone the words that rules go by, even if a user has one for a name.
  [[nodiscard]] Mount mount(Mount mount) const;

 private:
  void add(std::string_view name, const char* kind);

  std::map<std::string, std::string, std::less<>> stand_ins_;  // By name, in lower case.
};

/// Only what has the shape of an IP address, a UUID, a drive's identifier or "user@host".
[[nodiscard]] std::string without_identifiers(std::string_view text);

}  // namespace headrace::diagnose
