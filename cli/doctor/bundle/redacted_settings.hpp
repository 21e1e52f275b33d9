#pragma once

#include <string>
#include <string_view>

#include "doctor/bundle/redaction.hpp"

namespace headrace::diagnose {

/// A cufile.json that has no comments, with its keys, switches and numbers, and with the strings
/// that cuFile knows. Other values go, and so do all secrets. It is read token by token, so a file
/// that cannot be parsed is redacted too, and keeps its flaw on the same line.
[[nodiscard]] std::string redacted_settings(std::string_view text, const Redaction& redaction);

}  // namespace headrace::diagnose
