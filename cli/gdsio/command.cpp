#include "command.hpp"

#include <algorithm>
#include <cstdio>
#include <utility>

#include <fmt/core.h>

#include "gdsio/settings.hpp"
#include "output.hpp"

namespace headrace::cli::gdsio {
namespace {

// gdsio's exit statuses.
constexpr int bad_size_or_file = 1;
constexpr int other_failure = 255;

constexpr const char* version = "gdsio version :1.12 (headrace " HEADRACE_VERSION ")\n";

constexpr const char* gdsio_help = R"(Usage: headrace gdsio FLAG...
       headrace gdsio JOB_FILE

Flags of one job (repeat them for more jobs):
  -f FILE      One file, shared by the job's threads
  -D DIR       A folder, with a file for each thread: gdsio.0, gdsio.1 and so on
  -d N         The GPU's index (not needed with -x 1)
  -n N         The NUMA node of the threads, or -1 for any
  -w N         The number of threads; with -x 6 and 7, the requests in a batch

Flags for all jobs:
  -x N         0 GDS, 1 host only, 2 through the host, 3 managed memory, 4 the page cache,
               5 GDS on streams, 6 GDS in batches, 7 GDS in batches on streams
  -I N         0 read, 1 write, 2 random read, 3 random write. Writes overwrite the file
  -o, -s SIZE  Where the data starts and ends in each file. Threads that share a file need -s.
               Without it, a read with -V takes the whole file, and others make one request
  -i SIZE      The size of a request, or MIN:MAX:STEP; by default 1M
  -T SECONDS   Repeat for this many seconds
  -V           Write a pattern and read it back, or check it while reading
  -R, -F       Write random bytes, generated once (-R) or for each write (-F)
  -k N         The random seed
  -a SIZE, -U  Align random offsets to SIZE (-a), or leave them unaligned (-U)
  -m N         0 cudaMalloc, 1 cuMem, 2 pinned, 3 malloc, 4 mmap
  -b           Do not register buffers with cuFile
  -p           Enable peer access between GPUs
  -B N         The requests in a batch, if -w is not given
  -M PERCENT   With -x 6: read this share of the requests, and write the others
  -O 1         Do not use O_DIRECT
  -J           Print statistics for each job

-x 0, 5, 6 and 7 fail unless GDS really works. With HEADRACE_ROUTE=cufile-compat they run without
that check, and their labels end in _COMPAT. Host memory (-m 2 to 4) and -O 1 cannot be proved to
use GDS.

Writes are not synced. With -x 6 and 7, a job's own size is for each entry. Sizes may have fractions
and the unit T. The exit status is 1 for a bad size or a file that cannot be opened, and 255 for
other errors.

Examples:
  headrace gdsio -f /mnt/data/test -d 0 -w 8 -s 1G -x 2 -I 1
  headrace gdsio -f /mnt/data/test -d 0 -w 8 -s 1G -x 0 -I 0 -T 10
)";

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

/// Throws `invalid_argument` if the settings contradict each other.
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

/// The settings that read exactly what `writing` wrote.
RunSettings read_back(RunSettings writing) {
  writing.operation = is_random(writing.operation) ? Operation::random_read : Operation::read;
  for (Job& job : writing.jobs) {
    // With no size, a write makes one request, but a verifying read would take the whole file.
    if (!writing.size && !job.length) job.length = writing.request_sizes.most;
  }
  return writing;
}

void run_job(RunSettings settings) {
  check(settings);
  settings.allows_compat = EngineOptions::from_environment().route == Route::cufile_compat;
  // Only one whole pass is sure to write what the reads then look for.
  if (settings.verifies && settings.operation != Operation::read &&
      std::exchange(settings.seconds, 0) != 0) {
    std::fputs("headrace: -T is ignored, since -V makes one pass for writes and random reads\n",
               stderr);
  }
  fmt::print("{}", run(settings));
  std::fflush(stdout);
  if (!settings.verifies || !writes(settings.operation)) return;
  fmt::print("Verifying data \n");
  fmt::print("{}", run(read_back(settings)));
  std::fflush(stdout);
}

class Gdsio final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("gdsio", "Run a benchmark with the flags, job files and output of NVIDIA's gdsio",
               "  headrace gdsio -f /mnt/data/test -d 0 -w 8 -s 1G -x 2 -I 1");
    flags.unparsed = &arguments_;
  }

  [[nodiscard]] int run() const override try {
    const auto asks_for_help = [](const auto& argument) {
      return argument == "-h" || argument == "--help";
    };
    if (arguments_.empty() || std::ranges::any_of(arguments_, asks_for_help)) {
      fmt::print("{}{}", version, gdsio_help);
      return arguments_.empty() ? other_failure : done;
    }
    if (arguments_.front() == "-v") {
      fmt::print("{}", version);
    } else if (arguments_.size() == 1 && !arguments_.front().starts_with('-')) {
      run_job(read_job_file(arguments_.front()));
    } else {
      run_job(parse_flags(arguments_));
    }
    return done;
  } catch (const BadSizeOrFile& error) {
    print_error(error, false);
    return bad_size_or_file;
  } catch (const std::exception& error) {
    print_error(error, false);
    return other_failure;
  }

 private:
  std::vector<std::string> arguments_;
};

}  // namespace

}  // namespace headrace::cli::gdsio

std::unique_ptr<headrace::cli::Command> headrace::cli::gdsio_command() {
  return std::make_unique<gdsio::Gdsio>();
}
