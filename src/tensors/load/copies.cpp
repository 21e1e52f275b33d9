#include "tensors/load/copies.hpp"

#include <set>
#include <string>
#include <utility>

#include "cuda/peers.hpp"
#include "transfer/job/outcome.hpp"

namespace headrace::tensors {

using transfer::Part;

CopyingStep::CopyingStep(std::shared_ptr<Step> first, CopiesByTag copies, Device home,
                         cuda::CopierPool& copiers)
    : first_{std::move(first)}, copies_{std::move(copies)}, home_{home}, copiers_{&copiers} {
  std::set<std::string> notes;
  for (auto& [tag, of_tag] : copies_) {
    for (auto& [memory, device, crossing] : of_tag.destinations) {
      crossing = cuda::crossing_between(home, device, memory);
      summary_.routes[std::string{to_string(crossing)}] += of_tag.original.size();
      summary_.bytes += of_tag.original.size();
      if (auto note = cuda::note_on(crossing, home, device)) notes.insert(std::move(*note));
    }
  }
  summary_.notes.assign(notes.begin(), notes.end());
}

void CopyingStep::run(std::span<const Part> parts) {
  first_->run(parts);
  pass_on(parts);
}

void CopyingStep::launch(std::span<const Part> parts, std::span<std::byte> arguments,
                         StreamView stream) {
  first_->launch(parts, arguments, stream);
}

void CopyingStep::collect(std::span<const Part> parts, std::span<std::byte> arguments,
                          StreamView stream) {
  first_->collect(parts, arguments, stream);
  pass_on(parts);
}

void CopyingStep::add_to(Report& report) const {
  first_->add_to(report);
  transfer::add_report(report, summary_);
}

void CopyingStep::pass_on(std::span<const Part> parts) {
  copiers_->copy([&](cuda::Copier& copier) {
    for (const Part& part : parts) add_copies(part, copier);
  });
}

void CopyingStep::add_copies(const Part& part, cuda::Copier& copier) {
  const auto found = copies_.find(part.tag);
  if (found == copies_.end()) return;
  Copies& copies = found->second;
  const auto in_result = [&](std::uint64_t stored) {
    return stored * copies.result_size / copies.stored_size;
  };
  if (copies.is_in_order) {
    const auto offset = in_result(static_cast<std::uint64_t>(part.place - copies.original.data()));
    copier.add(copies.original.subspan(offset, in_result(part.bytes.size())), home_,
               copies.destinations, offset);
  } else if (in_result(copies.arrived_bytes += part.bytes.size()) == copies.original.size()) {
    copier.add(copies.original, home_, copies.destinations, 0);
  }
}

}  // namespace headrace::tensors
