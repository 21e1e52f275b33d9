#include <algorithm>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <headrace/model.hpp>

#include "base/size.hpp"
#include "base/text.hpp"
#include "command.hpp"
#include "output.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/formats/entry.hpp"

namespace headrace::cli {
namespace {

std::uint64_t total_bytes(const Model& model) {
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : model.tensors()) bytes += tensor.bytes;
  return bytes;
}

std::uint64_t stored_bytes(const TensorInfo& tensor) {
  return tensor.compressed_bytes.value_or(tensor.bytes);
}

std::uint64_t stored_bytes(const Model& model) {
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : model.tensors()) bytes += stored_bytes(tensor);
  return bytes;
}

std::string_view type_of(const TensorInfo& tensor) {
  return tensor.dtype == DType::opaque ? std::string_view{tensor.numpy_type}
                                       : to_string(tensor.dtype);
}

/// One very long value should not push a whole column off the screen.
template <typename Text>
std::size_t column_width(const Model& model, const Text& text_of) {
  constexpr std::size_t widest = 80;
  std::size_t width = 0;
  for (const TensorInfo& tensor : model.tensors()) width = std::max(width, text_of(tensor).size());
  return std::min(width, widest);
}

/// A PyTorch file has none of its own. Its one entry describes its structure.
Metadata stored_metadata(const Model& model) {
  return model.format() == Format::pytorch ? Metadata{} : model.metadata();
}

void print_for_people(const std::string& path, const Model& model) {
  const auto tensors = model.tensors();
  const auto checked =
      static_cast<std::uint64_t>(std::ranges::count(tensors, true, &TensorInfo::has_checksum));
  fmt::print("{}: {}, {} in {} and {}, {} with a checksum\n", base::quote(path),
             to_string(model.format()), base::format_size(total_bytes(model)),
             format_count(tensors.size(), "tensor"), format_count(model.files().size(), "file"),
             checked == 0                ? "none"
             : checked == tensors.size() ? "each"
                                         : std::to_string(checked));
  if (model.format() == Format::hrz) {
    fmt::print("  stored in {}\n", format_compressed(stored_bytes(model), total_bytes(model)));
  }
  for (const auto& [key, value] : stored_metadata(model)) {
    fmt::print("  {} = {}\n", base::printable(key), tensors::quote_name(value));
  }
  if (!tensors.empty()) fmt::print("\n");

  const auto name = [](const TensorInfo& tensor) { return base::printable(tensor.name); };
  const auto type = [](const TensorInfo& tensor) { return base::printable(type_of(tensor)); };
  const auto shape = [](const TensorInfo& tensor) { return tensors::format_shape(tensor.shape); };
  const std::size_t name_width = column_width(model, name);
  const std::size_t type_width = column_width(model, type);
  const std::size_t shape_width = column_width(model, shape);
  for (const TensorInfo& tensor : tensors) {
    const std::string ratio =
        tensor.compressed_bytes
            ? fmt::format("  ratio {:.2f}", compression_ratio(stored_bytes(tensor), tensor.bytes))
            : "";
    fmt::print("{:{}}  {:{}}  {:{}}  {:>7}{}\n", name(tensor), std::max<std::size_t>(name_width, 1),
               type(tensor), type_width, shape(tensor), shape_width,
               base::format_size(tensor.bytes), ratio);
  }
  for (const Tie& tie : model.ties()) {
    fmt::print("{:{}}  tied to {}\n", base::printable(tie.name),
               std::max<std::size_t>(name_width, 1), base::printable(tie.to));
  }
  for (const tensors::Omission& object : tensors::catalog_of(model).objects) {
    fmt::print("{}\n", object.reason.cause);
  }
}

void print_for_programs(const Model& model) {
  Json files = Json::array();
  for (const auto& file : model.files()) files.push_back(file.native());
  Json tensors = Json::array();
  for (const TensorInfo& tensor : model.tensors()) {
    tensors.push_back({{"name", tensor.name},
                       {"dtype", type_of(tensor)},
                       {"shape", tensor.shape},
                       {"bytes", tensor.bytes},
                       {"stored_bytes", stored_bytes(tensor)},
                       {"file", files[tensor.file]},
                       {"offset", tensor.offset},
                       {"has_checksum", tensor.has_checksum}});
  }
  // Inserting into an ordered object searches all of it, so these are given as ranges.
  const Metadata stored = stored_metadata(model);
  const Json::object_t metadata{stored.begin(), stored.end()};
  std::vector<std::pair<std::string, std::string>> ties;
  for (const Tie& tie : model.ties()) ties.emplace_back(tie.name, tie.to);
  print_json({{"format", to_string(model.format())},
              {"bytes", total_bytes(model)},
              {"stored_bytes", stored_bytes(model)},
              {"files", std::move(files)},
              {"metadata", metadata},
              {"tensors", std::move(tensors)},
              {"ties", Json::object_t{ties.begin(), ties.end()}}});
}

class Inspect final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("inspect", "List a model's tensors, types, shapes and metadata",
               "  headrace inspect llama/\n  headrace inspect arrays.npz --json");
    flags.required(
        "PATH", path_,
        "A safetensors, .hrz, PyTorch, .npy or .npz file, or a model's folder, here or at a URL");
    flags.json(as_json_);
  }

  [[nodiscard]] int run() const override {
    const Model model{path_};
    warn(model.warning());
    as_json_ ? print_for_programs(model) : print_for_people(path_, model);
    return done;
  }

 private:
  std::string path_;
  bool as_json_ = false;
};

}  // namespace

std::unique_ptr<Command> inspect_command() { return std::make_unique<Inspect>(); }

}  // namespace headrace::cli
