#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include <headrace/model.hpp>

#include "base/clock.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/load/block_plan.hpp"
#include "tensors/load/step.hpp"
#include "transfer/runtime.hpp"

namespace headrace::tensors {

/// Turns reads into the extents and the step of one device's request. Either all of its tensors
/// are in blocks, or none is.
class LoadPlan {
 public:
  explicit LoadPlan(std::shared_ptr<const Catalog> catalog,
                    base::Clock::time_point start = base::Clock::now());

  /// `number` says which tensor of the catalog it is, and the read's name is not looked at.
  /// Gives its tag.
  std::uint32_t add(std::size_t number, const TensorRead& read);

  /// More memory, on any device, for what has that tag. The caller has checked its size.
  void add_copy(std::uint32_t tag, std::span<std::byte> memory);

  /// The GPUs whose queued work may be using the copies' memory. The request does not follow it.
  [[nodiscard]] const std::set<Device>& users_of_copies() const noexcept {
    return users_of_copies_;
  }

  [[nodiscard]] transfer::Request request(const Engine& engine, bool verifies, Casting casting) &&;

 private:
  std::uint32_t source_of(std::size_t file);
  void add_inflater(const TensorInfo& tensor, const Deflated& deflated);
  void require_unchanged(std::size_t file) const;

  base::Clock::time_point start_;
  std::shared_ptr<const Catalog> catalog_;
  std::vector<std::optional<std::uint32_t>> source_numbers_;  // By file, for those that are used.
  std::vector<std::shared_ptr<storage::Source>> sources_;
  std::vector<transfer::Piece> pieces_;
  BlockPlan blocks_;                  // For compressed tensors, which have no other extents.
  std::vector<Delivery> deliveries_;  // By tag, like the targets.
  std::vector<std::span<std::byte>> targets_;
  std::set<Device> users_of_copies_;
};

/// For each read, the index of its *original*: of those that want the same bytes in the same form,
/// the one that is read from storage. `numbers` says which of `tensors` each read is of, and
/// `devices` where its memory is. Pure.
///
/// A GPU goes before the host, since it may reach the other GPUs directly. GPUs that want the same
/// take equal shares in turn, or one PCIe link would have to carry every copy.
[[nodiscard]] std::vector<std::size_t> originals_of(std::span<const TensorRead> reads,
                                                    std::span<const std::size_t> numbers,
                                                    std::span<const Device> devices,
                                                    std::span<const TensorInfo> tensors);

/// Plans one request for each device that is read to, and another for its stored views, and starts
/// them as one transfer.
[[nodiscard]] Transfer start_load(const std::shared_ptr<const Catalog>& catalog,
                                  std::span<const TensorRead> reads, const Engine& engine,
                                  const TransferOptions& options, transfer::Caller caller);

}  // namespace headrace::tensors
