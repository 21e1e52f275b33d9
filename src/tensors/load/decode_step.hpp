#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tensors/load/block_plan.hpp"
#include "tensors/load/step.hpp"
#include "transfer/run/scratch_pool.hpp"

namespace headrace::tensors {

/// Decodes the blocks of compressed tensors as they are loaded. It fails the transfer for one that
/// is damaged.
///
/// A block that a read takes whole and as it is gets decoded into its place. Any other is decoded
/// into scratch, from where a `LoadStep` delivers it.
///
/// A kernel takes as long for one block as for a few hundred. So on a GPU, tasks wait in scratch
/// until they make a batch, which is decoded while the next one arrives.
class DecodeStep final : public transfer::Step {
 public:
  /// `plan` has been cut into runs. The tags of its reads are those of `delivery`.
  DecodeStep(BlockPlan plan, std::shared_ptr<LoadStep> delivery, bool verifies,
             transfer::ScratchPool& pool);
  ~DecodeStep() override;

  [[nodiscard]] bool delivers() const noexcept override { return true; }
  [[nodiscard]] bool has_scratch() const noexcept override { return true; }
  void place(std::span<transfer::Piece> pieces, Device device) override;
  void run(std::span<const transfer::Part> parts) override;
  void launch(std::span<const transfer::Part> /*parts*/, std::span<std::byte> /*arguments*/,
              StreamView /*stream*/) override {}
  void collect(std::span<const transfer::Part> parts, std::span<std::byte> arguments,
               StreamView stream) override;
  void verify() const override;
  void add_to(Report& report) const override;

 private:
  using Block = BlockPlan::Block;
  using Lease = transfer::ScratchPool::Lease;

  /// Runs that have arrived on a GPU.
  struct Batch {
    std::size_t runs = 0;
    std::vector<Block> blocks{};
    std::vector<Lease> stored_scratch{};
    std::vector<Lease> plain_scratch{};
  };

  /// The latest launch that decodes into the caller's memory.
  struct Launch {
    std::vector<Block> blocks;
    Event done;
    std::vector<Lease> stored_scratch{};
  };

  [[nodiscard]] std::optional<Batch> add_to_batch(std::span<const transfer::Part> parts);
  void decode(Batch& batch, std::span<std::byte> arguments, StreamView stream);
  void decode_and_deliver(Batch& batch, std::span<std::byte> arguments, StreamView stream);
  void start_launch(std::span<const Block> blocks, StreamView stream);
  void finish_launch();
  [[nodiscard]] std::span<codec::BlockDecoding> decodings() const noexcept;
  void note_faults(std::span<const Block> blocks);
  [[nodiscard]] std::byte* destination_of(const Block& block, std::size_t alignment) const;
  void note_fault(const Block& block, codec::BlockFault fault);

  BlockPlan plan_;
  std::shared_ptr<LoadStep> delivery_;
  bool verifies_;
  transfer::ScratchPool* pool_;
  std::vector<Lease> placed_;  // By run, for each that is the first in its scratch.

  std::mutex batch_mutex_;
  Batch batch_;
  std::size_t arrived_runs_ = 0;

  std::mutex launch_mutex_;
  Lease decodings_;
  std::optional<Launch> launch_;
  std::size_t launched_runs_ = 0;

  std::mutex fault_mutex_;
  /// For each read with a fault, where its first damaged block starts, and what is wrong.
  std::map<std::uint32_t, std::pair<std::uint64_t, codec::BlockFault>> faults_;
};

}  // namespace headrace::tensors
