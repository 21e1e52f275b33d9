// Reads gdsio's flags and job files.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "gdsio/settings.hpp"

namespace headrace::cli::gdsio {
namespace {

/// Where a setting came from, for messages: a flag, or a line of a file.
struct Origin {
  std::string name;
  std::string path{};

  [[nodiscard]] ErrorDetails fault(std::string cause, std::string hint = {}) const {
    return {.code = ErrorCode::invalid_argument,
            .operation = "understand " + name,
            .path = path,
            .cause = std::move(cause),
            .hint = std::move(hint)};
  }
};

constexpr std::uint64_t largest_request = 0x7ffff000;  // The most that one read(2) moves.

/// A setting's text, to be read as one type or another.
class Value {
 public:
  Value(std::string_view text, const Origin& origin) : text_{text}, origin_{&origin} {}

  template <typename Integer>
  [[nodiscard]] Integer number(Integer least = 0,
                               Integer most = std::numeric_limits<Integer>::max()) const {
    const auto number = base::parse_integer<Integer>(text_);
    if (number && *number >= least && *number <= most) return *number;
    throw Error{is_not(fmt::format("a number from {} to {}", least, most))};
  }

  [[nodiscard]] bool toggle() const {
    const std::string word = base::lower_case(text_);
    if (word == "true" || word == "yes" || word == "on") return true;
    if (word == "false" || word == "no" || word == "off") return false;
    return number(0, 1) == 1;
  }

  /// To gdsio, "MB" is "MiB".
  [[nodiscard]] std::uint64_t size() const try {
    std::string text = base::lower_case(base::trim(text_));
    if (text.ends_with('b') && !text.ends_with("bb")) text.pop_back();
    return base::parse_size(text);
  } catch (const Error&) {
    throw BadSizeOrFile{is_not("a size such as 4096, 4K, 8M or 1G")};
  }

  [[nodiscard]] RequestSizes request_sizes() const {
    const auto parts = base::split(text_, ':');
    if (parts.size() != 1 && parts.size() != 3) {
      throw BadSizeOrFile{is_not("a size, or MIN:MAX:STEP")};
    }
    const auto part = [&](std::size_t i) {
      return Value{parts[i % parts.size()], *origin_}.size();
    };
    const RequestSizes sizes{part(0), part(1), part(2)};
    if (sizes.least > 0 && sizes.least <= sizes.most && sizes.most <= largest_request &&
        sizes.step > 0 && sizes.step <= sizes.most) {
      return sizes;
    }
    throw Error{is_not(parts.size() == 1 ? "above 0 and below 2G"
                                         : "a rising range below 2G, with a step up to its end")};
  }

  [[nodiscard]] Operation operation() const {
    const std::string word = base::lower_case(base::trim(text_));
    for (int i = 0; i < std::ssize(bench::operation_names); ++i) {
      if (word == name_of(Operation{i}) || base::parse_integer<int>(word) == i) return Operation{i};
    }
    throw Error{is_not("0 to 3, read, write, randread or randwrite")};
  }

  [[nodiscard]] std::string_view text() const { return text_; }
  [[nodiscard]] const Origin& origin() const { return *origin_; }

 private:
  [[nodiscard]] ErrorDetails is_not(std::string_view wanted) const {
    return origin_->fault(fmt::format("{} is not {}", base::quote(text_), wanted));
  }

  std::string_view text_;
  const Origin* origin_;
};

/// A key of a job file, and the flag that is another name for it.
template <typename Owner>
struct Key {
  std::string_view flag;  ///< In getopt's notation, where a colon means that it takes a value.
  std::string_view name;
  void (*set)(Owner&, Value);
};

constexpr unsigned most_threads = RunSettings::max_threads;

constexpr auto global_keys = std::to_array<Key<RunSettings>>({
    {"", "name", [](auto&, Value) {}},
    {"x:", "xfer_type", [](auto& run, Value v) { run.type = TransferType{v.number(0, 7)}; }},
    {"m:", "mem_type", [](auto& run, Value v) { run.memory = Memory{v.number(0, 4)}; }},
    {"I:", "rw", [](auto& run, Value v) { run.operation = v.operation(); }},
    {"i:", "bs", [](auto& run, Value v) { run.request_sizes = v.request_sizes(); }},
    {"s:", "size", [](auto& run, Value v) { run.size = v.size(); }},
    {"o:", "start_offset", [](auto& run, Value v) { run.offset = v.size(); }},
    {"a:", "alignment_size", [](auto& run, Value v) { run.alignment = v.size(); }},
    {"T:", "runtime", [](auto& run, Value v) { run.seconds = v.number<unsigned>(); }},
    {"k:", "random_seed", [](auto& run, Value v) { run.seed = v.number<std::uint64_t>(); }},
    {"M:", "rwmixread", [](auto& run, Value v) { run.read_percent = v.number(0U, 100U); }},
    {"B::", "batch_size", [](auto& run, Value v) { run.batch_size = v.number(1U, most_threads); }},
    {"O:", "no_o_direct", [](auto& run, Value v) { run.is_buffered = v.toggle(); }},
    {"V", "do_verify", [](auto& run, Value v) { run.verifies = v.toggle(); }},
    {"U", "unaligned_random", [](auto& run, Value v) { run.is_unaligned = v.toggle(); }},
    {"R", "fill_random", [](auto& run, Value v) { run.fills_randomly = v.toggle(); }},
    {"F", "refill_buffer", [](auto& run, Value v) { run.refills = v.toggle(); }},
    {"b", "skip_bufregister", [](auto& run, Value v) { run.skips_registration = v.toggle(); }},
    {"p", "enable_nvlinks", [](auto& run, Value v) { run.enables_peers = v.toggle(); }},
    {"J", "job_statistics", [](auto& run, Value v) { run.prints_jobs = v.toggle(); }},
});

template <bool IsFolder>
void set_path(Job& job, Value value) {
  const Origin& origin = value.origin();
  if (value.text().empty()) throw Error{origin.fault("the path is empty")};
  if (!job.path.empty()) throw Error{origin.fault("this job has a file or a directory already")};
  job.path = value.text();
  job.is_folder = IsFolder;
}

void refuse_rdma(Job& /*job*/, Value url) {
  throw Error{url.origin().fault(
      fmt::format("the RDMA target {} is not supported", base::quote(url.text())),
      "Mount the storage, and name a file or a directory")};
}

/// Scripts pass on what sysfs says, which is -1 for a device with no node.
void set_numa_node(Job& job, Value value) {
  if (const int node = value.number(-1, 1023); node >= 0)
    job.numa_node = static_cast<unsigned>(node);
}

constexpr auto job_keys = std::to_array<Key<Job>>({
    {"f:", "filename", set_path<false>},
    {"D:", "directory", set_path<true>},
    {"P:", "rdma_url", refuse_rdma},
    {"n:", "numa_node", set_numa_node},
    {"d:", "gpu_dev_id", [](auto& job, Value v) { job.gpu = v.number(0, 63); }},
    {"w:", "num_threads", [](auto& job, Value v) { job.threads = v.number(1U, most_threads); }},
    {"", "start_offset", [](auto& job, Value v) { job.offset = v.size(); }},
    {"", "size", [](auto& job, Value v) { job.length = v.size(); }},
});

/// Returns false if there is no key of that name.
template <typename Owner, typename Keys>
bool set_key(Owner& owner, const Keys& keys, std::string_view name, Value value) {
  const auto key = std::ranges::find(keys, name, &Key<Owner>::name);
  if (key != keys.end()) key->set(owner, value);
  return key != keys.end();
}

/// As in gdsio, the nth use of a job's flag is the nth job's, wherever it stands. `uses` counts
/// them, with -D as -f.
void set_flag(RunSettings& settings, char letter, std::string_view text,
              std::map<char, std::size_t>& uses) {
  const Origin origin{fmt::format("-{}", letter)};
  const auto is_named = [&](const auto& key) { return key.flag.starts_with(letter); };
  if (const auto key = std::ranges::find_if(global_keys, is_named); key != global_keys.end()) {
    return key->set(settings, {text, origin});
  }
  const std::size_t index = uses[letter == 'D' ? 'f' : letter]++;
  if (index == settings.jobs.size()) settings.jobs.emplace_back();
  std::ranges::find_if(job_keys, is_named)->set(settings.jobs[index], {text, origin});
}

Error refusal(std::string_view argument, const char* cause) {
  return Error{Origin{base::quote(argument)}.fault(cause, "See `headrace gdsio -h`")};
}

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
    if (is_global_ ? set_key(settings_, global_keys, key, {value, origin})
                   : set_key(settings_.jobs.back(), job_keys, key, {value, origin})) {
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

RunSettings parse_flags(std::vector<std::string> arguments) {
  std::string flags = "+:";  // getopt is to keep the order, and to print nothing.
  for (const auto& key : global_keys) flags += key.flag;
  for (const auto& key : job_keys) flags += key.flag;
  arguments.insert(arguments.begin(), "gdsio");
  std::vector<char*> words;
  for (std::string& argument : arguments) words.push_back(argument.data());
  const int count = static_cast<int>(words.size());
  char** const argv = words.data();

  RunSettings settings;
  std::map<char, std::size_t> uses;
  while (optind < count) {
    const char* const argument = argv[optind];
    const int letter = ::getopt(count, argv, flags.c_str());
    if (letter == -1) throw refusal(argument, "it is not a flag");
    if (letter == '?') throw refusal(argument, "there is no such flag");
    if (letter == ':') throw refusal(argument, "its value is missing");
    // gdsio's help gives -B a number, which its parser does not need.
    if (letter == 'B' && optarg == nullptr && optind < count && *argv[optind] != '-') {
      optarg = argv[optind++];
    }
    set_flag(settings, static_cast<char>(letter), optarg != nullptr ? optarg : "1", uses);
  }
  for (const char letter : {'d', 'n', 'w'}) {
    if (uses[letter] == 0 || uses[letter] == uses['f']) continue;
    throw Error{Origin{fmt::format("-{}", letter)}.fault(
        fmt::format("it comes {} times, but -f or -D {} times", uses[letter], uses['f']),
        "Give it once for each -f or -D")};
  }
  return settings;
}

RunSettings read_job_file(const std::string& path) {
  std::ifstream file{path};
  if (!file) throw base::system_error(errno, "open the job file", path);
  std::string text(base::mib + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (file.bad()) throw base::system_error(errno, "read the job file", path);
  text.resize(static_cast<std::size_t>(file.gcount()));
  if (text.size() <= base::mib) return parse_job_file(text, path);
  throw Error{Origin{"the job file", path}.fault("it is larger than 1 MiB")};
}

}  // namespace headrace::cli::gdsio
