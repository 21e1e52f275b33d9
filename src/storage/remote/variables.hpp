#pragma once

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <vector>

#include <headrace/error.hpp>

#include "base/url.hpp"

// The environment, as URLs see it when they are opened.
namespace headrace::storage::remote {

/// The first of these variables that is not blank, less the white space around it.
[[nodiscard]] std::string variable(std::initializer_list<const char*> names);

/// Whether that value is one that huggingface_hub takes for true.
[[nodiscard]] bool is_true(std::initializer_list<const char*> names);

/// The file that a variable names, or else `usual`. As in botocore and huggingface_hub, a leading
/// "~/" is the home folder, and "$NAME" or "${NAME}" is that variable if it is set.
[[nodiscard]] std::filesystem::path file_named_by(const char* name, const std::string& usual);

/// The text of a small file of settings, with no byte order mark. Empty if it cannot be read.
[[nodiscard]] std::string read_settings(const std::filesystem::path& path);

/// The error for a URL, or a setting, with which the object `name` cannot be opened.
[[nodiscard]] Error unusable(const std::string& name, std::string cause, std::string hint);

/// While it lives, its thread sees these values in the place of the environment's. That gives one
/// file credentials of its own, and leaves the process alone. A name with a dot, such as
/// "s3.addressing_style", is a setting that only the kvikIO drop-in gives.
class Overrides {
 public:
  using Values = std::map<std::string, std::string, std::less<>>;

  explicit Overrides(const Values& values) noexcept;
  Overrides(const Overrides&) = delete;
  Overrides& operator=(const Overrides&) = delete;
  ~Overrides();

 private:
  const Values* outer_;
};

// Bearer tokens, and the servers that may see them.

/// As `Url::origin` gives them.
using Origins = std::vector<std::string>;

[[nodiscard]] bool includes(const Origins& origins, const base::Url& url);

/// The folder of huggingface_hub's token and cache.
[[nodiscard]] std::filesystem::path hub_home();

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
