#include "gdsio/job_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "base/descriptor.hpp"
#include "base/size.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace headrace::bench::gdsio {
namespace {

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

  Settings finish() && {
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
  Settings settings_;
  std::optional<Origin> section_;
  std::set<std::string> keys_;
  bool is_global_ = false;
  bool has_global_ = false;
};

}  // namespace

Settings parse_job_file(std::string_view text, const std::string& path) {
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

Settings read_job_file(const std::string& path) {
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

}  // namespace headrace::bench::gdsio
