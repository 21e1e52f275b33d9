#include "tensors/load/decode_step.hpp"

#include <algorithm>
#include <functional>

#include <fmt/core.h>

#include "base/size.hpp"
#include "codec/codec.hpp"
#include "cuda/context.hpp"
#include "cuda/kernels.hpp"
#include "cuda/ordering.hpp"
#include "transfer/plan/plan.hpp"

namespace headrace::tensors {
namespace {

/// So many tasks have about as many blocks as a large GPU decodes at once.
constexpr std::size_t tasks_in_batch = 16;
constexpr std::size_t blocks_in_batch = 4096;

/// A slice with a step has a part for each number, so parts are delivered a few at a time.
constexpr std::size_t parts_at_once = 4096;

/// Collects what reads take of decoded blocks, and hands it on in portions.
class PartQueue {
 public:
  using Deliver = std::function<void(std::span<const transfer::Part>)>;

  PartQueue(const BlockPlan& plan, Deliver deliver) : plan_{&plan}, deliver_{std::move(deliver)} {}

  void add(const BlockPlan::Block& block, const std::byte* plain) {
    plan_->for_each_part(block, plain, [this](const transfer::Part& part) {
      parts_.push_back(part);
      if (parts_.size() == parts_at_once) flush();
    });
  }

  void flush() {
    deliver_(parts_);
    parts_.clear();
  }

 private:
  const BlockPlan* plan_;
  Deliver deliver_;
  std::vector<transfer::Part> parts_;
};

codec::BlockDecoding decoding_of(const BlockPlan::Block& block, const std::byte* plain) {
  return {.stored = cuda::device_pointer(block.stored),
          .plain = cuda::device_pointer(plain),
          .code = block.code,
          .plain_size = block.plain_size,
          .fault = codec::BlockFault::none};
}

bool try_keep_all(std::span<transfer::ScratchPool::Lease> scratch) {
  return std::ranges::all_of(scratch, &transfer::ScratchPool::Lease::try_keep);
}

}  // namespace

DecodeStep::DecodeStep(BlockPlan plan, std::shared_ptr<LoadStep> delivery, bool verifies,
                       transfer::ScratchPool& pool)
    : plan_{std::move(plan)},
      delivery_{std::move(delivery)},
      verifies_{verifies},
      pool_{&pool},
      placed_(plan_.run_count()) {}

// A failed transfer ends with its step, so the last kernel must not outlive that.
DecodeStep::~DecodeStep() {
  if (!launch_) return;
  cuda::release_on(launch_->done.device(),
                   [&](const auto& cuda) { cuda->event_synchronize(cuda::handle(launch_->done)); });
}

/// Null unless the block can be decoded straight into the caller's memory.
std::byte* DecodeStep::destination_of(const Block& block, std::size_t alignment) const {
  std::byte* const place = delivery_->is_plain(block.read) ? plan_.place_of(block) : nullptr;
  return base::address_of(place) % alignment == 0 ? place : nullptr;
}

void DecodeStep::run(std::span<const transfer::Part> parts) {
  std::vector<Block> blocks;
  for (const transfer::Part& run : parts) plan_.append_blocks(run, blocks);
  std::vector<std::byte> scratch;
  std::vector<transfer::Part> in_place;
  PartQueue taken{plan_, [this](auto some) { delivery_->run(some); }};
  for (const Block& block : blocks) {
    std::byte* const place = destination_of(block, 1);
    if (place == nullptr && scratch.size() < block.plain_size) scratch.resize(block.plain_size);
    const std::span plain{place != nullptr ? place : scratch.data(), block.plain_size};
    note_fault(block, codec::decode(block.code, block.stored, plain, verifies_));
    if (place != nullptr) {
      in_place.push_back({block.read, place, plain});
    } else {
      taken.add(block, plain.data());
      taken.flush();
    }
  }
  delivery_->copy_on(in_place);
}

// A run lies as far into a block of storage as in its file, which is what cuFile asks for.
void DecodeStep::place(std::span<transfer::Piece> pieces, Device device) {
  std::span<std::byte> room;
  std::uint32_t first_run = 0;
  for (transfer::Piece& run : pieces) {
    if (run.length > room.size()) {
      first_run = run.tag;
      placed_[first_run] = pool_->lend_scratch(device);
      room = placed_[first_run].span().subspan(run.offset % storage::block_size);
    }
    run.memory = room.data();
    run.allocation = first_run;
    room = room.subspan(run.length);
  }
}

void DecodeStep::collect(std::span<const transfer::Part> parts, std::span<std::byte> arguments,
                         StreamView stream) {
  std::optional<Batch> batch = add_to_batch(parts);
  if (!batch) return;
  const std::scoped_lock lock{launch_mutex_};
  try {
    decode(*batch, arguments, stream);
  } catch (...) {
    cuda::quiesce(stream);  // The batch's scratch is about to go back to the pool.
    throw;
  }
}

/// Gives the batch if it is full, is the last, or has no room to wait in.
std::optional<DecodeStep::Batch> DecodeStep::add_to_batch(std::span<const transfer::Part> parts) {
  const std::scoped_lock lock{batch_mutex_};
  for (const transfer::Part& run : parts) {
    plan_.append_blocks(run, batch_.blocks);
    if (placed_[run.tag]) batch_.stored_scratch.push_back(std::move(placed_[run.tag]));
  }
  batch_.runs += parts.size();
  arrived_runs_ += parts.size();
  const bool wants_more = arrived_runs_ < plan_.run_count() &&
                          batch_.stored_scratch.size() < tasks_in_batch &&
                          batch_.blocks.size() < blocks_in_batch;
  if (wants_more && try_keep_all(batch_.stored_scratch)) return std::nullopt;
  return std::exchange(batch_, {});
}

/// This leaves the last launch running, unless it ends the transfer or its scratch is needed.
void DecodeStep::decode(Batch& batch, std::span<std::byte> arguments, StreamView stream) {
  finish_launch();
  if (!decodings_) decodings_ = pool_->lend_arguments(stream.device());
  const auto whole = std::ranges::partition(batch.blocks, [this](const Block& block) {
    return destination_of(block, codec::block_alignment) == nullptr;
  });
  const std::vector<Block> in_place{whole.begin(), whole.end()};
  batch.blocks.erase(whole.begin(), whole.end());
  decode_and_deliver(batch, arguments, stream);
  for (std::span rest{in_place}; !rest.empty();) {
    const std::size_t count = std::min(rest.size(), decodings().size());
    finish_launch();
    start_launch(rest.first(count), stream);
    rest = rest.subspan(count);
  }
  launched_runs_ += batch.runs;
  if (launch_ && launched_runs_ < plan_.run_count() && try_keep_all(batch.stored_scratch)) {
    launch_->stored_scratch = std::move(batch.stored_scratch);
  } else {
    finish_launch();
  }
}

/// Decodes as many of the batch's blocks at a time as fit in the scratch of `tasks_in_batch` tasks.
void DecodeStep::decode_and_deliver(Batch& batch, std::span<std::byte> arguments,
                                    StreamView stream) {
  PartQueue taken{plan_, [&](auto some) { delivery_->deliver(some, arguments, stream); }};
  for (std::span<const Block> rest{batch.blocks}; !rest.empty(); batch.plain_scratch.clear()) {
    std::vector<const std::byte*> places;
    std::span<std::byte> room;
    for (const Block& block : rest.first(std::min(rest.size(), decodings().size()))) {
      if (block.plain_size > room.size()) {
        if (batch.plain_scratch.size() == tasks_in_batch) break;
        room = batch.plain_scratch.emplace_back(pool_->lend_scratch(stream.device())).span();
      }
      decodings()[places.size()] = decoding_of(block, room.data());
      places.push_back(room.data());
      room = room.subspan(base::align_up(block.plain_size, codec::block_alignment));
    }
    cuda::launch_decode(decodings().first(places.size()), verifies_, stream);
    for (std::size_t i = 0; i < places.size(); ++i) taken.add(rest[i], places[i]);
    taken.flush();
    note_faults(rest.first(places.size()));
    rest = rest.subspan(places.size());
  }
}

void DecodeStep::start_launch(std::span<const Block> blocks, StreamView stream) {
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    decodings()[i] = decoding_of(blocks[i], plan_.place_of(blocks[i]));
  }
  Event done{stream.device()};
  cuda::launch_decode(decodings().first(blocks.size()), verifies_, stream);
  done.record(stream);
  launch_.emplace(Launch{{blocks.begin(), blocks.end()}, std::move(done)});
}

void DecodeStep::finish_launch() {
  if (!launch_) return;
  cuda::await(launch_->done);
  const std::vector<Block> blocks = std::move(launch_->blocks);
  launch_.reset();
  note_faults(blocks);
  if (!delivery_->has_copies()) return;
  std::vector<transfer::Part> decoded;
  for (const Block& block : blocks) {
    std::byte* const place = plan_.place_of(block);
    decoded.push_back({block.read, place, {place, block.plain_size}});
  }
  delivery_->copy_on(decoded);
}

std::span<codec::BlockDecoding> DecodeStep::decodings() const noexcept {
  const std::span memory = decodings_.span();
  return {reinterpret_cast<codec::BlockDecoding*>(memory.data()),
          memory.size() / sizeof(codec::BlockDecoding)};
}

/// The kernel has run on these blocks.
void DecodeStep::note_faults(std::span<const Block> blocks) {
  for (std::size_t i = 0; i < blocks.size(); ++i) note_fault(blocks[i], decodings()[i].fault);
}

void DecodeStep::note_fault(const Block& block, codec::BlockFault fault) {
  if (fault == codec::BlockFault::none) return;
  const std::pair found{block.start, fault};
  const std::scoped_lock lock{fault_mutex_};
  auto& first = faults_.try_emplace(block.read, found).first->second;
  first = std::min(first, found);
}

// Damage comes first, since it may be the cause of an overflow.
void DecodeStep::verify() const {
  if (faults_.empty()) return delivery_->verify();
  std::vector<std::size_t> damaged;
  for (const auto& [read, fault] : faults_) damaged.push_back(read);
  const auto [start, fault] = faults_.begin()->second;
  const std::uint64_t number = start / codec::block_size;
  if (fault == codec::BlockFault::bad_checksum) {
    throw delivery_->damage_error(damaged, fmt::format("its block {} fails its checksum", number));
  }
  throw delivery_->damage_error(damaged, fmt::format("its block {} cannot be decoded", number),
                                "Get a new copy of the file");
}

// The engine has counted the stored bytes.
void DecodeStep::add_to(Report& report) const {
  report.bytes = report.bytes - plan_.stored_bytes() + plan_.plain_bytes();
  if (verifies_) report.verified_bytes += plan_.plain_bytes();
  delivery_->add_to(report);
}

}  // namespace headrace::tensors
