#pragma once

#include <functional>
#include <span>
#include <string_view>

#include <gtest/gtest.h>

#include <headrace/headrace.hpp>

namespace support {

/// Names the first byte that differs, instead of printing megabytes.
testing::AssertionResult same_bytes(std::span<const std::byte> actual,
                                    std::span<const std::byte> expected);

/// Whether `action` throws a `headrace::Error` with this code and with `words` in its message.
testing::AssertionResult fails_with(headrace::ErrorCode code, std::string_view words,
                                    const std::function<void()>& action);

testing::AssertionResult has_note(const headrace::Report& report, std::string_view words);

/// Whether all of the report's bytes went by this route.
testing::AssertionResult went_by(const headrace::Report& report, std::string_view route);

}  // namespace support
