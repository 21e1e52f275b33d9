#include "support/checks.hpp"

#include <algorithm>
#include <cstring>

namespace support {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

AssertionResult same_bytes(std::span<const std::byte> actual, std::span<const std::byte> expected) {
  if (actual.size() != expected.size()) {
    return AssertionFailure() << actual.size() << " bytes instead of " << expected.size();
  }
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
    return AssertionSuccess();
  }
  const auto [is, should] = std::ranges::mismatch(actual, expected);
  return AssertionFailure() << "byte " << is - actual.begin() << " of " << actual.size() << " is "
                            << std::to_integer<int>(*is) << " instead of "
                            << std::to_integer<int>(*should);
}

AssertionResult fails_with(headrace::ErrorCode code, std::string_view words,
                           const std::function<void()>& action) {
  try {
    action();
  } catch (const headrace::Error& error) {
    const std::string_view message = error.what();
    if (error.code() == code && message.find(words) != std::string_view::npos)
      return AssertionSuccess();
    return AssertionFailure() << to_string(error.code()) << ": " << message;
  }
  return AssertionFailure() << "nothing was thrown";
}

AssertionResult has_note(const headrace::Report& report, std::string_view words) {
  for (const std::string& note : report.notes) {
    if (note.find(words) != std::string::npos) return AssertionSuccess() << note;
  }
  return AssertionFailure() << "the notes are " << testing::PrintToString(report.notes);
}

AssertionResult went_by(const headrace::Report& report, std::string_view route) {
  const auto entry = report.routes.find(route);
  if (report.routes.size() == 1 && entry != report.routes.end() && entry->second == report.bytes) {
    return AssertionSuccess();
  }
  return AssertionFailure() << "the routes are " << testing::PrintToString(report.routes)
                            << " and the notes " << testing::PrintToString(report.notes);
}

}  // namespace support
