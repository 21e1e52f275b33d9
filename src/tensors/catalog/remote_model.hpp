#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/url.hpp"
#include "tensors/catalog/listing.hpp"

// Finds a model's files behind a URL, where no folder can be listed.
namespace headrace::tensors {

struct RemoteModel {
  base::Url url;  ///< Of the file, with its secrets.
  Listing file;
};

/// The file that the URL names, or in the folder that it names the one file or the index.
[[nodiscard]] RemoteModel find_remote_model(const base::Url& url);

/// Opens the files beside `url`, many at a time, since each takes a round trip.
[[nodiscard]] std::vector<Listing> open_beside(const base::Url& url,
                                               std::span<const std::string> names);

}  // namespace headrace::tensors
