#include <memory>
#include <vector>

#include <fmt/core.h>

#include <headrace/model.hpp>

#include "c/call.hpp"
#include "tensors/formats/entry.hpp"

using namespace headrace;
using namespace headrace::c;

struct headrace_model {
  Model model;
  std::optional<std::string> warning = model.warning();
  std::vector<std::string> omitted = model.omitted();
  // These point into the members above.
  std::vector<headrace_tensor_info> tensors{};
  std::vector<headrace_tie> ties{};
  std::vector<const char*> omitted_names{};
  std::vector<headrace_metadata_entry> metadata{};
};

const Model& c::model_of(const headrace_model* model) { return required(model, "model").model; }

namespace {

headrace_tensor_info describe(const TensorInfo& tensor) {
  return {.name = tensor.name.c_str(),
          .dtype = to_string(tensor.dtype).data(),  // NOLINT(*-stringview-*): it is a literal.
          .shape = tensor.shape.data(),
          .rank = tensor.shape.size(),
          .bytes = tensor.bytes,
          .compressed_bytes = tensor.compressed_bytes ? &*tensor.compressed_bytes : nullptr};
}

/// C would take the text to end at a zero byte, and so for another name or value.
void refuse_zero_byte(std::string_view text, std::string_view kind, std::string_view name) {
  if (text.find('\0') == std::string_view::npos) return;
  throw Refusal{fmt::format("the {} {} has a zero byte, which a C string cannot hold", kind,
                            tensors::quote_name(name)),
                HEADRACE_ERROR_UNSUPPORTED};
}

headrace_model* new_model(Model model) {
  auto owner = std::make_unique<headrace_model>(headrace_model{std::move(model)});
  for (const TensorInfo& tensor : owner->model.tensors()) {
    refuse_zero_byte(tensor.name, "name", tensor.name);
    owner->tensors.push_back(describe(tensor));
  }
  for (const Tie& tie : owner->model.ties()) {
    refuse_zero_byte(tie.name, "name", tie.name);
    owner->ties.push_back({tie.name.c_str(), tie.to.c_str()});
  }
  for (const std::string& name : owner->omitted) owner->omitted_names.push_back(name.c_str());
  for (const auto& [key, value] : owner->model.metadata()) {
    owner->metadata.push_back({key.c_str(), value.c_str()});
  }
  return owner.release();
}

/// Gives the caller one of the model's lists.
template <typename Item>
void lend(std::vector<Item> headrace_model::* member, const headrace_model* model,
          const Item*& first, size_t* count) {
  auto& size = output(count, "count");
  const std::vector<Item>& items = required(model, "model").*member;
  first = items.data();
  size = items.size();
}

/// All but the memory.
TensorRead selection_from(const headrace_tensor_read& given) {
  TensorRead read{.name = text(given.name, "name")};
  if (given.dtype != nullptr) read.dtype = parse_dtype(given.dtype);
  for (const auto& [first, stop, step] : list(given.slice, given.slice_rank, "slice")) {
    read.slice.emplace_back(Range{first, stop, step == 0 ? 1 : step});
  }
  return read;
}

std::vector<TensorRead> reads_from(const headrace_tensor_read* first, std::size_t count) {
  std::vector<TensorRead> reads;
  for (const headrace_tensor_read& given : current_list(first, count, "reads")) {
    reads.emplace_back(selection_from(given)).memory = bytes(given.memory, given.size, "memory");
  }
  return reads;
}

}  // namespace

headrace_status headrace_model_open(const char* path, headrace_model** model) {
  return guard_result(model, "model", [&] { return new_model(Model{text(path, "path")}); });
}

headrace_status headrace_model_open_files(const char* const* paths, size_t count,
                                          headrace_model** model) {
  return guard_result(model, "model", [&] {
    std::vector<std::filesystem::path> files;
    for (const char* path : list(paths, count, "paths")) files.emplace_back(text(path, "paths"));
    return new_model(Model{files});
  });
}

headrace_status headrace_model_tensor_count(const headrace_model* model, size_t* count) {
  return guard([&] {
    auto& result = output(count, "count");
    result = model_of(model).tensors().size();
  });
}

headrace_status headrace_model_tensor(const headrace_model* model, size_t index,
                                      const headrace_tensor_info** tensor) {
  return guard([&] {
    auto& result = output(tensor, "tensor");
    const std::size_t count = model_of(model).tensors().size();
    if (index >= count) {
      throw Refusal{fmt::format("`index` is {}, and the model has {} tensors", index, count),
                    HEADRACE_ERROR_OUT_OF_RANGE};
    }
    result = &model->tensors[index];
  });
}

headrace_status headrace_model_find(const headrace_model* model, const char* name,
                                    const headrace_tensor_info** tensor) {
  return guard([&] {
    auto& result = output(tensor, "tensor");
    const TensorInfo& found = model_of(model).at(text(name, "name"));
    result = model->tensors.data() + (&found - model->model.tensors().data());
  });
}

headrace_status headrace_model_ties(const headrace_model* model, const headrace_tie** ties,
                                    size_t* count) {
  return guard([&] { lend(&headrace_model::ties, model, output(ties, "ties"), count); });
}

headrace_status headrace_model_omitted(const headrace_model* model, const char* const** names,
                                       size_t* count) {
  return guard([&] { lend(&headrace_model::omitted_names, model, output(names, "names"), count); });
}

headrace_status headrace_model_metadata(const headrace_model* model,
                                        const headrace_metadata_entry** entries, size_t* count) {
  return guard([&] {
    auto& first = output(entries, "entries");
    output(count, "count");
    for (const auto& [key, value] : model_of(model).metadata()) {
      refuse_zero_byte(key, "metadata's entry", key);
      refuse_zero_byte(value, "metadata's entry", key);
    }
    lend(&headrace_model::metadata, model, first, count);
  });
}

headrace_status headrace_model_warning(const headrace_model* model, const char** warning) {
  return guard([&] {
    auto& result = output(warning, "warning");
    if (required(model, "model").warning) result = model->warning->c_str();
  });
}

headrace_status headrace_model_bytes_of(const headrace_model* model,
                                        const headrace_tensor_read* read, uint64_t* bytes) {
  return guard([&] {
    auto& result = output(bytes, "bytes");
    const TensorRead wanted = selection_from(current(&required(read, "read"), "read"));
    result = bytes_of(model_of(model).at(wanted.name), wanted.slice, wanted.dtype);
  });
}

headrace_status headrace_model_load(const headrace_model* model, const headrace_tensor_read* reads,
                                    size_t count, const headrace_transfer_options* options,
                                    headrace_report** report) {
  return guard_report(report, [&] {
    return model_of(model).load(reads_from(reads, count), options_from(options));
  });
}

headrace_status headrace_model_load_async(const headrace_model* model,
                                          const headrace_tensor_read* reads, size_t count,
                                          const headrace_transfer_options* options,
                                          headrace_transfer** transfer) {
  return guard_transfer(transfer, [&] {
    return model_of(model).load_async(reads_from(reads, count), options_from(options));
  });
}

headrace_status headrace_model_close(headrace_model* model) {
  return guard([&] { delete &required(model, "model"); });
}
