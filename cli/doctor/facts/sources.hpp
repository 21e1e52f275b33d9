#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "doctor/text.hpp"

// The two sources of facts: a machine's files, and observations of it while it runs.
namespace headrace::cli::doctor {

struct SnapshotEntry {
  enum class Kind { folder, file, link };

  Kind kind = Kind::folder;
  std::string content{};  ///< A file's text, or a link's relative target.
};

/// A part of a machine's file tree, by absolute path.
using Snapshot = std::map<std::string, SnapshotEntry>;

/// The last `limit` bytes of a regular file, at most. Nothing else is opened, so no pipe blocks.
[[nodiscard]] std::optional<std::string> read_regular(const std::string& path, std::size_t limit);

/// The files of this machine, or of one saved under a folder, which no link can lead out of.
/// It remembers what it was asked, so that a copy of just that gives the same answers.
class MachineFiles {
 public:
  /// Extracts the relevant part of a file. Applying it to its own result must change nothing.
  using Excerpt = std::string (*)(std::string_view);

  /// An empty `root` is this machine.
  explicit MachineFiles(std::string root) : root_{std::move(root)} {}

  /// The path without links, if it leads anywhere.
  [[nodiscard]] std::optional<std::string> resolve(std::string_view path);
  [[nodiscard]] bool exists(std::string_view path) { return resolve(path).has_value(); }

  /// The sorted names in a folder that start with `prefix`.
  [[nodiscard]] Names list(std::string_view folder, std::string_view prefix = {});

  std::optional<std::string> read(std::string_view path, Excerpt excerpt = nullptr);

  /// Reads a private file, which must not be remembered for a bundle.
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

/// What no file shows, and only the running machine can say: the driver's answers, the environment,
/// how a transfer went. As text, it travels from the child process and in a bundle.
///
///   machine, env.NAME
///   cuda.{error,problem,version,library,gpus}, cufile.{problem,version,statistics}
///   gpu.N.{name,address,major,rdma,dmabuf,memory,bar1_used,nvlinks,link_speed}
///   path.N, path.N.{file,mount,direct,alignment,untried}
///   path.N.DEVICE.{read,write}.{route,refusal,error}
///   child.{failure,log}
struct Observations {
  /// Where a bundle keeps them.
  static constexpr const char* saved_at = "/headrace/observations";

  std::map<std::string, std::string, std::less<>> values{};

  /// Skips what it cannot read, such as a last line that was cut short.
  void add_lines(std::string_view text);
  [[nodiscard]] static std::string line(std::string_view key, std::string_view value);

  /// Empty if it was not observed.
  [[nodiscard]] std::string text(std::string_view key) const;

  template <typename Integer>
  [[nodiscard]] std::optional<Integer> number(std::string_view key) const {
    return base::parse_integer<Integer>(text(key));
  }

  [[nodiscard]] std::optional<bool> flag(std::string_view key) const;
};

}  // namespace headrace::cli::doctor
