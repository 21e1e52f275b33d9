#include <memory>
#include <vector>

#include <fmt/core.h>

#include <headrace/model.hpp>

#include "c/call.hpp"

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
};

namespace {

const Model& opened(const headrace_model* model) { return required(model, "model").model; }

headrace_tensor_info describe(const TensorInfo& tensor) {
  return {.name = tensor.name.c_str(),
          .dtype = to_string(tensor.dtype).data(),  // NOLINT(*-stringview-*): it is a literal.
          .shape = tensor.shape.data(),
          .rank = tensor.shape.size(),
          .bytes = tensor.bytes,
          .compressed_bytes = tensor.compressed_bytes ? &*tensor.compressed_bytes : nullptr};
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

/// The caller's structs lie as far apart as they are long in the caller's version.
std::vector<TensorRead> reads_from(const headrace_tensor_read* first, std::size_t count) {
  std::vector<TensorRead> reads;
  check_list(first, count, sizeof *first, "reads");
  const auto* next = reinterpret_cast<const std::byte*>(first);
  while (reads.size() < count) {
    const auto given = current(reinterpret_cast<const headrace_tensor_read*>(next), "reads");
    if (given.struct_size != first->struct_size) {
      throw Refusal{"the `struct_size` of `reads` is not the same in all"};
    }
    reads.emplace_back(selection_from(given)).memory = bytes(given.memory, given.size, "memory");
    next += given.struct_size;
  }
  return reads;
}

}  // namespace

headrace_status headrace_model_open(const char* path, headrace_model** model) {
  return guard([&] {
    auto& made = output(model, "model");
    auto owner = std::make_unique<headrace_model>(headrace_model{Model{text(path, "path")}});
    for (const TensorInfo& tensor : owner->model.tensors()) {
      owner->tensors.push_back(describe(tensor));
    }
    for (const Tie& tie : owner->model.ties()) {
      owner->ties.push_back({tie.name.c_str(), tie.to.c_str()});
    }
    for (const std::string& name : owner->omitted) owner->omitted_names.push_back(name.c_str());
    made = owner.release();
  });
}

headrace_status headrace_model_tensor_count(const headrace_model* model, size_t* count) {
  return guard([&] {
    auto& result = output(count, "count");
    result = opened(model).tensors().size();
  });
}

headrace_status headrace_model_tensor(const headrace_model* model, size_t index,
                                      const headrace_tensor_info** tensor) {
  return guard([&] {
    auto& result = output(tensor, "tensor");
    const std::size_t count = opened(model).tensors().size();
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
    const TensorInfo& found = opened(model).at(text(name, "name"));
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
    result = bytes_of(opened(model).at(wanted.name), wanted.slice, wanted.dtype);
  });
}

headrace_status headrace_model_load(const headrace_model* model, const headrace_tensor_read* reads,
                                    size_t count, const headrace_transfer_options* options,
                                    headrace_report** report) {
  return guard_report(
      report, [&] { return opened(model).load(reads_from(reads, count), options_from(options)); });
}

headrace_status headrace_model_load_async(const headrace_model* model,
                                          const headrace_tensor_read* reads, size_t count,
                                          const headrace_transfer_options* options,
                                          headrace_transfer** transfer) {
  return guard_transfer(transfer, [&] {
    return opened(model).load_async(reads_from(reads, count), options_from(options));
  });
}

headrace_status headrace_model_close(headrace_model* model) {
  return guard([&] { delete &required(model, "model"); });
}
