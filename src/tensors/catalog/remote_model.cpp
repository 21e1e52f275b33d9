#include "tensors/catalog/remote_model.hpp"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/thread.hpp"
#include "storage/remote/interruption.hpp"

namespace headrace::tensors {
namespace {

/// To those who may not list a bucket, S3 says that a missing object is forbidden.
bool may_be_missing(const Error& error) {
  return error.code() == ErrorCode::not_found || error.code() == ErrorCode::permission_denied;
}

RemoteModel open_at(const base::Url& url) { return {url, Listing{url.text()}}; }

/// Does `work` on each of `count` new threads. The caller's `Interruption` holds for them all.
void on_threads(std::size_t count, const std::function<void()>& work) {
  using storage::remote::Interruption;
  std::mutex mutex;
  std::condition_variable has_ended;
  std::size_t ended = 0;
  std::atomic<bool> is_interrupted{false};
  std::vector<std::thread> threads;
  base::grow_threads(threads, count, "headrace-opener", [&] {
    const Interruption interruption{[&] {
      if (is_interrupted) throw Error{{.code = ErrorCode::cancelled, .operation = "open"}};
    }};
    work();
    const std::scoped_lock lock{mutex};
    ++ended;
    has_ended.notify_one();
  });
  const auto all_end_soon = [&] {
    std::unique_lock lock{mutex};
    return has_ended.wait_for(lock, Interruption::period, [&] { return ended == threads.size(); });
  };
  std::exception_ptr reason;
  try {
    while (!all_end_soon()) Interruption::poll();
  } catch (const std::exception&) {
    reason = std::current_exception();
    is_interrupted = true;
  }
  for (std::thread& thread : threads) thread.join();
  if (reason) std::rethrow_exception(reason);
}

/// A file, or why it could not be opened.
struct Opening {
  std::optional<Listing> file{};
  std::exception_ptr failure{};
};

/// With `stops`, no more are tried after a failure.
std::vector<Opening> try_beside(const base::Url& url, std::span<const std::string> names,
                                bool stops) {
  constexpr std::size_t most_threads = 16;
  std::vector<Opening> openings(names.size());
  std::atomic<std::size_t> next{0};
  if (names.empty()) return {};
  on_threads(std::min(most_threads, names.size()), [&] {
    for (std::size_t index = next++; index < names.size(); index = next++) {
      try {
        openings[index].file.emplace(url.beside(names[index]).text());
      } catch (...) {
        openings[index].failure = std::current_exception();
        if (stops) next = names.size();
      }
    }
  });
  return openings;
}

/// Some servers answer every name with a page of their own.
bool is_model(const Opening& opening) { return opening.file && opening.file->has_known_format(); }

/// The usual names are tried at once, so the check for both formats adds no round trip.
RemoteModel find_in_folder(const base::Url& folder) {
  std::vector<std::string> names{usual_names.begin(), usual_names.end()};
  std::vector<Opening> openings = try_beside(folder, names, false);
  names.insert(names.end(), usual_pytorch_names.begin(), usual_pytorch_names.end());
  std::optional<ErrorDetails> failure;
  for (std::size_t i = 0; i < names.size(); ++i) {
    try {
      if (i >= openings.size()) return open_at(folder.beside(names[i]));
      if (openings[i].failure) std::rethrow_exception(openings[i].failure);
    } catch (const Error& error) {
      if (!may_be_missing(error)) throw;
      if (!failure || failure->code == ErrorCode::not_found) failure = error.details();
      continue;
    }
    for (std::size_t later = i + 1; later < openings.size(); ++later) {
      const bool is_rival = name_in(Format::hrz, names[i]) != names[i] &&
                            name_in(Format::hrz, names[later]) == names[later];
      if (is_rival && is_model(openings[later])) {
        throw both_formats_error(base::without_secrets(folder.text()), names[i], names[later]);
      }
    }
    return {folder.beside(names[i]), std::move(openings[i].file.value())};
  }
  const bool lacks_bucket = failure->cause.find("(NoSuchBucket)") != std::string::npos;
  if (failure->code == ErrorCode::not_found && !lacks_bucket) {
    failure->path = folder.text();
    failure->cause =
        fmt::format("the server has neither {} nor {} there, nor .hrz files, nor PyTorch's",
                    single_name, index_name);
    failure->hint = "Check the URL, or name the model's file or index";
  }
  throw Error{std::move(*failure)};
}

/// With its shards, if it is an index.
bool is_whole_in_cache(const std::filesystem::path& file) {
  std::error_code ignored;
  if (!std::filesystem::exists(file, ignored)) return false;
  if (file.extension() != ".json") return true;
  return std::ranges::all_of(shards_named_by(file), [&](const std::string& shard) {
    return std::filesystem::exists(file.parent_path() / shard, ignored);
  });
}

ModelFiles find_in_repository(storage::remote::HubPath place) {
  const auto commit = list_commit(place);
  if (!commit) return find_model_files(require_cached(place));
  place.revision = commit->hash;
  ModelFiles cached;
  ModelFiles addresses;
  for (std::string& name : model_files_among(place, commit->files)) {
    place.path = std::move(name);
    if (const auto file = place.in_cache(); file && is_whole_in_cache(*file))
      cached.push_back(*file);
    addresses.emplace_back(place.address());
  }
  return cached.size() == addresses.size() ? cached : addresses;
}

}  // namespace

ModelFiles find_hub_model(std::string_view url) {
  return open_first_meaning(storage::remote::parse_hub_url(url), find_in_repository);
}

std::vector<std::string> model_files_among(const storage::remote::HubPath& place,
                                           std::span<const std::string> files) {
  if (std::ranges::find(files, place.path) != files.end()) return {place.path};
  const std::string folder = place.path.empty() ? "" : place.path + '/';
  std::set<std::string> names;
  for (const std::string& file : files) {
    if (!file.starts_with(folder)) continue;
    std::string name = file.substr(folder.size(), file.find('/', folder.size()) - folder.size());
    if (!name.starts_with('.')) names.insert(std::move(name));
  }
  if (names.empty() && !folder.empty()) {
    throw Error{{.code = ErrorCode::not_found,
                 .operation = "load",
                 .path = place.text(),
                 .cause = "the repository has no such file or folder",
                 .hint = "Check the path and the revision",
                 .system_error = ENOENT}};
  }
  std::vector<std::string> chosen;
  for (const std::filesystem::path& file : find_model_among(place.text(), names)) {
    chosen.push_back(folder + file.filename().native());
  }
  return chosen;
}

RemoteModel find_remote_model(const base::Url& url) {
  if (url.is_folder()) return find_in_folder(url);
  if (names_model(url.text())) return open_at(url);

  // A file with no telling suffix, or a folder without its slash, which some stores show as empty.
  std::optional<RemoteModel> file;
  std::exception_ptr failure;
  try {
    if (file.emplace(open_at(url)).file.version().size > 0) return std::move(*file);
  } catch (const Error& error) {
    if (!may_be_missing(error)) throw;
    failure = std::current_exception();
  }
  base::Url folder = url;
  folder.path += '/';
  try {
    return find_in_folder(folder);
  } catch (const Error& error) {
    if (!may_be_missing(error)) throw;
  }
  if (!file) std::rethrow_exception(failure);
  return std::move(*file);
}

std::vector<Listing> open_beside(const base::Url& url, std::span<const std::string> names) {
  std::vector<Listing> files;
  for (auto& [file, failure] : try_beside(url, names, true)) {
    if (failure) std::rethrow_exception(failure);
    files.push_back(std::move(file.value()));
  }
  return files;
}

}  // namespace headrace::tensors
