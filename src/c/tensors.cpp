// The C functions that load tensors into memory of their own.

#include <cstdint>
#include <limits>
#include <memory>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include <headrace/buffer.hpp>

#include "base/size.hpp"
#include "c/call.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/load/selection.hpp"

using namespace headrace;
using namespace headrace::c;

struct headrace_tensors {
  Buffer memory{};
  std::vector<TensorInfo> results{};
  // These point into the members above.
  std::vector<headrace_tensor> tensors{};
  std::unordered_map<std::string_view, std::size_t> indices{};
};

namespace {

/// That of `cudaMalloc`, which kernels and libraries rely on.
constexpr std::uint64_t tensor_alignment = 256;

void cast_family(tensors::Selection& selection, DType dtype) {
  try {
    selection.cast_family(dtype);
  } catch (const Error& error) {
    ErrorDetails details = error.details();  // Its hint names Python's arguments.
    details.hint = "Leave the type out, or cast single tensors by loading into your own memory";
    throw Error{std::move(details)};
  }
}

tensors::Selection select_tensors(const Model& model, const headrace_selection& given) {
  tensors::Selection selection{model};
  std::unordered_set<std::string_view> added;
  for (const char* each : list(given.names, given.name_count, "names")) {
    const std::string_view name = text(each, "names");
    std::ignore = model.at(name);  // Its error has no hint for Python.
    if (added.insert(name).second) selection.add(name);
  }
  if (given.names == nullptr) selection.add_all(false);
  if (given.dtype != nullptr) cast_family(selection, parse_dtype(given.dtype));
  selection.find_aliases();
  return selection;
}

/// Gives each tensor its part of a new buffer, and returns that.
Buffer allocate_for(std::span<tensors::SelectedTensor> selected, Device device) {
  constexpr std::uint64_t largest = std::numeric_limits<std::ptrdiff_t>::max();
  std::uint64_t size = tensor_alignment;  // Host memory may start unaligned.
  for (const tensors::SelectedTensor& tensor : selected) {
    if (tensor.alias_of) continue;
    if (tensor.result.bytes > largest || size > largest - tensor.result.bytes) {
      throw Refusal{"the tensors are larger than any memory", HEADRACE_ERROR_OUT_OF_MEMORY};
    }
    size = base::align_up(size + tensor.result.bytes, tensor_alignment);
  }
  Buffer buffer{size, device};
  void* next = buffer.data();
  std::size_t room = buffer.size();
  for (tensors::SelectedTensor& tensor : selected) {
    if (tensor.alias_of) {
      tensor.read.memory = selected[*tensor.alias_of].read.memory;
    } else if (const std::size_t bytes = tensor.result.bytes; bytes > 0) {
      auto* const start = static_cast<std::byte*>(std::align(tensor_alignment, bytes, next, room));
      tensor.read.memory = {start, bytes};
      next = start + bytes;
      room -= bytes;
    }
  }
  return buffer;
}

Report load_selection(const tensors::Selection& selection, const TransferOptions& options) {
  std::vector<TensorRead> reads;
  for (const tensors::SelectedTensor& tensor : selection.tensors()) {
    if (!tensor.alias_of) reads.push_back(tensor.read);
  }
  return selection.model().load(reads, options);
}

/// It copies what it needs, so that the tensors do not keep the model's files open.
void list_tensors(headrace_tensors& owner, std::span<const tensors::SelectedTensor> selected) {
  owner.results.reserve(selected.size());
  for (const tensors::SelectedTensor& tensor : selected) {
    const TensorInfo& result = owner.results.emplace_back(tensor.result);
    owner.indices.emplace(result.name, owner.tensors.size());
    owner.tensors.push_back(
        {.name = result.name.c_str(),
         .dtype = to_string(result.dtype).data(),  // NOLINT(*-stringview-*): it is a literal.
         .shape = result.shape.data(),
         .rank = result.shape.size(),
         .bytes = result.bytes,
         .memory = tensor.read.memory.data(),
         .tied_to = tensor.alias_of ? owner.tensors[*tensor.alias_of].name : nullptr});
  }
}

}  // namespace

headrace_status headrace_tensors_load(const headrace_model* model,
                                      const headrace_selection* selection, int device,
                                      const headrace_transfer_options* options,
                                      headrace_tensors** tensors, headrace_report** report) {
  return guard([&] {
    if (report != nullptr) *report = nullptr;
    auto& made = output(tensors, "tensors");
    const auto given = current(selection, "selection");
    check_flags(given.flags, HEADRACE_SELECTION_DRY_RUN, "selection");
    const Device target = device_from(device);
    const TransferOptions known = options_from(options);

    auto selected = select_tensors(model_of(model), given);
    auto owner = std::make_unique<headrace_tensors>();
    Report done;
    if ((given.flags & HEADRACE_SELECTION_DRY_RUN) == 0) {
      owner->memory = allocate_for(selected.tensors(), target);
      done = load_selection(selected, known);
    }
    list_tensors(*owner, selected.tensors());
    if (report != nullptr) *report = new_report(std::move(done));
    made = owner.release();
  });
}

headrace_status headrace_tensors_count(const headrace_tensors* tensors, size_t* count) {
  return guard_result(count, "count", [&] { return required(tensors, "tensors").tensors.size(); });
}

headrace_status headrace_tensors_at(const headrace_tensors* tensors, size_t index,
                                    const headrace_tensor** tensor) {
  return guard_result(tensor, "tensor", [&] {
    const std::size_t count = required(tensors, "tensors").tensors.size();
    if (index >= count) {
      throw Refusal{fmt::format("`index` is {}, and there are {} tensors", index, count),
                    HEADRACE_ERROR_OUT_OF_RANGE};
    }
    return &tensors->tensors[index];
  });
}

headrace_status headrace_tensors_find(const headrace_tensors* tensors, const char* name,
                                      const headrace_tensor** tensor) {
  return guard_result(tensor, "tensor", [&] {
    const auto& indices = required(tensors, "tensors").indices;
    const auto found = indices.find(text(name, "name"));
    if (found == indices.end()) {
      throw Refusal{fmt::format("no tensor {} was loaded", tensors::quote_name(name)),
                    HEADRACE_ERROR_NO_TENSOR};
    }
    return &tensors->tensors[found->second];
  });
}

headrace_status headrace_tensors_destroy(headrace_tensors* tensors) {
  return guard([&] { delete &required(tensors, "tensors"); });
}
