#pragma once

#include <cstddef>
#include <string_view>

namespace headrace::tensors {

enum class FileKind { safetensors, npy, zip, json };

inline constexpr std::size_t identifying_size = 512;

/// What a file is, by its first `identifying_size` bytes and never by its name. For anything else
/// it throws `bad_format`, saying what was found in the model's place.
[[nodiscard]] FileKind identify(std::string_view start, std::string_view path);

/// What to say of PyTorch's own format, and any other pickle.
inline constexpr const char* pickle_danger = "a pickle, and loading one can run any code";
inline constexpr const char* pickle_hint =
    "Get the model's safetensors files, or convert it if you trust it";

}  // namespace headrace::tensors
