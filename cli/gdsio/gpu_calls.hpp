#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include <headrace/device.hpp>
#include <headrace/stream.hpp>

// What only gdsio's flags ask of the driver.
namespace headrace::bench::gdsio {

/// GPU memory from the virtual memory calls, fit for GPUDirect where the GPU is.
[[nodiscard]] std::shared_ptr<std::byte> allocate_virtual(std::size_t size, Device device);

/// Queues the migration of managed memory.
void prefetch(std::span<const std::byte> memory, Device to, StreamView stream);

/// Lets each GPU reach all those that it can.
void enable_peer_access();

}  // namespace headrace::bench::gdsio
