#include "tensors/formats/pytorch/distcp.hpp"

#include "fuzz.hpp"

// The metadata of a distributed checkpoint, and the names and records that are made from it.
void headrace::fuzz_distcp(std::string_view input) {
  using namespace tensors;
  parts::Record record;
  std::vector<parts::Item> items;
  for (const auto& [name, keys, shape, archives] : pytorch::parse_distcp_metadata(input, "")) {
    items.push_back({name, keys, shape ? std::nullopt : std::optional<std::string>{"null"}});
    if (!shape) continue;
    record.shapes.emplace_back(name, *shape);
    std::vector<parts::Box> boxes;
    for (const pytorch::DistcpArchive& archive : archives) {
      require(archive.file.find('/') == std::string::npos);
      boxes.push_back({archive.offset, Shape(archive.offset.size(), 1)});
      const std::string stored = parts::stored_name(name, *shape, boxes.back());
      const auto parsed = parts::parse_name(stored);
      require(stored == name ||
              (parsed && parsed->first == name && parsed->second.offset == archive.offset));
    }
    require(parts::tiling_fault(*shape, boxes) || count_bits(*shape, 1) == boxes.size());
  }
  const Metadata metadata = parts::format_records(record, items, "");
  require(parts::parse_record(metadata.at(parts::record_key), "").shapes == record.shapes);
}
