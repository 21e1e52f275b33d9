#include "tensors/formats/shard_index.hpp"

#include <filesystem>

#include "fuzz.hpp"

void headrace::fuzz_shard_index(std::string_view input) {
  using namespace tensors;
  const ShardIndex index = parse_shard_index(input, "");
  for (const std::string& shard : index.shards) {
    require((std::filesystem::path{"/model"} / shard)
                .lexically_normal()
                .native()
                .starts_with("/model"));
  }
  for (const auto& tensor : index.tensors) require(tensor.shard < index.shards.size());
}
