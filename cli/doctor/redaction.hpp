#pragma once

#include <map>
#include <string>
#include <string_view>

#include "doctor/facts/facts.hpp"

// Takes secrets and private names out of text that other programs wrote.
namespace headrace::cli::doctor {

/// The text that replaces whatever is taken out.
inline constexpr std::string_view removed = "removed";

/// Whether a setting or variable of this name holds a secret, as "rdma_dc_key" and "HF_TOKEN" do.
[[nodiscard]] bool names_a_secret(std::string_view name);

/// Keeps only the scheme of each URL, since any other part may give access or name a machine.
[[nodiscard]] std::string without_urls(std::string_view text);

/// A line of a log without its URLs, and cut off after the first name of a secret.
[[nodiscard]] std::string without_credentials(std::string_view line);

/// Takes host names, user names, network addresses, serial numbers and secrets out of text. A name
/// always gets the same placeholder, such as "user1", so that paths still lead to their mounts.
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

  /// Keeps the words that the rules depend on, even if one is also a user's name.
  [[nodiscard]] Mount mount(Mount mount) const;

 private:
  void add(std::string_view name, const char* kind);

  std::map<std::string, std::string, std::less<>> placeholders_;  // By name, in lower case.
};

/// Removes only what has the shape of an IP address, a UUID, a drive's identifier or "user@host".
[[nodiscard]] std::string without_identifiers(std::string_view text);

/// A cufile.json that has no comments, with its keys, switches and numbers, and with the strings
/// that cuFile knows. Other values go, and so do all secrets. It is read token by token, so a file
/// that cannot be parsed is redacted too, and keeps its flaw on the same line.
[[nodiscard]] std::string redacted_settings(std::string_view text, const Redaction& redaction);

}  // namespace headrace::cli::doctor
