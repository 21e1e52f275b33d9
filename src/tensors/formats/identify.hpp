#pragma once

#include <cstddef>
#include <string_view>

#include <headrace/error.hpp>

namespace headrace::tensors {

enum class FileKind { safetensors, npy, zip, json };

inline constexpr std::size_t identifying_size = 512;

/// What a file is, by its first `identifying_size` bytes and never by its name. For anything else
/// it throws `bad_format`, saying what was found in the model's place.
[[nodiscard]] FileKind identify(std::string_view start, std::string_view path);

/// Whether those bytes prove a format, be it one that Headrace cannot read. Signs that plain
/// numbers or text could have by chance do not count.
[[nodiscard]] bool is_known_format(std::string_view start);

/// For a file that could have been plain bytes, and was refused as a format. Adds to the hint that
/// `option` takes it as plain bytes after all.
[[nodiscard]] Error offering_raw(const Error& error, std::string_view option);

/// It starts an HDF5 file, or follows a user block of 512 bytes, or 1024, 2048 and so on.
inline constexpr std::string_view hdf5_signature = "\x89HDF\r\n\x1a\n";
inline constexpr std::size_t smallest_hdf5_user_block = 512;

/// For a `.distcp` file, or a folder of them.
[[nodiscard]] Error distributed_checkpoint_refusal(std::string_view path);

/// What to say of PyTorch's own format, and any other pickle.
inline constexpr const char* pickle_danger = "a pickle, and loading one can run any code";
inline constexpr const char* pickle_hint =
    "Get the model's safetensors files, or convert it if you trust it";

}  // namespace headrace::tensors
