#include "tensors/load/stored_check.hpp"

#include <algorithm>
#include <utility>

#include "base/crc.hpp"
#include "storage/inflated_source.hpp"
#include "tensors/load/running_checksum.hpp"
#include "transfer/access.hpp"

namespace headrace::tensors {

std::shared_ptr<const Catalog> catalog_of_one(const Catalog& all, std::size_t number) {
  const auto one = std::make_shared<Catalog>();
  TensorInfo& tensor = one->tensors.emplace_back(all.tensors[number]);
  Encoding& encoding = one->encodings.emplace_back(all.encodings[number]);
  const std::size_t file = std::exchange(tensor.file, 0);
  one->format = all.format;
  one->paths = {all.paths[file]};
  one->sources = {all.sources[file]};
  one->versions = {all.versions[file]};
  if (const auto deflated = std::exchange(encoding.deflated, std::nullopt)) {
    const std::uint64_t size = deflated->skipped + tensor.bytes;
    one->sources[0] = std::make_shared<storage::InflatedSource>(
        all.sources[file], storage::Range{tensor.offset, deflated->compressed_size}, size,
        "the array " + quote_name(tensor.name));
    one->versions[0].size = size;
    tensor.offset = deflated->skipped;
  }
  return one;
}

bool is_checked_only_whole(const Catalog& catalog, std::size_t number) {
  return catalog.tensors[number].has_checksum && catalog.encodings[number].blocks.empty();
}

void check_stored_bytes(const Catalog& catalog, std::size_t number, std::span<std::byte> memory,
                        const Engine& engine) {
  namespace crc = base::crc;
  const auto one = catalog_of_one(catalog, number);
  const TensorInfo& tensor = one->tensors.front();
  const auto checksum = running_checksum_of(*one, 0);
  const crc::Polynomial polynomial = checksum->polynomial();
  for (std::uint64_t done = 0; done < tensor.bytes;) {
    const std::span part = memory.first(std::min(memory.size(), tensor.bytes - done));
    const auto step = std::make_shared<transfer::ChecksumStep>(
        polynomial, std::vector<std::span<const std::byte>>{part}, /*parts_stay=*/true);
    transfer::Request request{Direction::read, one->sources,
                              detail::Access::runtime(engine).ledger};
    request.set_extents(
        {{.offset = tensor.offset + done, .memory = part.data(), .length = part.size()}},
        {&part, 1}, step);
    detail::Access::start(engine, std::move(request), {.route = Route::automatic},
                          transfer::Caller::waits)
        .wait();
    done += part.size();
    const std::uint32_t remainder = step->checksum_of(0) ^ crc::finish(polynomial, 0, part.size());
    checksum->add({crc::advance(polynomial, remainder, tensor.bytes - done), part.size()});
  }
}

}  // namespace headrace::tensors
