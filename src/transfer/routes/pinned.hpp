#pragma once

#include <cstddef>

#include <headrace/device.hpp>

#include "base/mapping.hpp"
#include "base/system_error.hpp"
#include "cuda/host_registration.hpp"
#include "storage/local/page_cache.hpp"

namespace headrace::transfer {

/// The `pinned` route's stand-in for a staging slot: a range of the page cache, pinned in place.
class PinnedWindow {
 public:
  PinnedWindow(const storage::OpenFile& file, storage::Range range, Device device)
      : mapping_{storage::page_cache::map_present(file, range)} {
    if (mapping_) {
      registration_ = {mapping_.pages(), device};
      return;
    }
    // All that a fault tells is EFAULT. A plain read finds the cause, if it is a shrunken file.
    const int error = errno;
    std::byte last{};
    file.read_fully({range.end() - 1, &last, 1});
    throw base::system_error(error == EFAULT ? EIO : error, "map", file.path(), range.offset);
  }

  [[nodiscard]] std::byte* data() const noexcept { return mapping_.data(); }

 private:
  base::Mapping mapping_;
  cuda::ReadOnlyRegistration registration_;
};

}  // namespace headrace::transfer
