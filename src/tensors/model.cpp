#include <algorithm>

#include <fmt/core.h>

#include <headrace/model.hpp>

#include "base/text.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/load/plan.hpp"
#include "transfer/access.hpp"

namespace headrace {
namespace {

std::string describe_omissions(std::span<const tensors::Omission> omissions) {
  constexpr std::size_t most_names = 8;
  if (omissions.empty()) return {};
  std::string names;
  for (const tensors::Omission& each : omissions.first(std::min(most_names, omissions.size()))) {
    names.append(names.empty() ? "" : ", ").append(tensors::quote_name(each.name));
  }
  if (omissions.size() > most_names) {
    names += fmt::format(" and {} more", omissions.size() - most_names);
  }
  return fmt::format("{}: {}", names, omissions.front().reason.cause);
}

}  // namespace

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
  const tensors::Catalog& catalog = *state_->catalog;
  std::string losses = describe_omissions(catalog.omissions);
  for (const std::string& loss : catalog.losses) {
    losses.append(losses.empty() ? "" : "; and without ").append(loss);
  }
  if (!losses.empty()) {
    return fmt::format("{} loads without {}", base::quote(catalog.path.native()), losses);
  }
  for (const auto& source : catalog.sources) {
    if (auto doubt = source->warning()) return doubt;
  }
  return std::nullopt;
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
