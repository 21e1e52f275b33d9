#pragma once

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <string>

#include <headrace/error.hpp>

// The environment, as URLs see it when they are opened.
namespace headrace::storage::remote {

/// The first of these variables that is not blank, less the white space around it.
[[nodiscard]] std::string variable(std::initializer_list<const char*> names);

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

}  // namespace headrace::storage::remote
