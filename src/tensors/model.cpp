#include <headrace/model.hpp>

#include "tensors/catalog/catalog.hpp"
#include "tensors/load/plan.hpp"
#include "transfer/access.hpp"

namespace headrace {

struct Model::State {
  Engine engine;
  std::shared_ptr<const tensors::Catalog> catalog;
};

std::string_view to_string(Format format) noexcept { return tensors::file_format(format).name; }

const tensors::Catalog& tensors::catalog_of(const Model& model) noexcept {
  return *detail::Access::state(model)->catalog;
}

Model::Model(const std::filesystem::path& path, const Engine& engine)
    : Model{std::span{&path, 1}, engine} {}

Model::Model(std::span<const std::filesystem::path> files, const Engine& engine)
    : state_{std::make_shared<State>(
          State{engine, std::make_shared<tensors::Catalog>(tensors::open_catalog(files))})} {}

Format Model::format() const noexcept { return state_->catalog->format; }

std::span<const std::filesystem::path> Model::files() const noexcept {
  return state_->catalog->paths;
}

const Metadata& Model::metadata() const noexcept { return state_->catalog->metadata; }

std::span<const TensorInfo> Model::tensors() const noexcept { return state_->catalog->tensors; }

std::span<const Tie> Model::ties() const noexcept { return state_->catalog->ties; }

std::vector<std::string> Model::omitted() const {
  std::vector<std::string> names;
  for (const tensors::Omission& each : state_->catalog->omissions) names.push_back(each.name);
  return names;
}

std::optional<std::string> Model::warning() const {
  return tensors::warning_for(*state_->catalog, "");
}

const TensorInfo* Model::find(std::string_view name) const noexcept {
  const auto found = state_->catalog->numbers.find(name);
  return found == state_->catalog->numbers.end() ? nullptr : &tensors()[found->second];
}

const TensorInfo& Model::at(std::string_view name) const {
  return tensors()[tensors::number_of(*state_->catalog, name)];
}

Report Model::load(std::span<const TensorRead> reads, const TransferOptions& options) const {
  return tensors::start_load(state_->catalog, reads, state_->engine, options,
                             transfer::Caller::waits)
      .wait();
}

Transfer Model::load_async(std::span<const TensorRead> reads,
                           const TransferOptions& options) const {
  return tensors::start_load(state_->catalog, reads, state_->engine, options,
                             transfer::Caller::goes_on);
}

}  // namespace headrace
