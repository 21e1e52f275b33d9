#pragma once

#include <string>
#include <string_view>

// Passwords, tokens and signatures in text that other programs wrote.
namespace headrace::diagnose {

/// What stands where something was taken out.
inline constexpr std::string_view removed = "removed";

/// Whether a setting or variable of this name holds a secret, as "rdma_dc_key" and "HF_TOKEN" do.
[[nodiscard]] bool names_a_secret(std::string_view name);

/// Of each URL only the scheme stays, since any other part may give access or name a machine.
[[nodiscard]] std::string without_urls(std::string_view text);

/// A line of a log without its URLs, and cut off after the first name of a secret.
[[nodiscard]] std::string without_credentials(std::string_view line);

}  // namespace headrace::diagnose
