#include "verify/models.hpp"

#include <algorithm>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>

#include "base/text.hpp"
#include "output.hpp"
#include "tensors/catalog/joined.hpp"
#include "tensors/catalog/model_folder.hpp"
#include "tensors/formats/pytorch/distcp.hpp"
#include "test_data.hpp"

namespace headrace::cli::verify {
namespace {

namespace fs = std::filesystem;
using Role = tensors::ModelName::Role;

bool has_role(const std::string& name, Role role) {
  const auto parsed = tensors::parse_model_name(name);
  return parsed && parsed->role == role;
}

/// A fault of the set as a whole, which checking each shard alone would not show.
std::optional<Error> fault_of(const fs::path& folder, const tensors::ShardSet& set) try {
  if (auto missing = tensors::find_missing_shard(folder, set)) return missing;
  return tensors::open_catalog(set.files_in(folder)).mixed_saves;
} catch (const Error& error) {
  return error;
}

bool loads_as(const fs::path& folder, const tensors::ShardSet& set) try {
  return tensors::find_model_files(folder).front() == folder / set.first_name();
} catch (const Error&) {
  return false;
}

class ModelSearch {
 public:
  explicit ModelSearch(fs::path root) : root_{std::move(root)} {}

  FoundModels run() && {
    search(root_);
    return std::move(found_);
  }

 private:
  void search(const fs::path& folder) {
    std::error_code ignored;
    if (!visited_.insert(fs::canonical(folder, ignored)).second) return;
    std::set<std::string> names;
    try {
      names = tensors::visible_names(folder);
    } catch (const Error& error) {
      found_.findings.push_back({folder.lexically_relative(root_), Status::skipped, error.what()});
    }
    std::vector<fs::path> folders;
    std::set<std::string> files;
    for (const std::string& name : names) {
      if (fs::is_directory(folder / name, ignored)) {
        folders.push_back(folder / name);
      } else if (name.ends_with(".npz") || tensors::parse_model_name(name)) {
        files.insert(name);
      }
    }
    if (tensors::holds_distcp(folder) || (files.empty() && tensors::has_distcp_metadata(folder))) {
      found_.paths.push_back(folder / tensors::pytorch::distcp_metadata_name);
    }
    add_models(folder, files);
    for (const fs::path& below : folders) search(below);
  }

  void add_models(const fs::path& folder, std::set<std::string>& files) {
    for (const std::string& name : files) {
      if (!has_role(name, Role::index)) continue;
      for (const std::string& shard : tensors::shards_named_by(folder / name)) {
        indexed_.insert((folder / shard).lexically_normal());
      }
    }
    const auto is_indexed = [&](const std::string& name) {
      return !has_role(name, Role::index) && indexed_.contains((folder / name).lexically_normal());
    };
    for (const tensors::ShardSet& set : tensors::unindexed_sets(folder, files)) {
      if (is_indexed(set.first_name()) || !add_as_one(folder, set)) continue;
      for (const auto& [number, name] : set.names) files.erase(name);
    }
    // The shards that remain, such as a save's leftovers, are each checked by themselves.
    for (const std::string& name : files) {
      if (!is_indexed(name)) found_.paths.push_back(folder / name);
    }
  }

  /// Returns false if the set is intact, but no single path opens it.
  bool add_as_one(const fs::path& folder, const tensors::ShardSet& set) {
    if (loads_as(folder, set)) {
      found_.paths.push_back(folder);
      return true;
    }
    const fs::path name = (folder / set.first_name()).lexically_relative(root_);
    if (set.first_missing() && tensors::is_of_unfinished_save(folder, set)) {
      found_.findings.push_back({name, Status::failed, "its save has not finished"});
      return true;
    }
    const std::optional<Error> fault = fault_of(folder, set);
    if (fault) found_.findings.push_back({name, Status::failed, fault->what()});
    return fault.has_value();
  }

  fs::path root_;
  std::set<fs::path> visited_;  // Links may lead in circles.
  std::set<fs::path> indexed_;  // These are checked through their index.
  FoundModels found_;
};

struct TensorCheck {
  const TensorInfo* tensor;
  Result* result;
};

/// Loads the tensors back to back. If any is damaged, halves the batch until it is known which.
void check_batch(const Model& model, std::span<const TensorCheck> batch,
                 std::span<std::byte> memory) {
  std::vector<TensorRead> reads;
  std::span rest = memory;
  for (const TensorCheck& check : batch) {
    reads.push_back({check.tensor->name, rest.first(check.tensor->bytes)});
    rest = rest.subspan(check.tensor->bytes);
  }
  try {
    model.load(reads);
  } catch (const Error& error) {
    // A compressed member that is damaged may fail before its checksum is reached.
    if (error.code() != ErrorCode::bad_checksum && error.code() != ErrorCode::bad_format) throw;
    if (batch.size() > 1) {
      check_batch(model, batch.first(batch.size() / 2), memory);
      return check_batch(model, batch.subspan(batch.size() / 2), memory);
    }
    const auto& [tensor, result] = batch.front();
    result->status = Status::failed;
    const tensors::Catalog& catalog = tensors::catalog_of(model);
    if (tensors::is_in_parts(catalog, tensors::number_of(catalog, tensor->name))) {
      result->detail =
          fmt::format("{} (in {})", error.details().cause, base::quote(error.details().path));
      return;
    }
    result->detail = fmt::format("{} (at offset {} of {})", error.details().cause, tensor->offset,
                                 base::quote(model.files()[tensor->file].native()));
  }
}

Result result_of_omission(const Model& model, const std::string& name) try {
  return {model.at(name).name};
} catch (const Error& error) {
  const bool is_lost = error.code() == ErrorCode::no_tensor;
  return {name, is_lost ? Status::failed : Status::skipped, error.details().cause};
}

}  // namespace

std::size_t FoundModels::count() const {
  const auto failed = std::ranges::count(findings, Status::failed, &Result::status);
  return paths.size() + static_cast<std::size_t>(failed);
}

bool holds_model(const fs::path& folder) try {
  if (tensors::has_entry(folder, "refs/main") && tensors::has_entry(folder, "snapshots")) {
    return true;  // It is a repository in the Hugging Face cache.
  }
  const std::set<std::string> names = tensors::visible_names(folder);
  return tensors::holds_distcp(folder) || tensors::has_distcp_metadata(folder) ||
         std::ranges::any_of(names, [](const std::string& name) {
           return tensors::parse_model_name(name).has_value();
         });
} catch (const Error&) {
  return false;
}

FoundModels find_models_below(const fs::path& folder) { return ModelSearch{folder}.run(); }

std::vector<Result> check_checksums(const Model& model, Device device, std::string_view name,
                                    std::uint64_t batch_size) {
  std::vector<Result> results;
  results.reserve(model.tensors().size());  // The pending checks point into it.
  std::vector<TensorCheck> pending;
  std::uint64_t total = 0;
  std::uint64_t largest = 0;
  for (const TensorInfo& tensor : model.tensors()) {
    if (!tensor.has_checksum) {
      results.push_back({tensor.name, Status::skipped, "it has no stored checksum"});
      continue;
    }
    results.push_back({tensor.name, Status::passed, "it matches its stored checksum"});
    pending.push_back({&tensor, &results.back()});
    total += tensor.bytes;
    largest = std::max(largest, tensor.bytes);
  }
  std::ranges::sort(pending, {}, [](const TensorCheck& check) {
    return std::tie(check.tensor->file, check.tensor->offset);
  });

  Buffer memory = allocate_within_means(std::max(largest, std::min(total, batch_size)), device);
  StatusLine status;
  std::uint64_t checked = 0;
  for (std::span rest{pending}; !rest.empty();) {
    status.show(fmt::format("{}: {} of {}", base::printable(name), base::format_size(checked),
                            base::format_size(total)));
    std::size_t count = 0;
    std::uint64_t bytes = 0;
    while (count < rest.size() && bytes + rest[count].tensor->bytes <= memory.size()) {
      bytes += rest[count++].tensor->bytes;
    }
    check_batch(model, rest.first(count), memory);
    rest = rest.subspan(count);
    checked += bytes;
  }
  for (const auto& omitted : model.omitted()) results.push_back(result_of_omission(model, omitted));
  return results;
}

Result check_model(const std::filesystem::path& path, const Engine& engine, Device device,
                   const std::string& name) try {
  const Model model{path, engine};
  const std::vector<Result> results = check_checksums(model, device, name);
  std::vector<std::string> failures;
  for (const Result& result : results) {
    if (result.status == Status::failed) failures.push_back(result.detail);
  }
  if (!failures.empty()) return {name, Status::failed, join(failures, "; ")};
  const auto passed = std::ranges::count(results, Status::passed, &Result::status);
  if (passed == 0) return {name, Status::skipped, "it has no stored checksums"};
  std::string detail =
      fmt::format("{} of {} tensors match their stored checksums", passed, results.size());
  if (const auto warning = model.warning()) detail += ", but " + *warning;
  return {name, Status::passed, detail};
} catch (const Error& error) {
  // An error that names no file, such as a GPU's, says nothing of this model.
  if (error.details().path.empty()) throw;
  return {name, Status::failed, error.what()};
}

}  // namespace headrace::cli::verify
