#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <headrace/model.hpp>

namespace headrace::tensors {

/// For each read, the index of its *original*: of those that want the same bytes in the same form,
/// the one that is read from storage. `numbers` says which of `tensors` each read is of, and
/// `devices` where its memory is. Pure.
///
/// A GPU goes before the host, since it may reach the other GPUs directly. GPUs that want the same
/// take equal shares in turn, or one link would have to carry every copy.
[[nodiscard]] std::vector<std::size_t> originals_of(std::span<const TensorRead> reads,
                                                    std::span<const std::size_t> numbers,
                                                    std::span<const Device> devices,
                                                    std::span<const TensorInfo> tensors);

}  // namespace headrace::tensors
