#include "compute/kernels/function.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "base/size.hpp"
#include "compute/kernels/packing.hpp"
#include "cuda/allocation.hpp"
#include "cuda/ordering.hpp"

namespace headrace {
namespace compute {
namespace {

using cuda::check;
using detail::Role;

// The same on every GPU since Kepler.
constexpr std::uint64_t warp = 32;
constexpr Dimensions largest_block{1024, 1024, 64};
constexpr Dimensions largest_grid{0x7fffffff, 65535, 65535};

bool fits(Dimensions sizes, Dimensions limit) {
  return sizes.x <= limit.x && sizes.y <= limit.y && sizes.z <= limit.z;
}

std::string text_of(Dimensions sizes) {
  return fmt::format("({}, {}, {})", sizes.x, sizes.y, sizes.z);
}

/// Shapes a block of up to `size` threads. First x gets a warp, so that loads coalesce. Then y and
/// z get what they need, and the rest goes to x.
Dimensions block_for(Dimensions threads, std::uint64_t size) {
  const auto up_to = [](std::uint64_t wanted, std::uint64_t room) {
    return std::clamp<std::uint64_t>(wanted, 1, room);
  };
  const std::uint64_t rows = size / up_to(threads.x, std::min(warp, size));
  const std::uint64_t y = up_to(threads.y, rows);
  const std::uint64_t z = up_to(threads.z, std::min(rows / y, largest_block.z));
  const std::uint64_t room = size / (y * z);
  return {up_to(threads.x, threads.x > room && room > warp ? base::align_down(room, warp) : room),
          y, z};
}

std::uint64_t best_block_size(const cuda::Driver& cuda, CUfunction function,
                              std::size_t shared_bytes) {
  int blocks = 0;
  int threads = 0;
  check(cuda.best_block_size(&blocks, &threads, function, nullptr, shared_bytes, 0),
        "choose a block's size");
  return static_cast<std::uint64_t>(std::max(threads, 1));
}

/// The GPU's copies of a launch's host arrays.
class Copies {
 public:
  /// Gives each array an address that the GPU can use, or throws. Nothing is queued yet.
  Copies(PackedArguments& arguments, Device device) {
    for (const auto& [index, array] : arguments.pointers()) {
      if (array.data == nullptr) continue;
      const Location location =
          array.gpu ? Location{MemoryKind::device, *array.gpu} : locate(array.data);
      const bool is_on_host = cuda::is_host_memory(location.kind);
      if (is_on_host && array.role != Role::as_is) {
        copies_.push_back({.host = array, .gpu = Buffer{array.bytes, device}});
        arguments.set_address(index, copies_.back().gpu.data());
        continue;
      }
      if (is_on_host && location.kind != MemoryKind::mapped) {
        throw Error{arguments.fault(index, "was given host memory, which the GPU cannot reach",
                                    "Pass it as In, Out or InOut, or copy it to the GPU")};
      }
      if (!is_on_host && location.kind != MemoryKind::managed && location.device != device) {
        throw Error{arguments.fault(index,
                                    fmt::format("was given memory on {}, and the module is for {}",
                                                to_string(location.device), to_string(device)),
                                    "Make the module with that device")};
      }
      arguments.set_address(index, array.data);
    }
  }

  void upload(StreamView stream) {
    for (auto& [host, gpu] : copies_) {
      host.role == Role::out ? fill(gpu, 0, stream) : copy(gpu, bytes_of(host), stream);
    }
  }

  void download(StreamView stream) const {
    if (copies_.empty()) return;
    for (const auto& [host, gpu] : copies_) {
      if (host.role != Role::in) copy(bytes_of(host), gpu, stream);
    }
    stream.synchronize();
  }

 private:
  struct Copy {
    detail::Array host;
    Buffer gpu;
  };

  static std::span<std::byte> bytes_of(const detail::Array& array) {
    return {static_cast<std::byte*>(const_cast<void*>(array.data)), array.bytes};
  }

  std::vector<Copy> copies_;
};

}  // namespace

Geometry plan_launch(const LaunchOptions& options, BlockLimits limits,
                     const std::string& signature) {
  const auto refuse = [&](ErrorCode code, std::string cause, std::string hint) {
    return Error{{.code = code,
                  .operation = "launch " + signature,
                  .cause = std::move(cause),
                  .hint = std::move(hint)}};
  };
  if (options.threads ? options.grid.has_value() : !options.block) {
    throw refuse(ErrorCode::invalid_argument,
                 options.threads ? "it was given both threads and a grid" : "its size is not given",
                 "Give threads, or a grid and a block");
  }
  const Dimensions block =
      options.block ? *options.block : block_for(*options.threads, limits.best);
  const std::uint64_t size = block.x * block.y * block.z;
  if (!fits(block, largest_block) || size == 0 || size > limits.most) {
    throw refuse(ErrorCode::out_of_range, fmt::format("its block is {}", text_of(block)),
                 fmt::format("Give it 1 to {} threads, and at most {} along z", limits.most,
                             largest_block.z));
  }
  const Dimensions grid = options.threads ? Dimensions{base::divide_up(options.threads->x, block.x),
                                                       base::divide_up(options.threads->y, block.y),
                                                       base::divide_up(options.threads->z, block.z)}
                                          : options.grid.value_or(1);
  if (!fits(grid, largest_grid)) {
    throw refuse(
        ErrorCode::out_of_range,
        fmt::format("its grid is {}, and the largest is {}", text_of(grid), text_of(largest_grid)),
        "Put the long axis first, or let each thread do more");
  }
  return {.grid = grid, .block = block};
}

Function::Loaded Function::load() const {
  constexpr const char* operation = "load a kernel";
  const cuda::ContextScope cuda{device()};
  CUcontext context = nullptr;
  check(cuda->context_current(&context), operation);
  CUfunction handle = nullptr;
  check(cuda->module_function(&handle, image_->handle(), symbol_.c_str()), operation);
  int threads = 0;
  int fixed = 0;
  int registers = 0;
  check(cuda->function_attribute(&registers, CU_FUNC_ATTRIBUTE_NUM_REGS, handle), operation);
  check(cuda->function_attribute(&threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle),
        operation);
  check(cuda->function_attribute(&fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle), operation);
  // A kernel must opt in to more than 48 KiB of shared memory. That only raises its limit: each
  // launch still takes just what it asks for.
  constexpr int without_opt_in = 48 * 1024;
  const int all = cuda::attribute(device(), CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  const bool has_more =
      all > without_opt_in &&
      cuda->function_set_attribute(handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                   all - fixed) == CUDA_SUCCESS;
  return {.context = context,
          .handle = handle,
          .limits = {.most = static_cast<std::uint64_t>(threads),
                     .best = best_block_size(cuda::driver(), handle, 0)},
          .registers = static_cast<std::size_t>(registers),
          .static_shared_bytes = static_cast<std::size_t>(fixed),
          .shared_bytes_at_most =
              static_cast<std::size_t>(std::max((has_more ? all : without_opt_in) - fixed, 0))};
}

Geometry Function::plan(const cuda::Driver& cuda, const Loaded& loaded,
                        const LaunchOptions& options) const {
  if (options.shared_bytes > loaded.shared_bytes_at_most) {
    throw Error{{.code = ErrorCode::out_of_range,
                 .operation = "launch " + signature_.text,
                 .cause = fmt::format("it asks for {} bytes of shared memory, and can have {}",
                                      options.shared_bytes, loaded.shared_bytes_at_most)}};
  }
  BlockLimits limits = loaded.limits;
  if (options.shared_bytes > 0 && !options.block) {
    limits.best = best_block_size(cuda, loaded.handle, options.shared_bytes);
  }
  return plan_launch(options, limits, signature_.text);
}

void Function::launch(const LaunchOptions& options, std::span<const Argument> arguments) const {
  PackedArguments packed{signature_, arguments};
  const cuda::Driver& cuda = cuda::driver();
  const Loaded& loaded = this->loaded();
  // A framework leaves the context current, and asking costs less than a push and a pop.
  CUcontext current = nullptr;
  check(cuda.context_current(&current), "find the thread's context");
  std::optional<cuda::ContextScope> scope;
  if (current != loaded.context) scope.emplace(device());
  const Geometry geometry = plan(cuda, loaded, options);
  Copies copies{packed, device()};
  const StreamView stream = options.stream.value_or(cuda::default_stream(device()));
  if (stream.device() != device()) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "launch " + signature_.text,
                 .cause = fmt::format("the stream is on {}, and the module is for {}",
                                      to_string(stream.device()), to_string(device())),
                 .hint = "Make the module with that device"}};
  }
  copies.upload(stream);
  if (!geometry.is_empty()) {
    const auto narrow = [](std::uint64_t size) { return static_cast<unsigned>(size); };
    const auto [grid, block] = geometry;
    const CUresult result =
        cuda.launch(loaded.handle, narrow(grid.x), narrow(grid.y), narrow(grid.z), narrow(block.x),
                    narrow(block.y), narrow(block.z), narrow(options.shared_bytes),
                    cuda::handle(stream), packed.places(), nullptr);
    if (result != CUDA_SUCCESS) check(result, "launch " + signature_.text);
  }
  copies.download(stream);
}

double Function::occupancy(Dimensions block, std::size_t shared_bytes) const {
  const cuda::ContextScope cuda{device()};
  const Dimensions checked =
      plan(cuda::driver(), loaded(), {.block = block, .shared_bytes = shared_bytes}).block;
  const std::uint64_t threads = checked.x * checked.y * checked.z;
  int blocks = 0;
  check(cuda->resident_blocks(&blocks, loaded().handle, static_cast<int>(threads), shared_bytes),
        "compute a kernel's occupancy");
  // A partial warp takes the place of a whole one.
  return blocks * static_cast<double>(base::align_up(threads, warp)) /
         cuda::attribute(device(), CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
}

}  // namespace compute

void Kernel::launch(const LaunchOptions& options, std::span<const Argument> arguments) const {
  function_->launch(options, arguments);
}

const std::string& Kernel::signature() const noexcept { return function_->signature().text; }

Device Kernel::device() const noexcept { return function_->device(); }

std::size_t Kernel::registers() const { return function_->registers(); }

std::size_t Kernel::shared_bytes() const { return function_->shared_bytes(); }

double Kernel::occupancy(Dimensions block, std::size_t dynamic_shared_bytes) const {
  return function_->occupancy(block, dynamic_shared_bytes);
}

}  // namespace headrace
