#pragma once

#include <cstdint>
#include <span>
#include <string>

#include <headrace/model.hpp>

namespace headrace::tensors {

/// Pins the cached pages of these tensors until the model's files are closed, so that each later
/// load to the GPU is DMA alone. Gives the bytes that were not pinned before.
///
/// It passes over what DMA cannot read in place: URLs, deflated members and stored views. It throws
/// if the driver refuses, and what it has pinned by then stays pinned.
std::uint64_t pin_tensors(const Model& model, std::span<const std::string> names, Device device);

}  // namespace headrace::tensors
