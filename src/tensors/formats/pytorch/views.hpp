#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "tensors/formats/pytorch.hpp"
#include "tensors/formats/pytorch/values.hpp"

namespace headrace::tensors::pytorch {

/// Why a sound tensor cannot be loaded, as words that follow "torch.Tensor".
struct Obstacle {
  std::string description;
};

/// Finds views in their storages, and bounds the memory that all of them can ask for.
class ViewLocator {
 public:
  ViewLocator(const Storages& storages, std::string_view path);

  /// Throws `bad_format` unless the view lies within a storage of the file.
  [[nodiscard]] std::variant<Entry, Obstacle> locate(const View& view, const std::string& name);

 private:
  [[nodiscard]] Error fault(std::string_view name, std::string_view what) const;
  [[nodiscard]] bool admit(const View& view, const Storage& storage, const TensorInfo& tensor);

  const Storages* storages_;
  std::string_view path_;
  std::uint64_t stored_bytes_ = 0;
  std::uint64_t listed_bytes_ = 0;  // Of all names, tied ones included.
  std::uint64_t extra_bytes_ = 0;   // By which views pass the sizes of their storages.
  std::map<const Storage*, std::uint64_t> taken_bytes_;
  std::set<std::tuple<std::uint64_t, DType, Shape, std::vector<std::uint64_t>>> admitted_;
};

/// The axes of a dense view from its largest stride to its smallest. None for C order, and for a
/// view with gaps or overlaps.
[[nodiscard]] std::vector<std::size_t> axis_order_of(const View& view);

}  // namespace headrace::tensors::pytorch
