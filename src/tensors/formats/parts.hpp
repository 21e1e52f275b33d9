#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "tensors/formats/entry.hpp"

// A distributed checkpoint stores its tensors in parts, as they lay on the ranks. These are the
// names and records of docs/reference/stored-formats.md that put them together again.
namespace headrace::tensors::parts {

/// The key of the record in the metadata, and the name of the empty tensor that goes with it.
inline constexpr const char* record_key = "headrace.parts";

/// Where a part lies in its whole tensor.
struct Box {
  Shape offset{};
  Shape shape{};
};

/// As "weight[0:4,0:8]". A part that is all of its tensor has the tensor's own name.
[[nodiscard]] std::string stored_name(std::string_view name, const Shape& whole, const Box& part);

/// The tensor's name and the box, if `stored` has the form of a part's name.
[[nodiscard]] std::optional<std::pair<std::string_view, Box>> parse_name(std::string_view stored);

/// What is wrong with the parts, unless they hold each element of the tensor exactly once.
[[nodiscard]] std::optional<std::string> tiling_fault(const Shape& whole,
                                                      std::span<const Box> parts);

/// The keys of dicts and the indices of lists that lead to an item.
using Keys = std::vector<std::variant<std::string, std::uint64_t>>;

/// What torch.distributed.checkpoint saves as one: a tensor, or a value of any other kind.
struct Item {
  std::string name{};
  Keys keys{};                         ///< They count only if, joined by dots, they give the name.
  std::optional<std::string> value{};  ///< Its node, unless it is a tensor.
};

struct Record {
  /// The shapes of the whole tensors, with those that lie within values.
  std::vector<std::pair<std::string, Shape>> shapes{};
  /// Of the parts' checksums. It tells the shards of two saves apart.
  std::optional<std::uint32_t> checksum{};
};

/// The entries of the metadata: the record, and the structure that the items make together.
/// Throws `bad_format` if no structure can hold them all.
[[nodiscard]] Metadata format_records(const Record& record, std::span<const Item> items,
                                      std::string_view path);

[[nodiscard]] Record parse_record(std::string_view json, std::string_view path);

}  // namespace headrace::tensors::parts
