#include "tensors/load_step.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include <fmt/core.h>

#include "cuda/driver.hpp"
#include "cuda/kernels.hpp"
#include "tensors/host_conversion.hpp"

namespace headrace::tensors {
namespace {

using transfer::Part;

constexpr cuda::Order in_order{};

/// The stored bytes that one block converts.
constexpr std::size_t run_size = 8 * base::kib;

const cuda::Order& order_of(const Delivery& delivery) {
  return delivery.order ? *delivery.order : in_order;
}

}  // namespace

LoadStep::LoadStep(std::shared_ptr<const Catalog> catalog, std::vector<Delivery> deliveries,
                   bool verifies)
    : catalog_{std::move(catalog)},
      deliveries_{std::move(deliveries)},
      verifies_{verifies},
      delivers_{!std::ranges::all_of(deliveries_, &Delivery::is_plain)},
      checksums_{polynomial_of(catalog_->format), checked_wholes(), !delivers_} {}

std::vector<std::span<const std::byte>> LoadStep::checked_wholes() const {
  std::vector<std::span<const std::byte>> wholes;
  wholes.reserve(deliveries_.size());
  for (const Delivery& delivery : deliveries_) {
    wholes.emplace_back(delivery.memory, checks(delivery) ? tensor_of(delivery).bytes : 0);
  }
  return wholes;
}

std::uint64_t LoadStep::first_index_of(const Part& part) const {
  const auto position = static_cast<std::uint64_t>(part.place - deliveries_[part.tag].memory);
  const std::uint32_t size = granule_of(part.tag);
  if ((position | part.bytes.size()) % size != 0) throw std::logic_error{"a chunk cuts a number"};
  return position / size;
}

void LoadStep::run(std::span<const Part> parts) {
  checksums_.run(parts);
  if (!delivers_) return;
  for (const Part& part : parts) {
    const Delivery& delivery = deliveries_[part.tag];
    convert_on_host(delivery.conversion, part.bytes, first_index_of(part), delivery.origin,
                    order_of(delivery));
  }
}

void LoadStep::launch(std::span<const Part> parts, std::span<std::byte> mailbox,
                      StreamView stream) {
  if (!delivers_) return checksums_.launch(parts, mailbox, stream);
  checksums_.launch(parts, mailbox.first(checksum_share(mailbox)), stream);
  launch_conversions(parts, mailbox.subspan(checksum_share(mailbox)), stream);
}

void LoadStep::launch_conversions(std::span<const Part> parts, std::span<std::byte> mailbox,
                                  StreamView stream) const {
  std::span runs{reinterpret_cast<cuda::NumberRun*>(mailbox.data()),
                 mailbox.size() / sizeof(cuda::NumberRun)};
  std::size_t count = 0;
  const cuda::Order* order = &in_order;
  for (const Part& part : parts) {
    const Delivery& delivery = deliveries_[part.tag];
    if (&order_of(delivery) != order) {
      cuda::launch_convert(runs.first(count), *std::exchange(order, &order_of(delivery)), stream);
      runs = runs.subspan(std::exchange(count, 0));
    }
    const unsigned size = size_of(delivery.conversion.from);
    for (std::size_t at = 0; at < part.bytes.size(); at += run_size) {
      if (count == runs.size()) throw std::logic_error{"more runs than a mailbox holds"};
      runs[count++] = {
          .stored = cuda::device_pointer(part.bytes.data()) + at,
          .origin = cuda::device_pointer(delivery.origin),
          .first_index = first_index_of(part) + (at / size),
          .count = static_cast<unsigned>(std::min(run_size, part.bytes.size() - at) / size),
          .conversion = delivery.conversion};
    }
  }
  cuda::launch_convert(runs.first(count), *order, stream);
}

void LoadStep::collect(std::span<const Part> parts, std::span<std::byte> mailbox,
                       StreamView stream) {
  checksums_.collect(parts, mailbox, stream);
}

void LoadStep::verify() const {
  std::vector<std::size_t> damaged;
  for (std::size_t tag = 0; tag < deliveries_.size(); ++tag) {
    const Delivery& delivery = deliveries_[tag];
    if (checks(delivery) &&
        checksums_.checksum_of(tag) != catalog_->encodings[delivery.tensor].checksum) {
      damaged.push_back(tag);
    }
  }
  if (damaged.empty()) return;
  const Delivery& first = deliveries_[damaged.front()];
  std::string cause =
      fmt::format("the tensor {} is damaged: its checksum is {:08x}, but {:08x} was stored",
                  quote_name(tensor_of(first).name), checksums_.checksum_of(damaged.front()),
                  catalog_->encodings[first.tensor].checksum);
  if (damaged.size() > 1) {
    cause += fmt::format("; so is {}, with {} damaged in all",
                         quote_name(tensor_of(deliveries_[damaged[1]]).name), damaged.size());
  }
  throw Error{{.code = ErrorCode::bad_checksum,
               .operation = "load",
               .path = catalog_->paths[tensor_of(first).file],
               .cause = std::move(cause),
               .hint = "Get a new copy of the file, or turn `verify` off to take it as it is"}};
}

void LoadStep::add_to(Report& report) const {
  report.verified_bytes = checksums_.bytes();
  if (!verifies_) return;
  if (catalog_->has_void_checksums) {
    report.notes.emplace_back(
        "stored checksums were left unchecked: another program or version wrote the header");
  }
  const auto is_unchecked = [&](const Delivery& delivery) {
    return !delivery.is_whole && tensor_of(delivery).has_checksum;
  };
  const auto first = std::ranges::find_if(deliveries_, is_unchecked);
  if (first == deliveries_.end()) return;
  const auto others = std::count_if(first + 1, deliveries_.end(), is_unchecked);
  report.notes.push_back(fmt::format(
      "a checksum covers a whole tensor, so slices were left unchecked: {}{}",
      quote_name(tensor_of(*first).name), others > 0 ? fmt::format(" and {} more", others) : ""));
}

}  // namespace headrace::tensors
