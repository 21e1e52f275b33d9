#pragma once

#include <string>
#include <string_view>

#include "compute/kernels/contents.hpp"
#include "fuzz.hpp"

namespace headrace::compute {

/// A module relies on these facts to launch a kernel, or to say why the driver refused the code.
inline void require_sound(const Contents& contents, std::string_view code) {
  require(!contents.cubin_chips.empty() || !contents.ptx_chips.empty());
  require(!contents.is_compressed || (contents.entries.empty() && contents.variables.empty()));
  for (const KernelEntry& entry : contents.entries)
    require(code.find(entry.symbol) != std::string_view::npos);
  for (const std::string& name : contents.variables)
    require(code.find(name) != std::string_view::npos);
  const auto error = mismatch(contents, 90, 12040);
  require(!error || error->code() == ErrorCode::unsupported);
}

}  // namespace headrace::compute
