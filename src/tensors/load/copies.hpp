#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "cuda/copier.hpp"
#include "transfer/request/steps.hpp"

// Fills several memories from one read of storage.
namespace headrace::tensors {

/// The copies of the memory that one tag fills.
struct Copies {
  std::span<const std::byte> original{};
  /// The sizes of a number in storage and in memory.
  unsigned stored_size = 1;
  unsigned result_size = 1;
  /// If not, each task writes all over the original, so that is copied only when it is complete.
  bool is_in_order = true;
  std::vector<cuda::Destination> destinations{};
  std::atomic<std::uint64_t> arrived_bytes{0};
};

using CopiesByTag = std::map<std::uint32_t, Copies>;

/// Runs another step, and then copies the task's bytes from their place to the further memories.
class CopyingStep final : public transfer::Step {
 public:
  /// The originals are on `home`.
  CopyingStep(std::shared_ptr<Step> first, CopiesByTag copies, Device home,
              cuda::CopierPool& copiers);

  [[nodiscard]] bool delivers() const noexcept override { return first_->delivers(); }
  void run(std::span<const transfer::Part> parts) override;
  void launch(std::span<const transfer::Part> parts, std::span<std::byte> arguments,
              StreamView stream) override;
  void collect(std::span<const transfer::Part> parts, std::span<std::byte> arguments,
               StreamView stream) override;
  void verify() const override { first_->verify(); }
  void add_to(Report& report) const override;

 private:
  void pass_on(std::span<const transfer::Part> parts);
  void add_copies(const transfer::Part& part, cuda::Copier& copier);

  std::shared_ptr<Step> first_;
  CopiesByTag copies_;
  Device home_;
  cuda::CopierPool* copiers_;
  Report summary_;
};

}  // namespace headrace::tensors
