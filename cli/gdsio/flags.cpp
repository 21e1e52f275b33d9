#include "gdsio/flags.hpp"

#include <algorithm>
#include <array>
#include <map>

#include <fmt/core.h>

#include "base/text.hpp"

namespace headrace::bench::gdsio {
namespace {

enum class Kind { toggle, global, path, of_job };

/// A flag is another name for a key of a job file.
struct Flag {
  char letter;
  Kind kind;
  std::string_view key;
};

constexpr auto flags = std::to_array<Flag>({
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

Error refusal(std::string_view word, const char* cause) {
  return Error{Origin{base::quote(word)}.fault(cause, "See `headrace gdsio -h`")};
}

class Parser {
 public:
  explicit Parser(std::span<const std::string> words) : words_{words} {}

  Settings run() && {
    while (!words_.empty()) take_word(next_word());
    for (const char letter : {'d', 'n', 'w'}) {
      if (uses_[letter] == 0 || uses_[letter] == uses_['f']) continue;
      throw Error{Origin{fmt::format("-{}", letter)}.fault(
          fmt::format("it comes {} times, but -f or -D {} times", uses_[letter], uses_['f']),
          "Give it once for each")};
    }
    return std::move(settings_);
  }

 private:
  std::string_view next_word() {
    const std::string_view word = words_.front();
    words_ = words_.subspan(1);
    return word;
  }

  void take_word(std::string_view word) {
    if (word.size() < 2 || word.front() != '-') throw refusal(word, "it is not a flag");
    for (std::string_view rest = word.substr(1); !rest.empty();) {
      const auto flag = std::ranges::find(flags, rest.front(), &Flag::letter);
      if (flag == flags.end()) throw refusal(word, "there is no such flag");
      rest.remove_prefix(1);
      if (flag->kind == Kind::toggle) {
        apply(*flag, "1");
      } else if (!rest.empty()) {
        return apply(*flag, rest);
      } else if (flag->letter == 'B' && (words_.empty() || words_.front().starts_with('-'))) {
        return apply(*flag,
                     "1");  // gdsio's help gives it a number, which its parser does not need.
      } else if (words_.empty()) {
        throw refusal(word, "its value is missing");
      } else {
        return apply(*flag, next_word());
      }
    }
  }

  /// As in gdsio, the nth use of a flag is the nth job's, wherever it stands.
  Job& job_for(const Flag& flag) {
    const std::size_t index = uses_[flag.kind == Kind::path ? 'f' : flag.letter]++;
    if (index == settings_.jobs.size()) settings_.jobs.emplace_back();
    return settings_.jobs[index];
  }

  void apply(const Flag& flag, std::string_view value) {
    const Origin origin{fmt::format("-{}", flag.letter)};
    const bool is_global = flag.kind == Kind::toggle || flag.kind == Kind::global;
    static_cast<void>(is_global ? set(settings_, flag.key, value, origin)
                                : set(job_for(flag), flag.key, value, origin));
  }

  std::span<const std::string> words_;
  Settings settings_;
  std::map<char, std::size_t> uses_;
};

}  // namespace

Settings parse_flags(std::span<const std::string> words) { return Parser{words}.run(); }

}  // namespace headrace::bench::gdsio
