#pragma once

#include <memory>

#include "base/url.hpp"
#include "storage/source.hpp"

namespace headrace::storage::remote {

/// An object behind HTTP or S3, as a source. Its name is the URL with no secret in it.
[[nodiscard]] std::shared_ptr<Source> open_url(const base::Url& url);

}  // namespace headrace::storage::remote
