#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <headrace/options.hpp>

#include "cuda/copier.hpp"
#include "cuda/kernels/parameters.hpp"
#include "tensors/catalog/catalog.hpp"
#include "transfer/request/steps.hpp"

namespace headrace::tensors {

/// Further memories, on any devices, that are filled from a read's own.
struct Copies {
  std::span<const std::byte> original{};
  std::vector<cuda::Destination> destinations{};
  std::atomic<std::uint64_t> arrived_bytes{0};
};

/// How the stored bytes of one read reach its memory. Its index is the tag of their extents.
struct Delivery {
  std::size_t tensor = 0;       ///< In the catalog.
  std::byte* memory = nullptr;  ///< What their extents count from.
  std::byte* origin = nullptr;  ///< Where their first number goes.
  DType dtype{};                ///< What they become.
  cuda::Conversion conversion{};
  std::unique_ptr<cuda::Order> order{};  ///< Null if they stay in order.
  bool is_whole = false;
  bool is_decoded = false;  ///< Whether they come from blocks, which have checksums of their own.
  std::unique_ptr<Copies> copies{};

  [[nodiscard]] bool is_plain() const noexcept {
    return conversion.from == conversion.to && !conversion.swaps && !order;
  }
};

/// Of the room for kernel arguments, the part for the checksums. The conversions have the rest.
inline std::size_t checksum_share(std::span<std::byte> arguments) {
  return arguments.size() / 8 * 3;
}

/// The error for a tensor whose bytes gave the checksum `found`.
[[nodiscard]] Error damage_error(std::string path, const Entry& tensor, std::uint32_t found);

inline constexpr const char* damage_hint =
    "Get a new copy of the file, or turn `verify` off to take it as it is";

/// Checks tensors against their stored checksums as they are loaded, converts them and copies them
/// on. It fails the transfer for a damaged tensor, and for a value that overflows in a checked
/// cast. For compressed tensors, it takes what a `DecodeStep` has decoded and checked.
class LoadStep final : public transfer::Step {
 public:
  LoadStep(std::shared_ptr<const Catalog> catalog, std::vector<Delivery> deliveries, bool verifies,
           Casting casting = Casting::checked);

  /// Chooses how each copy leaves `home`, which is where the originals are.
  void route_copies(Device home, cuda::CopierPool& copiers);

  /// A step that delivers takes every tensor number by number, the plain ones too.
  [[nodiscard]] std::uint32_t granule_of(std::uint32_t tag) const noexcept {
    return delivers_ ? size_of(deliveries_[tag].conversion.from) : 1;
  }

  [[nodiscard]] bool delivers() const noexcept override { return delivers_; }
  [[nodiscard]] bool is_idle() const noexcept override {
    return !delivers_ && checksums_.bytes() == 0 && copiers_ == nullptr;
  }
  void run(std::span<const transfer::Part> parts) override;
  void launch(std::span<const transfer::Part> parts, std::span<std::byte> arguments,
              StreamView stream) override;
  void collect(std::span<const transfer::Part> parts, std::span<std::byte> arguments,
               StreamView stream) override;
  void verify() const override;
  void add_to(Report& report) const override;

  /// Launches, waits and collects, for any number of parts that are each no larger than a task.
  void deliver(std::span<const transfer::Part> parts, std::span<std::byte> arguments,
               StreamView stream);

  /// Whether the bytes with that tag go to their places as they are.
  [[nodiscard]] bool is_plain(std::uint32_t tag) const noexcept {
    return deliveries_[tag].is_plain();
  }

  [[nodiscard]] bool has_copies() const noexcept { return copiers_ != nullptr; }

  /// Makes the copies of parts that have reached their places.
  void copy_on(std::span<const transfer::Part> parts);

  /// For the tags of damaged tensors. `flaw` says what is wrong with the first.
  [[nodiscard]] Error damage_error(std::span<const std::size_t> tags, std::string_view flaw,
                                   std::string hint = damage_hint) const;

 private:
  [[nodiscard]] const TensorInfo& tensor_of(const Delivery& delivery) const noexcept {
    return catalog_->tensors[delivery.tensor];
  }
  [[nodiscard]] bool checks(const Delivery& delivery) const noexcept {
    return verifies_ && delivery.is_whole && !delivery.is_decoded &&
           tensor_of(delivery).has_checksum;
  }
  [[nodiscard]] std::vector<std::span<const std::byte>> checked_wholes() const;
  [[nodiscard]] std::uint64_t first_index_of(const transfer::Part& part) const;
  void convert(const transfer::Part& part);
  void launch_conversions(std::span<const transfer::Part> parts, std::span<std::byte> arguments,
                          StreamView stream) const;
  void collect_overflows(std::span<const transfer::Part> parts, std::span<std::byte> arguments);
  void add_copies(const transfer::Part& part, cuda::Copier& copier) const;
  void require_no_damage() const;
  void require_no_overflow() const;

  std::shared_ptr<const Catalog> catalog_;
  std::vector<Delivery> deliveries_;
  bool verifies_;
  bool delivers_;
  bool checks_casts_;
  transfer::ChecksumStep checksums_;
  std::vector<std::atomic<bool>> overflows_;  // By tag.
  Device home_;
  cuda::CopierPool* copiers_ = nullptr;  // Null if there are no copies.
  Report of_copies_;
};

}  // namespace headrace::tensors
