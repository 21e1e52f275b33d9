#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "convert/weights.hpp"

// Decides where the new weights and the other files go, and puts them there in one step.
namespace headrace::cli::convert {

enum class Compression { none, compress, decompress };

/// What a conversion did.
struct Summary {
  std::filesystem::path output{};
  Compression compression = Compression::none;  ///< An output that is named .hrz asks for it too.
  std::uint64_t bytes = 0;                      ///< Of the tensors.
  std::uint64_t stored_bytes = 0;               ///< The same, as they were written.
  std::size_t tensors = 0;
  std::size_t weight_files = 0;
  double seconds = 0;
  std::vector<std::string> copied{};
  std::vector<std::string> skipped{};
  /// Whether the plain side is, file by file, what decompressing the other side gives.
  bool is_byte_for_byte = false;
  std::vector<std::string> notes{};
};

/// Shows its progress on a terminal.
[[nodiscard]] Summary convert(const std::string& input, const std::string& output,
                              const Changes& changes, Compression compression);

}  // namespace headrace::cli::convert
