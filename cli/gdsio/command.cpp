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
that check, and their labels end in _COMPAT.

Examples:
  headrace gdsio -f /mnt/data/test -d 0 -w 8 -s 1G -x 2 -I 1
  headrace gdsio -f /mnt/data/test -d 0 -w 8 -s 1G -x 0 -I 0 -T 10
)";

void run_and_print(const RunSettings& settings, Proof proof) {
  fmt::print("{}", run(settings, proof));
  std::fflush(stdout);
}

void run_job(RunSettings settings) {
  check(settings);
  const auto proof = EngineOptions::from_environment().route == Route::cufile_compat
                         ? Proof::waived
                         : Proof::required;
  // Only one whole pass is sure to write what the reads then look for.
  if (settings.verifies && settings.operation != Operation::read &&
      std::exchange(settings.seconds, 0) != 0) {
    std::fputs("headrace: -T is ignored, since -V makes one pass for writes and random reads\n",
               stderr);
  }
  run_and_print(settings, proof);
  if (!settings.verifies || !writes(settings.operation)) return;
  fmt::print("Verifying data \n");
  run_and_print(read_back(settings), proof);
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
