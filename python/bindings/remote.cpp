// What the package needs to reach the Hub through huggingface_hub, and AWS through botocore.

#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <vector>

#include "base/url.hpp"
#include "bindings.hpp"
#include "storage/remote/hub.hpp"
#include "storage/remote/key_source.hpp"
#include "tensors/catalog/listing.hpp"
#include "tensors/catalog/remote_model.hpp"

namespace headrace::python {
namespace {

using storage::remote::HubPath;

/// The shard of each tensor. Nothing if the file is no index.
std::optional<std::map<std::string, std::string>> shards_by_tensor(const nb::bytes& path) {
  return without_gil([name = path_of(path)]() -> std::optional<std::map<std::string, std::string>> {
    const bool is_index = name.extension() == ".json" &&
                          name.filename().native().find(".index.") != std::string::npos;
    if (!is_index) return std::nullopt;
    const tensors::ShardIndex index = tensors::Listing{name}.as_index();
    std::map<std::string, std::string> shards;
    for (const auto& tensor : index.tensors) shards[tensor.name] = index.shards[tensor.shard];
    return shards;
  });
}

}  // namespace

void bind_remote(nb::module_& module) {
  nb::class_<HubPath>(module, "HubPath")
      .def_ro("type", &HubPath::type)
      .def_ro("repository", &HubPath::repository)
      .def_ro("revision", &HubPath::revision)
      .def_ro("path", &HubPath::path)
      .def("text", &HubPath::text)
      .def("model_files", [](const HubPath& place, const std::vector<std::string>& files) {
        return opening([&] { return tensors::model_files_among(place, files); });
      });
  module.def("is_hub_url",
             [](const nb::bytes& path) { return base::is_hub_url({path.c_str(), path.size()}); });
  module.def("parse_hub_url", storage::remote::parse_hub_url);
  module.def("shards_by_tensor", shards_by_tensor);
  module.def("set_botocore_command", [](const std::vector<nb::bytes>& arguments) {
    std::vector<std::string> command;
    command.reserve(arguments.size());
    for (const nb::bytes& argument : arguments) command.push_back(path_of(argument));
    storage::remote::set_botocore_command(std::move(command));
  });
}

}  // namespace headrace::python
