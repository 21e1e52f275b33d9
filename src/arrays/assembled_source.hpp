#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include "arrays/array_files.hpp"
#include "base/size.hpp"
#include "storage/source.hpp"

namespace headrace::arrays {

/// Some elements of an array, back to back, as if they were one file. The engine's threads put
/// them together as they read it, so each task is one DMA, wherever its bytes are stored.
class AssembledSource : public storage::Source {
 public:
  [[nodiscard]] const std::string& name() const noexcept final {
    return array_->files().front().source->name();
  }
  [[nodiscard]] storage::Identity identity() const noexcept final {
    constexpr std::uint64_t no_volume = std::numeric_limits<std::uint64_t>::max() - 2;
    return {.volume = no_volume, .object = base::address_of(this)};
  }
  [[nodiscard]] storage::SourceTraits traits() const noexcept final {
    return {.needs_server = array_->needs_server()};
  }

 protected:
  explicit AssembledSource(SharedFiles array) noexcept : array_{std::move(array)} {}

  [[nodiscard]] const ArrayFiles& array() const noexcept { return *array_; }

 private:
  SharedFiles array_;
};

}  // namespace headrace::arrays
