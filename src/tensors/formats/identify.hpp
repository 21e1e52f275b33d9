#pragma once

#include <cstddef>
#include <string_view>

#include <headrace/error.hpp>

namespace headrace::tensors {

inline constexpr std::size_t identifying_size = 512;

// A file is judged by its first `identifying_size` bytes, and never by its name. These functions
// accept only signs that plain numbers or text cannot have by chance.
[[nodiscard]] bool is_safetensors(std::string_view start);
[[nodiscard]] bool is_zip(std::string_view start);

/// Whether it is an index of shards, or of a format that Headrace knows and cannot read.
[[nodiscard]] bool is_index_or_foreign(std::string_view start);

enum class Guess { safetensors, index };

/// For a file that no format recognises: the parser that can read it, or say what is wrong with it.
/// If there is none it throws `bad_format`, saying what was found in the model's place.
[[nodiscard]] Guess guess_format(std::string_view start, std::string_view path);

/// For a file that could have been plain bytes, and was refused as a format. Adds to the hint that
/// `option` takes it as plain bytes after all.
[[nodiscard]] Error offering_raw(const Error& error, std::string_view option);

/// It starts an HDF5 file, or follows a user block of 512 bytes, or 1024, 2048 and so on.
inline constexpr std::string_view hdf5_signature = "\x89HDF\r\n\x1a\n";
inline constexpr std::size_t smallest_hdf5_user_block = 512;

/// For a `.distcp` file, or a folder of them.
[[nodiscard]] Error distributed_checkpoint_refusal(std::string_view path);

}  // namespace headrace::tensors
