// The C function that saves tensors.

#include <vector>

#include <fmt/core.h>

#include <headrace/save.hpp>

#include "c/call.hpp"
#include "tensors/formats/entry.hpp"

using namespace headrace;
using namespace headrace::c;

namespace {

std::vector<TensorWrite> writes_from(const headrace_tensor_write* first, std::size_t count) {
  std::vector<TensorWrite> writes;
  for (const headrace_tensor_write& given : current_list(first, count, "tensors")) {
    const std::span shape = list(given.shape, given.rank, "shape");
    writes.push_back({.name = text(given.name, "name"),
                      .dtype = parse_dtype(text(given.dtype, "dtype")),
                      .shape = {shape.begin(), shape.end()},
                      .memory = bytes(given.memory, given.size, "memory")});
  }
  return writes;
}

SaveOptions save_options_from(const headrace_save_options* options) {
  const auto given = current(options, "options");
  check_flags(given.flags, HEADRACE_SAVE_COMPRESS, "options");
  SaveOptions known{.stream = view_of(given.stream),
                    .compress = (given.flags & HEADRACE_SAVE_COMPRESS) != 0};
  if (given.cache != nullptr) known.cache = parse_cache(given.cache);
  if (given.route != nullptr) known.route = parse_route(given.route);
  if (given.max_shard_size != 0) known.max_shard_size = given.max_shard_size;
  for (const auto& [key, value] : list(given.metadata, given.metadata_count, "metadata")) {
    if (!known.metadata.emplace(text(key, "key"), text(value, "value")).second) {
      throw Refusal{fmt::format("`metadata` has the key {} twice", tensors::quote_name(key))};
    }
  }
  return known;
}

}  // namespace

headrace_status headrace_save(const char* path, const headrace_tensor_write* tensors, size_t count,
                              const headrace_save_options* options, headrace_report** report) {
  return guard_report(report, [&] {
    return save(text(path, "path"), writes_from(tensors, count), save_options_from(options));
  });
}
