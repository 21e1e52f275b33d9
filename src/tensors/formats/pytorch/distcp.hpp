#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensors/formats/parts.hpp"
#include "tensors/formats/pytorch.hpp"

// The folders of torch.distributed.checkpoint. A pickle lists the items, and says where in the
// `.distcp` files each part of one lies. Each is an archive as `torch.save` writes it.
namespace headrace::tensors::pytorch {

inline constexpr std::string_view distcp_metadata_name = ".metadata";

struct DistcpArchive {
  std::string file{};  ///< In the folder itself.
  std::uint64_t start = 0;
  std::uint64_t size = 0;
  Shape offset{};  ///< Of a part in its tensor.
};

struct DistcpItem {
  std::string name{};
  parts::Keys keys{};
  std::optional<Shape> shape{};  ///< Of the whole, if it is a tensor.
  std::vector<DistcpArchive> archives{};
};

[[nodiscard]] std::vector<DistcpItem> parse_distcp_metadata(std::string_view bytes,
                                                            std::string_view path);

/// Describes an archive of `size` bytes that holds the item `name`, with which the names of its
/// tensors and objects start.
[[nodiscard]] Contents parse_item(const Fetch& fetch, std::uint64_t size, const std::string& name,
                                  std::string_view path);

}  // namespace headrace::tensors::pytorch
