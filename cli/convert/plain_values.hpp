#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include <headrace/model.hpp>

namespace headrace::cli::convert {

/// What a model holds beside its tensors: a checkpoint's steps and settings, and its metadata.
struct PlainValues {
  /// By the keys that lead to each, joined by dots. Two values are equal if their texts are. They
  /// resemble Python's. A list with no mapping or tensor in it is one value.
  std::map<std::string, std::string> texts{};
  /// Why they, with the tensors, may not be all that the model holds.
  std::optional<ErrorDetails> obstacle{};
};

/// Takes those below `prefix`, and strips it. Throws if a tensor there is missing.
[[nodiscard]] PlainValues plain_values_of(const Model& model, std::string_view prefix);

/// Passes over "format", which a save adds unasked, and Headrace's own entries.
void add_metadata(const Model& model, PlainValues& values);

}  // namespace headrace::cli::convert
