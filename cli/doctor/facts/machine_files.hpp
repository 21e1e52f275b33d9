#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/text.hpp"
#include "doctor/words.hpp"

namespace headrace::diagnose {

struct Entry {
  enum class Kind { folder, file, link };

  Kind kind = Kind::folder;
  std::string content{};  ///< A file's text, or a link's relative target.
};

/// A part of a machine's file tree, by absolute path.
using Snapshot = std::map<std::string, Entry>;

/// The last `limit` bytes of a regular file, at most. Nothing else is opened, so no pipe blocks.
[[nodiscard]] std::optional<std::string> read_regular(const std::string& path, std::size_t limit);

/// The files of this machine, or of one saved under a folder, which no link can lead out of.
/// It remembers what it was asked, so that a copy of just that gives the same answers.
class MachineFiles {
 public:
  /// Cuts a file down to what matters. Cutting twice must change nothing.
  using Excerpt = std::string (*)(std::string_view);

  /// An empty `root` is this machine.
  explicit MachineFiles(std::string root) : root_{std::move(root)} {}

  /// The path without links, if it leads anywhere.
  [[nodiscard]] std::optional<std::string> resolve(std::string_view path);
  [[nodiscard]] bool exists(std::string_view path) { return resolve(path).has_value(); }

  /// The sorted names in a folder that start with `prefix`.
  [[nodiscard]] Names list(std::string_view folder, std::string_view prefix = {});

  std::optional<std::string> read(std::string_view path, Excerpt excerpt = nullptr);

  /// Reads without remembering, for what is private.
  [[nodiscard]] std::optional<std::string> peek(std::string_view path, std::size_t limit) const;

  /// A one-line file's line. Empty if it cannot be read.
  [[nodiscard]] std::string line(std::string_view path);

  template <typename Integer>
  [[nodiscard]] std::optional<Integer> number(std::string_view path) {
    return base::parse_integer<Integer>(line(path));
  }

  [[nodiscard]] const Snapshot& seen() const noexcept { return seen_; }

 private:
  std::string root_;
  Snapshot seen_;
};

}  // namespace headrace::diagnose
