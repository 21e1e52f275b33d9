#pragma once

#include <string>
#include <vector>

#include "base/url.hpp"

// Bearer tokens, and the servers that may see them.
namespace headrace::storage::remote {

/// As `Url::origin` gives them.
using Origins = std::vector<std::string>;

[[nodiscard]] bool includes(const Origins& origins, const base::Url& url);

/// Those of the Hugging Face Hub, and of the mirror in HF_ENDPOINT.
[[nodiscard]] Origins hub_origins();

struct BearerToken {
  std::string value;
  Origins origins;  ///< The only ones that it is sent to.
};

/// The Hub's token for a URL of the Hub, or else HEADRACE_BEARER_TOKEN for a URL of
/// HEADRACE_BEARER_ORIGINS. Otherwise it has no origins, so a stranger cannot use a token by
/// redirecting to its server. Throws `invalid_argument` for bad settings. `name` is for messages.
[[nodiscard]] BearerToken bearer_token_for(const base::Url& url, const std::string& name);

}  // namespace headrace::storage::remote
