// Reads gdsio's flags and job files.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "base/descriptor.hpp"
#include "base/size.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "gdsio/settings.hpp"

namespace headrace::cli::gdsio {
namespace {

enum class Kind { toggle, global, path, of_job };

/// A flag is another name for a key of a job file.
struct ShortFlag {
  char letter;
  Kind kind;
  std::string_view key;
};

constexpr auto short_flags = std::to_array<ShortFlag>({
    {'f', Kind::path, "filename"},
    {'D', Kind::path, "directory"},
    {'P', Kind::path, "rdma_url"},
    {'d', Kind::of_job, "gpu_dev_id"},
    {'n', Kind::of_job, "numa_node"},
    {'w', Kind::of_job, "num_threads"},
    {'x', Kind::global, "xfer_type"},
    {'m', Kind::global, "mem_type"},
    {'I', Kind::global, "rw"},
    {'i', Kind::global, "bs"},
    {'s', Kind::global, "size"},
    {'o', Kind::global, "start_offset"},
    {'a', Kind::global, "alignment_size"},
    {'T', Kind::global, "runtime"},
    {'k', Kind::global, "random_seed"},
    {'M', Kind::global, "rwmixread"},
    {'B', Kind::global, "batch_size"},
    {'O', Kind::global, "no_o_direct"},
    {'V', Kind::toggle, "do_verify"},
    {'U', Kind::toggle, "unaligned_random"},
    {'R', Kind::toggle, "fill_random"},
    {'F', Kind::toggle, "refill_buffer"},
    {'b', Kind::toggle, "skip_bufregister"},
    {'p', Kind::toggle, "enable_nvlinks"},
    {'J', Kind::toggle, "job_statistics"},
});

Error refusal(std::string_view argument, const char* cause) {
  return Error{Origin{base::quote(argument)}.fault(cause, "See `headrace gdsio -h`")};
}

class FlagParser {
 public:
  explicit FlagParser(std::span<const std::string> arguments) : arguments_{arguments} {}

  RunSettings run() && {
    while (!arguments_.empty()) take_argument(next_argument());
    for (const char letter : {'d', 'n', 'w'}) {
      if (uses_[letter] == 0 || uses_[letter] == uses_['f']) continue;
      throw Error{Origin{fmt::format("-{}", letter)}.fault(
          fmt::format("it comes {} times, but -f or -D {} times", uses_[letter], uses_['f']),
          "Give it once for each -f or -D")};
    }
    return std::move(settings_);
  }

 private:
  std::string_view next_argument() {
    const std::string_view argument = arguments_.front();
    arguments_ = arguments_.subspan(1);
    return argument;
  }

  void take_argument(std::string_view argument) {
    if (argument.size() < 2 || argument.front() != '-') throw refusal(argument, "it is not a flag");
    for (std::string_view rest = argument.substr(1); !rest.empty();) {
      const auto flag = std::ranges::find(short_flags, rest.front(), &ShortFlag::letter);
      if (flag == short_flags.end()) throw refusal(argument, "there is no such flag");
      rest.remove_prefix(1);
      if (flag->kind == Kind::toggle) {
        apply(*flag, "1");
      } else if (!rest.empty()) {
        return apply(*flag, rest);
      } else if (flag->letter == 'B' &&
                 (arguments_.empty() || arguments_.front().starts_with('-'))) {
        return apply(*flag,
                     "1");  // gdsio's help gives it a number, which its parser does not need.
      } else if (arguments_.empty()) {
        throw refusal(argument, "its value is missing");
      } else {
        return apply(*flag, next_argument());
      }
    }
  }

  /// As in gdsio, the nth use of a flag is the nth job's, wherever it stands.
  Job& job_for(const ShortFlag& flag) {
    const std::size_t index = uses_[flag.kind == Kind::path ? 'f' : flag.letter]++;
    if (index == settings_.jobs.size()) settings_.jobs.emplace_back();
    return settings_.jobs[index];
  }

  void apply(const ShortFlag& flag, std::string_view value) {
    const Origin origin{fmt::format("-{}", flag.letter)};
    const bool is_global = flag.kind == Kind::toggle || flag.kind == Kind::global;
    static_cast<void>(is_global ? set(settings_, flag.key, value, origin)
                                : set(job_for(flag), flag.key, value, origin));
  }

  std::span<const std::string> arguments_;
  RunSettings settings_;
  std::map<char, std::size_t> uses_;
};

constexpr std::size_t npos = std::string_view::npos;

bool is_in_name(char letter) {
  return letter == '_' || (letter >= '0' && letter <= '9') || (letter >= 'A' && letter <= 'Z') ||
         (letter >= 'a' && letter <= 'z');
}

std::string expand(std::string_view text, const Origin& origin) {
  std::string result;
  for (std::size_t dollar = text.find('$'); dollar != npos; dollar = text.find('$')) {
    result += text.substr(0, dollar);
    text.remove_prefix(dollar + 1);
    const bool has_braces = text.starts_with('{') && text.find('}') != npos;
    const std::string name =
        has_braces ? std::string{text.substr(1, text.find('}') - 1)}
                   : std::string{text.begin(), std::ranges::find_if_not(text, is_in_name)};
    text.remove_prefix(name.size() + (has_braces ? 2 : 0));
    const char* const value = name.empty() ? "$" : std::getenv(name.c_str());
    if (value == nullptr) {
      throw Error{origin.fault(fmt::format("the variable {} is not set", base::quote(name)))};
    }
    result += value;
  }
  return result += text;
}

/// Without its quotes, or else without a comment that follows it after white space.
std::string_view bare(std::string_view value) {
  if (value.starts_with('"') || value.starts_with('\'')) {
    if (const std::size_t end = value.find(value.front(), 1); end != npos) {
      return value.substr(1, end - 1);
    }
  }
  return base::trim(value.substr(0, std::min(value.find(" #"), value.find("\t#"))));
}

class JobFileParser {
 public:
  explicit JobFileParser(const std::string& path) : path_{&path} {}

  void take_line(std::string_view line, std::size_t number) {
    line = base::trim(line);
    if (line.empty() || line.starts_with('#') || line.starts_with(';')) return;
    const Origin origin{fmt::format("line {} of", number), *path_};
    if (line.starts_with('[') && bare(line).ends_with(']')) {
      return start_section(bare(line).substr(1, bare(line).size() - 2), origin);
    }
    const std::size_t equals = line.find('=');
    if (equals == npos) throw Error{origin.fault("it is neither [section] nor key=value")};
    if (!section_) throw Error{origin.fault("it comes before any section", "Start with [global]")};

    const std::string key = base::lower_case(base::trim(line.substr(0, equals)));
    const std::string value = expand(bare(base::trim(line.substr(equals + 1))), origin);
    if (!keys_.insert(key).second) {
      throw Error{origin.fault(fmt::format("the key {} is set twice", base::quote(key)))};
    }
    if (is_global_ ? set(settings_, key, value, origin)
                   : set(settings_.jobs.back(), key, value, origin)) {
      return;
    }
    throw Error{origin.fault(fmt::format("the key {} is unknown in {}", base::quote(key),
                                         is_global_ ? "[global]" : "a job's section"))};
  }

  RunSettings finish() && {
    end_section();
    if (!settings_.jobs.empty()) return std::move(settings_);
    throw Error{Origin{"the job file", *path_}.fault(
        "it has no job", "Add a section such as [job1], with a filename or a directory")};
  }

 private:
  void start_section(std::string_view name, const Origin& origin) {
    end_section();
    section_ = origin;
    is_global_ = base::lower_case(base::trim(name)) == "global";
    if (!is_global_) {
      settings_.jobs.emplace_back();
    } else if (std::exchange(has_global_, true)) {
      throw Error{origin.fault("there is a [global] section already")};
    }
  }

  void end_section() {
    keys_.clear();
    if (section_ && !is_global_ && settings_.jobs.back().path.empty()) {
      throw Error{section_->fault("this job has no filename or directory")};
    }
  }

  const std::string* path_;
  RunSettings settings_;
  std::optional<Origin> section_;
  std::set<std::string> keys_;
  bool is_global_ = false;
  bool has_global_ = false;
};

RunSettings parse_job_file(std::string_view text, const std::string& path) {
  if (text.find('\0') != npos) {
    throw Error{
        Origin{"the job file", path}.fault("it is UTF-16, or not text", "Save it as UTF-8")};
  }
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  JobFileParser parser{path};
  for (std::size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    parser.take_line(line, number);
    text.remove_prefix(line.size());
    if (!text.empty()) text.remove_prefix(text.starts_with("\r\n") ? 2 : 1);
  }
  return std::move(parser).finish();
}

}  // namespace

RunSettings parse_flags(std::span<const std::string> arguments) {
  return FlagParser{arguments}.run();
}

RunSettings read_job_file(const std::string& path) {
  const base::Descriptor file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  if (!file) throw base::system_error(errno, "open the job file", path);
  std::string text(base::mib + 1, '\0');
  for (std::size_t size = 0; size < text.size();) {
    const ssize_t count =
        base::uninterrupted([&] { return ::read(file.get(), &text[size], text.size() - size); });
    if (count < 0) throw base::system_error(errno, "read the job file", path);
    if (count == 0) return parse_job_file({text.data(), size}, path);
    size += static_cast<std::size_t>(count);
  }
  throw Error{Origin{"the job file", path}.fault("it is larger than 1 MiB")};
}

}  // namespace headrace::cli::gdsio
