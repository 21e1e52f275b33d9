#include "storage/remote/hub.hpp"

#include <algorithm>
#include <cerrno>
#include <span>
#include <utility>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/size.hpp"
#include "base/text.hpp"
#include "base/url.hpp"
#include "storage/io_context.hpp"
#include "storage/local/path.hpp"
#include "storage/remote/variables.hpp"

namespace headrace::storage::remote {
namespace {

namespace fs = std::filesystem;
using Parts = std::span<const std::string_view>;

bool is_dots(std::string_view part) { return part == "." || part == ".."; }

/// Two hyphens are refused, since they stand for the slash in the cache's names.
bool is_repository_part(std::string_view part) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyz0123456789-_.";
  return !part.empty() && !part.starts_with('.') && part.find("--") == std::string_view::npos &&
         base::lower_case(part).find_first_not_of(allowed) == std::string::npos;
}

bool is_commit_hash(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string joined(Parts parts) {
  std::string text;
  for (const std::string_view part : parts) text.append(text.empty() ? "" : "/").append(part);
  return text;
}

/// Takes the first `count` parts for the repository's name.
std::optional<HubPath> meaning_with(std::size_t count, const std::string& type, Parts parts) {
  if (parts.size() < count) return std::nullopt;
  const std::string head = joined(parts.first(count));
  const std::size_t at = head.find('@');
  const std::string repository = head.substr(0, at);
  const auto names = base::split(repository, '/');
  if (names.size() != count || !std::ranges::all_of(names, is_repository_part)) return std::nullopt;
  std::string revision =
      at == std::string::npos ? "main" : base::percent_decode(head.substr(at + 1));
  parts = parts.subspan(count);
  // In "a/b@c" the revision shows that "b" is no path.
  if (count == 1 && at == std::string::npos && !parts.empty() &&
      parts[0].find('@') != std::string_view::npos)
    return std::nullopt;
  // As in huggingface_hub, only these revisions may have slashes that are not escaped.
  if (revision == "refs" && parts.size() >= 2 && (parts[0] == "pr" || parts[0] == "convert")) {
    revision += '/' + joined(parts.first(2));
    parts = parts.subspan(2);
  }
  // The revision and the path name files in the cache, and must not lead out of it.
  if (revision.empty() || revision.starts_with('/') || std::ranges::any_of(parts, is_dots) ||
      std::ranges::any_of(base::split(revision, '/'), is_dots)) {
    return std::nullopt;
  }
  return HubPath{type, repository, std::move(revision), joined(parts)};
}

std::string hub_endpoint() {
  std::string endpoint = variable({"HF_ENDPOINT"});
  if (endpoint.empty()) return "https://huggingface.co";
  while (endpoint.ends_with('/')) endpoint.pop_back();
  if (const auto url = base::parse_url(endpoint); url && !url->is_s3()) return endpoint;
  throw unusable("", "HF_ENDPOINT is no http or https URL", "Set it to one such as https://host");
}

std::string type_prefix(const HubPath& place) {
  return place.type == "model" ? "" : place.type + "s/";
}

fs::path repository_cache(const HubPath& place) {
  const fs::path older = file_named_by("HUGGINGFACE_HUB_CACHE", hub_home() / "hub");
  std::string name = place.type + 's';
  for (const std::string_view part : base::split(place.repository, '/')) {
    name.append("--").append(part);
  }
  return file_named_by("HF_HUB_CACHE", older) / name;
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

bool is_offline() { return is_true({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}); }

HubCommit parse_commit(Source& reply, const HubPath& place) {
  constexpr std::uint64_t largest = 16 * base::mib;
  std::vector<std::byte> text(std::min(reply.version().size, largest));
  const Segment whole{0, text.data(), text.size()};
  IoContext io{0};
  reply.read({&whole, 1}, ReadMode::direct, io);
  try {
    const auto* const start = reinterpret_cast<const char*>(text.data());
    const auto json = nlohmann::json::parse(start, start + text.size());
    HubCommit commit{json.at("sha").get<std::string>(), {}};
    if (json.contains("siblings")) {
      for (const auto& file : json.at("siblings")) {
        commit.files.push_back(file.at("rfilename").get<std::string>());
      }
    }
    if (is_commit_hash(commit.hash)) return commit;
  } catch (const nlohmann::json::exception&) {  // NOLINT(bugprone-empty-catch): it is thrown below.
  }
  throw Error{{.code = ErrorCode::io,
               .operation = "open",
               .path = place.text(),
               .cause = "the Hub's answer does not describe a commit",
               .hint = "Check HF_ENDPOINT, and any proxy"}};
}

std::optional<HubCommit> ask_hub(const HubPath& place, std::string_view query) try {
  if (is_offline()) return std::nullopt;
  const std::string address =
      fmt::format("{}/api/{}s/{}/revision/{}{}", hub_endpoint(), place.type, place.repository,
                  base::percent_encode(place.revision, ""), query);
  return parse_commit(*open_url(base::parse_url(address).value()), place);
} catch (const Error& error) {
  if (error.code() == ErrorCode::io && place.in_cache()) return std::nullopt;
  ErrorDetails details = error.details();
  details.path = place.text();
  if (error.code() == ErrorCode::not_found) {
    details.cause = "the Hub has no such repository or revision";
    details.hint = "Check their names";
  }
  throw Error{std::move(details)};
}

}  // namespace

std::string HubPath::text() const {
  return fmt::format("hf://{}{}@{}{}{}", type_prefix(*this), repository,
                     base::percent_encode(revision, ""), path.empty() ? "" : "/", path);
}

std::string HubPath::address() const {
  return fmt::format("{}/{}{}/resolve/{}/{}", hub_endpoint(), type_prefix(*this), repository,
                     base::percent_encode(revision, ""), base::percent_encode(path, "/"));
}

std::optional<fs::path> HubPath::in_cache() const {
  const fs::path cache = repository_cache(*this);
  const std::string hash{
      is_commit_hash(revision) ? revision : base::trim(read_settings(cache / "refs" / revision))};
  const fs::path snapshot = cache / "snapshots" / hash;
  if (!is_commit_hash(hash) || !is_present(snapshot)) return std::nullopt;
  return path.empty() ? snapshot : snapshot / path;
}

std::vector<HubPath> parse_hub_url(std::string_view url) {
  const auto all = base::split(url.substr(url.find('/')), '/');
  Parts parts = all;
  std::string type = "model";
  if (!parts.empty() && (parts[0] == "models" || parts[0] == "datasets" || parts[0] == "spaces")) {
    type = parts[0].substr(0, parts[0].size() - 1);
    parts = parts.subspan(1);
  }
  std::vector<HubPath> meanings;
  for (const std::size_t count : {2U, 1U}) {
    if (auto meaning = meaning_with(count, type, parts)) meanings.push_back(std::move(*meaning));
  }
  if (!meanings.empty()) return meanings;
  throw unusable(std::string{url}, "it is no valid hf URL",
                 "Write hf://ORG/NAME[@REVISION][/PATH], with no '..' in it");
}

std::optional<HubCommit> list_commit(const HubPath& place) { return ask_hub(place, ""); }

fs::path require_cached(const HubPath& place) {
  if (auto path = place.in_cache(); path && is_present(*path)) return std::move(*path);
  throw Error{
      {.code = ErrorCode::not_found,
       .operation = "open",
       .path = place.text(),
       .cause = fmt::format("it is not in the cache, and {}",
                            is_offline() ? "HF_HUB_OFFLINE is set" : "the Hub cannot be reached"),
       .hint = "Download it with `hf download`, or check HF_HOME",
       .system_error = ENOENT}};
}

fs::path locate_hub_file(const HubPath& file) {
  if (file.path.empty()) {
    throw Error{{.code = ErrorCode::not_found,
                 .operation = "open",
                 .path = file.text(),
                 .cause = "the URL names a repository, and no file in it",
                 .hint = "Add the file's path",
                 .system_error = ENOENT}};
  }
  if (is_offline()) return require_cached(file);
  HubPath current = file;
  if (!is_commit_hash(file.revision)) {
    // The Hub's API has a low rate limit, so it is asked only if the cache could then be used.
    if (!is_present(repository_cache(file))) return file.address();
    const auto commit = ask_hub(file, "?expand=sha");
    if (!commit) return require_cached(file);
    current.revision = commit->hash;
  }
  const auto cached = current.in_cache();
  return cached && is_present(*cached) ? *cached : fs::path{current.address()};
}

bool may_name_repository(const fs::path& path) {
  const fs::path organisation = path.parent_path();
  if (!is_repository_part(organisation.native()) || !is_repository_part(path.filename().native())) {
    return false;
  }
  // In a folder that exists, "a.bin" is a file that is missing, but "Llama-3.1" may be a model.
  const std::string suffix = path.extension();
  return !is_present(organisation) || suffix.size() < 2 || (suffix[1] >= '0' && suffix[1] <= '9');
}

}  // namespace headrace::storage::remote
