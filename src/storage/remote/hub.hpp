#pragma once

#include <exception>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/error.hpp>

// hf:// URLs: the Hugging Face Hub, and the cache that huggingface_hub keeps of it.
namespace headrace::storage::remote {

/// A file or folder in a repository.
struct HubPath {
  std::string type;  ///< "model", "dataset" or "space".
  std::string repository;
  std::string revision;
  std::string path;  ///< With no slash at either end.

  /// As an hf URL that has only this meaning.
  [[nodiscard]] std::string text() const;

  /// The http or https URL that serves the file.
  [[nodiscard]] std::string address() const;

  /// Where the cache would have it. Nothing if the cache does not know the revision.
  [[nodiscard]] std::optional<std::filesystem::path> in_cache() const;
};

/// What the URL may mean, the likelier first: "hf://a/b" is the repository "a/b", or else "b" in
/// the repository "a", which has no organisation. Throws `invalid_argument` if it is malformed.
[[nodiscard]] std::vector<HubPath> parse_hub_url(std::string_view url);

/// Gives what `open` gives for the first meaning of the URL that exists, or throws the first error.
template <typename Open>
auto open_first_meaning(const std::vector<HubPath>& meanings, const Open& open) {
  std::exception_ptr first;
  for (const HubPath& meaning : meanings) {
    try {
      return open(meaning);
    } catch (const Error& error) {
      // To a stranger, the Hub says that a missing repository is forbidden.
      const ErrorCode code = error.code();
      if (!first && code != ErrorCode::not_found && code != ErrorCode::permission_denied) throw;
      if (!first) first = std::current_exception();
    }
  }
  std::rethrow_exception(first);
}

struct HubCommit {
  std::string hash;
  std::vector<std::string> files;
};

/// Asks the Hub what the revision holds. Nothing if only the cache can be used: with
/// HF_HUB_OFFLINE, or if the Hub cannot be reached and the cache knows the revision.
[[nodiscard]] std::optional<HubCommit> list_commit(const HubPath& place);

/// Throws `not_found` unless the cache has the file or folder.
[[nodiscard]] std::filesystem::path require_cached(const HubPath& place);

/// The file's path in the cache if that is up to date, or else its address.
[[nodiscard]] std::filesystem::path locate_hub_file(const HubPath& file);

/// Whether a local path that does not exist looks like "ORG/NAME".
[[nodiscard]] bool may_name_repository(const std::filesystem::path& path);

}  // namespace headrace::storage::remote
