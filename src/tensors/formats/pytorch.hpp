#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensors/formats/entry.hpp"
#include "tensors/formats/pickle.hpp"
#include "tensors/formats/zip.hpp"

// The files of `torch.save`: a pickle, whose tensors are views of storages that lie outside it.
namespace headrace::tensors::pytorch {

/// What a file says beyond its tensors' values, in the terms of docs/reference/stored-formats.md.
struct Structure {
  std::string json{};    ///< One node.
  bool is_flat = false;  ///< Whether it is only a mapping from names to tensors.
  std::map<std::string, std::vector<std::size_t>> axis_orders{};
  std::map<std::string, unsigned> gpus{};  ///< Of the tensors that were saved from one.
};

struct Contents {
  std::vector<Entry> entries{};
  /// The values that only code could rebuild. `is_array` says whether one holds a tensor.
  std::vector<Omission> objects{};
  Structure structure{};
};

/// Whether the first bytes of a file prove it to be PyTorch's, in either format.
[[nodiscard]] bool recognises(std::string_view start);

/// For an archive whose first member does not show it.
[[nodiscard]] bool is_archive(std::span<const zip::Member> members);

/// Gives the bytes of a member, inflated if need be.
using FetchMember = std::function<std::string(const zip::Member& member)>;

/// `key` is for an archive that holds one value of a larger structure, and is that value's name.
[[nodiscard]] Contents parse_archive(std::span<const zip::Member> members, const FetchMember& fetch,
                                     std::string_view path, std::optional<std::string> key = {});

/// For the default format before PyTorch 1.6: five pickles, then each storage behind its count.
[[nodiscard]] Contents parse_legacy(const Fetch& fetch, std::uint64_t file_size,
                                    std::string_view path);

/// Where a file keeps a storage.
struct Storage {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::uint32_t checksum = 0;  ///< 0 if there is none.
  std::optional<std::uint64_t> compressed_size{};
  bool is_big_endian = false;
};

using Storages = std::map<std::string, Storage, std::less<>>;

/// What both formats end in: names the pickle's tensors, and finds them in the storages.
[[nodiscard]] Contents describe(const pickle::Pickle& pickle, const Storages& storages,
                                std::string_view path, std::optional<std::string> key = {});

}  // namespace headrace::tensors::pytorch
