#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include <headrace/kernel.hpp>

#include "base/per_process.hpp"
#include "compute/kernels/image.hpp"
#include "compute/kernels/signature.hpp"
#include "cuda/context.hpp"

namespace headrace::compute {

struct Geometry {
  Dimensions grid;
  Dimensions block;

  [[nodiscard]] bool is_empty() const noexcept { return grid.x == 0 || grid.y == 0 || grid.z == 0; }
};

/// What one kernel allows on one GPU, in threads per block.
struct BlockLimits {
  std::uint64_t most;
  std::uint64_t best;  ///< By occupancy.
};

/// The grid and block for a launch of the kernel `signature`. Throws `invalid_argument` for options
/// that do not go together, and `out_of_range`.
[[nodiscard]] Geometry plan_launch(const LaunchOptions& options, BlockLimits limits,
                                   const std::string& signature);

/// The implementation of a `Kernel`. It loads its code when that is first needed.
class Function {
 public:
  Function(std::shared_ptr<const Image> image, std::string symbol, Signature signature)
      : image_{std::move(image)}, symbol_{std::move(symbol)}, signature_{std::move(signature)} {}

  void launch(const LaunchOptions& options, std::span<const Argument> arguments) const;

  [[nodiscard]] std::size_t registers() const { return loaded().registers; }
  [[nodiscard]] std::size_t shared_bytes() const { return loaded().static_shared_bytes; }
  [[nodiscard]] double occupancy(Dimensions block, std::size_t shared_bytes) const;

  [[nodiscard]] const Signature& signature() const noexcept { return signature_; }
  [[nodiscard]] Device device() const noexcept { return image_->device(); }

 private:
  struct Loaded {
    CUcontext context = nullptr;
    CUfunction handle = nullptr;
    BlockLimits limits{};
    std::size_t registers = 0;
    std::size_t static_shared_bytes = 0;
    std::size_t shared_bytes_at_most = 0;
  };

  [[nodiscard]] Loaded load() const;
  [[nodiscard]] const Loaded& loaded() const {
    return loaded_.get([&] { return load(); });
  }
  [[nodiscard]] Geometry plan(const cuda::Driver& cuda, const Loaded& loaded,
                              const LaunchOptions& options) const;

  std::shared_ptr<const Image> image_;
  std::string symbol_;
  Signature signature_;
  base::Lazy<Loaded> loaded_;
};

}  // namespace headrace::compute
