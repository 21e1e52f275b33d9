#include "transfer/checksum_step.hpp"

#include <atomic>

#include "base/crc32c.hpp"
#include "cuda/kernels.hpp"

namespace headrace::transfer {
namespace {

static_assert(cuda::crc32c_result_size <= Step::mailbox_size);

class ChecksumStep final : public Step {
 public:
  explicit ChecksumStep(std::span<const std::byte> memory) : memory_{memory} {}

  void run(std::span<const Piece> pieces) override {
    add(part_for(pieces), base::crc32c::remainder(part_for(pieces)));
  }

  void launch(std::span<const Piece> pieces, std::span<std::byte> mailbox,
              StreamView stream) override {
    cuda::launch_crc32c(part_for(pieces), mailbox, stream);
  }

  void collect(std::span<const Piece> pieces, std::span<const std::byte> mailbox) override {
    add(part_for(pieces), cuda::collect_crc32c(part_for(pieces), mailbox));
  }

  void add_to(Report& report) const override {
    report.crc32c = base::crc32c::finish(remainder_.load(), memory_.size());
  }

 private:
  static std::span<const std::byte> part_for(std::span<const Piece> pieces) {
    return {pieces.front().memory, pieces.back().memory + pieces.back().length};
  }

  void add(std::span<const std::byte> part, std::uint32_t remainder) {
    const auto bytes_after =
        static_cast<std::uint64_t>(std::to_address(memory_.end()) - std::to_address(part.end()));
    remainder_ ^= base::crc32c::advance(remainder, bytes_after);
  }

  std::span<const std::byte> memory_;
  std::atomic<std::uint32_t> remainder_{0};
};

}  // namespace

std::unique_ptr<Step> checksum_step(std::span<const std::byte> memory) {
  return std::make_unique<ChecksumStep>(memory);
}

}  // namespace headrace::transfer
