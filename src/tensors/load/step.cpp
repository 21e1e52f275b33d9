#include "tensors/load/step.hpp"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <utility>

#include <fmt/core.h>

#include "base/size.hpp"
#include "cuda/driver.hpp"
#include "cuda/kernels.hpp"
#include "cuda/peers.hpp"
#include "tensors/load/host_conversion.hpp"
#include "transfer/job/outcome.hpp"

namespace headrace::tensors {
namespace {

using transfer::Part;

constexpr cuda::Order in_order{};

/// The stored bytes that one block converts.
constexpr std::size_t run_size = 8 * base::kib;

/// The conversions' part of the kernel arguments.
struct ConversionArguments {
  std::span<cuda::NumberRun> runs;
  bool* overflows;  ///< One for each run.
};

ConversionArguments conversion_share(std::span<std::byte> arguments) {
  const std::span share = arguments.subspan(checksum_share(arguments));
  const std::size_t count = share.size() / (sizeof(cuda::NumberRun) + sizeof(bool));
  return {{reinterpret_cast<cuda::NumberRun*>(share.data()), count},
          reinterpret_cast<bool*>(share.last(count).data())};
}

bool can_overflow(const Delivery& delivery) {
  return cuda::CheckedConversion{delivery.conversion}.is_needed();
}

const cuda::Order& order_of(const Delivery& delivery) {
  return delivery.order ? *delivery.order : in_order;
}

Error damaged_tensor(std::string path, std::string_view name, std::string_view flaw,
                     std::string hint) {
  return Error{{.code = ErrorCode::bad_checksum,
                .operation = "load",
                .path = std::move(path),
                .cause = fmt::format("the tensor {} is damaged: {}", quote_name(name), flaw),
                .hint = std::move(hint)}};
}

std::string checksum_flaw(std::uint32_t found, const Encoding& encoding) {
  return fmt::format("its checksum is {:08x}, but {:08x} was stored", found, encoding.checksum);
}

bool needs_delivering(const Delivery& delivery) {
  return delivery.is_decoded || !delivery.is_plain();
}

}  // namespace

Error damage_error(std::string path, const Entry& tensor, std::uint32_t found) {
  return damaged_tensor(std::move(path), tensor.info.name, checksum_flaw(found, tensor.encoding),
                        damage_hint);
}

LoadStep::LoadStep(std::shared_ptr<const Catalog> catalog, std::vector<Delivery> deliveries,
                   bool verifies, Casting casting)
    : catalog_{std::move(catalog)},
      deliveries_{std::move(deliveries)},
      verifies_{verifies},
      delivers_{std::ranges::any_of(deliveries_, needs_delivering)},
      checks_casts_{delivers_ && casting == Casting::checked &&
                    std::ranges::any_of(deliveries_, can_overflow)},
      checksums_{polynomial_of(catalog_->format), checked_wholes(), !delivers_},
      overflows_(checks_casts_ ? deliveries_.size() : 0) {}

void LoadStep::route_copies(Device home, cuda::CopierPool& copiers) {
  home_ = home;
  std::set<std::string> notes;
  for (const Delivery& delivery : deliveries_) {
    if (!delivery.copies) continue;
    copiers_ = &copiers;
    for (auto& [memory, device, crossing] : delivery.copies->destinations) {
      crossing = cuda::crossing_between(home, device, memory);
      of_copies_.routes[std::string{to_string(crossing)}] += delivery.copies->original.size();
      of_copies_.bytes += delivery.copies->original.size();
      of_copies_.stored_bytes = of_copies_.bytes;
      if (auto note = cuda::note_on(crossing, home, device)) notes.insert(std::move(*note));
    }
  }
  of_copies_.notes.assign(notes.begin(), notes.end());
}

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
  if ((position | part.bytes.size()) % size != 0) throw std::logic_error{"a task cuts a number"};
  return position / size;
}

void LoadStep::run(std::span<const Part> parts) {
  checksums_.run(parts);
  if (delivers_) {
    for (const Part& part : parts) convert(part);
  }
  copy_on(parts);
}

void LoadStep::convert(const Part& part) {
  const Delivery& delivery = deliveries_[part.tag];
  if (convert_on_host(delivery.conversion, part.bytes, first_index_of(part), delivery.origin,
                      order_of(delivery), checks_casts_)) {
    overflows_[part.tag] = true;
  }
}

void LoadStep::launch(std::span<const Part> parts, std::span<std::byte> arguments,
                      StreamView stream) {
  if (!delivers_) return checksums_.launch(parts, arguments, stream);
  checksums_.launch(parts, arguments.first(checksum_share(arguments)), stream);
  launch_conversions(parts, arguments, stream);
}

void LoadStep::launch_conversions(std::span<const Part> parts, std::span<std::byte> arguments,
                                  StreamView stream) const {
  const ConversionArguments share = conversion_share(arguments);
  std::size_t launched = 0;
  std::size_t count = 0;
  const cuda::Order* order = &in_order;
  const auto launch_the_rest = [&] {
    cuda::launch_convert(share.runs.subspan(launched, count - launched), *order, stream,
                         checks_casts_ ? share.overflows + launched : nullptr);
    launched = count;
  };
  for (const Part& part : parts) {
    const Delivery& delivery = deliveries_[part.tag];
    if (&order_of(delivery) != order) {
      launch_the_rest();
      order = &order_of(delivery);
    }
    const unsigned size = size_of(delivery.conversion.from);
    for (std::size_t at = 0; at < part.bytes.size(); at += run_size) {
      if (count == share.runs.size())
        throw std::logic_error{"the kernel arguments have no room for a run"};
      share.overflows[count] = false;
      share.runs[count++] = {
          .stored = cuda::device_pointer(part.bytes.data()) + at,
          .origin = cuda::device_pointer(delivery.origin),
          .first_index = first_index_of(part) + (at / size),
          .count = static_cast<unsigned>(std::min(run_size, part.bytes.size() - at) / size),
          .conversion = delivery.conversion};
    }
  }
  launch_the_rest();
}

void LoadStep::collect(std::span<const Part> parts, std::span<std::byte> arguments,
                       StreamView stream) {
  checksums_.collect(parts, arguments, stream);
  if (checks_casts_) collect_overflows(parts, arguments);
  copy_on(parts);
}

void LoadStep::deliver(std::span<const Part> parts, std::span<std::byte> arguments,
                       StreamView stream) {
  while (!parts.empty()) {
    std::size_t room = conversion_share(arguments).runs.size();
    std::size_t count = 0;
    for (; count < parts.size(); ++count) {
      const std::size_t runs = base::divide_up(parts[count].bytes.size(), run_size);
      if (runs > room) break;
      room -= runs;
    }
    launch(parts.first(count), arguments, stream);
    stream.synchronize();
    collect(parts.first(count), arguments, stream);
    parts = parts.subspan(count);
  }
}

void LoadStep::collect_overflows(std::span<const Part> parts, std::span<std::byte> arguments) {
  const bool* next = conversion_share(arguments).overflows;
  for (const Part& part : parts) {
    const std::span of_part{next, base::divide_up(part.bytes.size(), run_size)};
    if (std::ranges::count(of_part, true) > 0) overflows_[part.tag] = true;
    next += of_part.size();
  }
}

void LoadStep::copy_on(std::span<const Part> parts) {
  if (copiers_ == nullptr) return;
  copiers_->copy([&](cuda::Copier& copier) {
    for (const Part& part : parts) add_copies(part, copier);
  });
}

void LoadStep::add_copies(const Part& part, cuda::Copier& copier) const {
  const Delivery& delivery = deliveries_[part.tag];
  if (!delivery.copies) return;
  auto& [original, destinations, arrived_bytes] = *delivery.copies;
  const auto in_memory = [&](std::uint64_t stored) {
    return stored * size_of(delivery.conversion.to) / size_of(delivery.conversion.from);
  };
  if (!delivery.order) {
    const auto offset = in_memory(static_cast<std::uint64_t>(part.place - original.data()));
    copier.add(original.subspan(offset, in_memory(part.bytes.size())), home_, destinations, offset);
  } else if (in_memory(arrived_bytes += part.bytes.size()) == original.size()) {
    // Each task writes all over a reordered original, so that is copied once it is complete.
    copier.add(original, home_, destinations, 0);
  }
}

// Damage comes first, since it may be the cause of an overflow.
void LoadStep::verify() const {
  require_no_damage();
  require_no_overflow();
}

void LoadStep::require_no_overflow() const {
  const auto is_set = [](const std::atomic<bool>& flag) { return flag.load(); };
  const auto found = std::ranges::find_if(overflows_, is_set);
  if (found == overflows_.end()) return;
  const Delivery& first = deliveries_[static_cast<std::size_t>(found - overflows_.begin())];
  const TensorInfo& tensor = tensor_of(first);
  std::string cause =
      fmt::format("the {} tensor {} has a value that {} cannot hold", to_string(tensor.dtype),
                  quote_name(tensor.name), to_string(first.dtype));
  if (const auto others = std::count_if(found + 1, overflows_.end(), is_set); others > 0) {
    cause += fmt::format(", and values overflow in {} more", others);
  }
  throw Error{
      {.code = ErrorCode::unsupported,
       .operation = "load",
       .path = catalog_->paths[tensor.file],
       .cause = std::move(cause),
       .hint = "Load it as it is stored, or set `casting` to \"unsafe\" to let it overflow"}};
}

void LoadStep::require_no_damage() const {
  std::vector<std::size_t> damaged;
  for (std::size_t tag = 0; tag < deliveries_.size(); ++tag) {
    const Delivery& delivery = deliveries_[tag];
    if (checks(delivery) &&
        checksums_.checksum_of(tag) != catalog_->encodings[delivery.tensor].checksum) {
      damaged.push_back(tag);
    }
  }
  if (damaged.empty()) return;
  const std::size_t first = damaged.front();
  throw damage_error(damaged, checksum_flaw(checksums_.checksum_of(first),
                                            catalog_->encodings[deliveries_[first].tensor]));
}

Error LoadStep::damage_error(std::span<const std::size_t> tags, std::string_view flaw,
                             std::string hint) const {
  std::string flaws{flaw};
  if (tags.size() > 1) {
    flaws += fmt::format("; so is {}, with {} damaged in all",
                         quote_name(tensor_of(deliveries_[tags[1]]).name), tags.size());
  }
  const TensorInfo& first = tensor_of(deliveries_[tags.front()]);
  return damaged_tensor(catalog_->paths[first.file], first.name, flaws, std::move(hint));
}

void LoadStep::add_to(Report& report) const {
  report.verified_bytes += checksums_.bytes();
  if (copiers_ != nullptr) transfer::add_report(report, of_copies_);
}

}  // namespace headrace::tensors
