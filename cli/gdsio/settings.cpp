#include "gdsio/settings.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/text.hpp"

namespace headrace::cli::gdsio {
namespace {

constexpr std::uint64_t largest_request = 0x7ffff000;  // The most that one read(2) moves.

/// A setting's text, to be read as one type or another.
class Value {
 public:
  Value(std::string_view text, const Origin& origin) : text_{text}, origin_{&origin} {}

  template <typename Integer>
  [[nodiscard]] Integer number(Integer least, Integer most) const {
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

  [[nodiscard]] Operation operation() const try {
    if (base::parse_integer<int>(text_)) return static_cast<Operation>(number(0, 3));
    return bench::parse_operation(text_);
  } catch (const Error&) {
    throw Error{is_not("0 to 3, read, write, randread or randwrite")};
  }

 private:
  [[nodiscard]] ErrorDetails is_not(std::string_view wanted) const {
    return origin_->fault(fmt::format("{} is not {}", base::quote(text_), wanted));
  }

  std::string_view text_;
  const Origin* origin_;
};

struct Toggle {
  std::string_view key;
  bool RunSettings::* member;
};

constexpr std::array toggles{Toggle{"do_verify", &RunSettings::verifies},
                             Toggle{"unaligned_random", &RunSettings::is_unaligned},
                             Toggle{"fill_random", &RunSettings::fills_randomly},
                             Toggle{"refill_buffer", &RunSettings::refills},
                             Toggle{"skip_bufregister", &RunSettings::skips_registration},
                             Toggle{"enable_nvlinks", &RunSettings::enables_peers},
                             Toggle{"no_o_direct", &RunSettings::is_buffered},
                             Toggle{"job_statistics", &RunSettings::prints_jobs}};

void require_valid(bool is_so, const char* cause) {
  if (is_so) return;
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = "run this job",
               .cause = cause,
               .hint = "See `headrace gdsio -h`"}};
}

bool is_aligned(const RunSettings& settings) {
  const RequestSizes& sizes = settings.request_sizes;
  std::uint64_t all = sizes.least | sizes.most | sizes.step;
  for (const Job& job : settings.jobs) all |= job.offset.value_or(settings.offset);
  if (is_random(settings.operation)) all |= settings.is_unaligned ? 1 : settings.alignment;
  return all % storage::block_size == 0;
}

}  // namespace

ErrorDetails Origin::fault(std::string cause, std::string hint) const {
  return {.code = ErrorCode::invalid_argument,
          .operation = "understand " + name,
          .path = path,
          .cause = std::move(cause),
          .hint = std::move(hint)};
}

bool set(RunSettings& settings, std::string_view key, std::string_view text, const Origin& origin) {
  const Value value{text, origin};
  if (const auto toggle = std::ranges::find(toggles, key, &Toggle::key); toggle != toggles.end()) {
    settings.*toggle->member = value.toggle();
  } else if (key == "xfer_type") {
    settings.type = static_cast<TransferType>(value.number(0, 7));
  } else if (key == "mem_type") {
    settings.memory = static_cast<Memory>(value.number(0, 4));
  } else if (key == "rw") {
    settings.operation = value.operation();
  } else if (key == "bs") {
    settings.request_sizes = value.request_sizes();
  } else if (key == "size") {
    settings.size = value.size();
  } else if (key == "start_offset") {
    settings.offset = value.size();
  } else if (key == "alignment_size") {
    settings.alignment = value.size();
  } else if (key == "runtime") {
    settings.seconds = value.number(0U, std::numeric_limits<unsigned>::max());
  } else if (key == "random_seed") {
    settings.seed = value.number(std::uint64_t{0}, std::numeric_limits<std::uint64_t>::max());
  } else if (key == "rwmixread") {
    settings.read_percent = value.number(0U, 100U);
  } else if (key == "batch_size") {
    settings.batch_size = value.number(1U, RunSettings::max_threads);
  } else {
    return key == "name";
  }
  return true;
}

bool set(Job& job, std::string_view key, std::string_view text, const Origin& origin) {
  const Value value{text, origin};
  if (key == "filename" || key == "directory") {
    if (text.empty()) throw Error{origin.fault("the path is empty")};
    if (!job.path.empty()) throw Error{origin.fault("this job has a file or a directory already")};
    job.path = text;
    job.is_folder = key == "directory";
  } else if (key == "rdma_url") {
    throw Error{origin.fault(fmt::format("the RDMA target {} is not supported", base::quote(text)),
                             "Mount the storage, and name a file or a directory")};
  } else if (key == "gpu_dev_id") {
    job.gpu = value.number(0, 63);
  } else if (key == "numa_node") {
    // Scripts pass on what sysfs says, which is -1 for a device with no node.
    if (const int node = value.number(-1, 1023); node >= 0)
      job.numa_node = static_cast<unsigned>(node);
  } else if (key == "num_threads") {
    job.threads = value.number(1U, RunSettings::max_threads);
  } else if (key == "start_offset") {
    job.offset = value.size();
  } else if (key == "size") {
    job.length = value.size();
  } else {
    return false;
  }
  return true;
}

void check(const RunSettings& settings) {
  require_valid(!settings.jobs.empty(), "no file (-f) or directory (-D) is named");
  std::uint64_t threads = 0;
  for (const Job& job : settings.jobs) {
    require_valid(job.is_folder == settings.jobs.front().is_folder,
                  "files (-f) and directories (-D) cannot be mixed");
    require_valid(job.gpu || settings.type == TransferType::host_only,
                  "a job names no GPU (-d); only -x 1 needs none");
    require_valid(settings.size || job.length || job.is_folder || settings.threads_of(job) == 1,
                  "a file that threads share (-w) needs a size (-s), such as -s 1G");
    threads += settings.threads_of(job);
  }
  require_valid(threads <= RunSettings::max_threads, "there are more than 4096 threads");
  require_valid(settings.memory < Memory::pinned || uses_cufile(settings.type),
                "host memory (-m 2, 3 or 4) is for -x 0, 5, 6 and 7");
  require_valid(
      settings.memory != Memory::virtual_device ||
          (settings.type != TransferType::host_only && settings.type != TransferType::managed),
      "-m 1 is not for -x 1 or 3");
  require_valid(!settings.batch_size || is_batched(settings.type), "-B is for -x 6 and 7");
  require_valid(!settings.read_percent || settings.type == TransferType::batch,
                "a mix (-M) is for -x 6");
  require_valid(!settings.read_percent || !settings.verifies, "a mix (-M) cannot be verified (-V)");
  const bool needs_alignment = settings.type == TransferType::batch ||
                               (!uses_cufile(settings.type) && settings.uses_o_direct());
  require_valid(!needs_alignment || is_aligned(settings),
                "this transfer type (-x) needs sizes and offsets that are multiples of 4K");
}

RunSettings read_back(RunSettings writing) {
  writing.operation = is_random(writing.operation) ? Operation::random_read : Operation::read;
  for (Job& job : writing.jobs) {
    // With no size, a write makes one request, but a verifying read would take the whole file.
    if (!writing.size && !job.length) job.length = writing.request_sizes.most;
  }
  return writing;
}

}  // namespace headrace::cli::gdsio
