#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/url.hpp"
#include "storage/remote/hub.hpp"
#include "tensors/catalog/listing.hpp"
#include "tensors/catalog/model_folder.hpp"

// Finds a model's files behind a URL.
namespace headrace::tensors {

struct RemoteModel {
  base::Url url;  ///< Of the file, with its secrets.
  Listing file;
};

/// The file that the URL names, or in the folder that it names the one file or the index.
[[nodiscard]] RemoteModel find_remote_model(const base::Url& url);

/// The model that an hf URL names: in the cache if that has all of it, or else as the addresses of
/// one commit's files.
[[nodiscard]] ModelFiles find_hub_model(std::string_view url);

/// Those of a repository's `files` by which the model at `place` is opened. They are chosen as in a
/// local folder.
[[nodiscard]] std::vector<std::string> model_files_among(const storage::remote::HubPath& place,
                                                         std::span<const std::string> files);

/// Opens the files beside `url`, many at a time, since each takes a round trip.
[[nodiscard]] std::vector<Listing> open_beside(const base::Url& url,
                                               std::span<const std::string> names);

}  // namespace headrace::tensors
