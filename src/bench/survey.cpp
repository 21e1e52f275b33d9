#include "bench/survey.hpp"

#include <algorithm>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>

#include "bench/ceilings.hpp"
#include "bench/destination.hpp"
#include "bench/random_data.hpp"
#include "bench/reference_checksum.hpp"
#include "bench/statistics.hpp"
#include "storage/page_cache.hpp"
#include "storage/scratch_name.hpp"

namespace headrace::bench {
namespace {

constexpr int fast_repeats = 5;

template <typename Measure>
double median_of(int repeats, const Measure& measure) {
  std::vector<double> speeds(static_cast<std::size_t>(repeats));
  std::ranges::generate(speeds, measure);
  return median(std::move(speeds));
}

class Surveyor {
 public:
  Surveyor(const File& file, Buffer& memory, const EngineOptions& engine,
           const SurveyOptions& options)
      : file_{&file},
        raw_{&open_file_of(file)},
        memory_{&memory},
        threads_{engine.threads},
        is_bypassing_{engine.cache == Cache::bypass},
        options_{&options} {}

  Survey run() && {
    result_.bytes = memory_->size();
    if (!options_->device.is_host()) {
      link_ = add_ceiling("link", fast_repeats,
                          [&] { return link_speed(options_->device, result_.bytes); });
    }
    measure_cold();
    if (is_bypassing_) {
      result_.notes.emplace_back("no warm read was measured: the page cache is being bypassed");
    } else {
      measure_warm();
    }
    const std::uint32_t expected = reference_checksum(*raw_, result_.bytes, threads_);
    if (std::ranges::count(checksums_, expected) == std::ssize(checksums_))
      return std::move(result_);
    throw Error{{.code = ErrorCode::file_changed,
                 .operation = "measure",
                 .path = raw_->path(),
                 .cause = "a read gave other bytes than a plain read does",
                 .hint = "If nothing is writing to the file, please report this"}};
  }

 private:
  void measure_cold() {
    if (raw_->file_system() == storage::FileSystem::memory || !raw_->direct()) {
      result_.notes.emplace_back(
          "no disk was measured: the file lives in memory, or refuses O_DIRECT");
      return;
    }
    make_cold(*raw_);
    const Ceiling disk =
        add_ceiling("disk", 1, [&] { return disk_read_speed(*raw_, result_.bytes); });
    if (add_workload("cold-read", 1, disk).report.cached_bytes > result_.bytes / 100) {
      result_.notes.emplace_back(
          "the cold read was partly warm: the kernel kept some of the file cached");
    }
  }

  void measure_warm() {
    if (!storage::page_cache::holds(*raw_, {0, result_.bytes})) file_->read(*memory_);
    if (!storage::page_cache::holds(*raw_, {0, result_.bytes})) {
      result_.notes.emplace_back(
          "no warm read was measured: the file does not stay in the page cache");
      return;
    }
    add_workload("warm-read", fast_repeats, add_ceiling("page-cache", fast_repeats, [&] {
                   return page_cache_speed(*raw_, result_.bytes, threads_);
                 }));
  }

  template <typename Measure>
  Ceiling add_ceiling(const char* name, int repeats, const Measure& measure) {
    options_->on_stage(name);
    return result_.ceilings.emplace_back(Ceiling{name, median_of(repeats, measure)});
  }

  const Workload& add_workload(const char* name, int repeats, const Ceiling& supply) {
    options_->on_stage(name);
    Report report;
    const double speed = median_of(repeats, [&] {
      fill(*memory_, 0);
      report = file_->read(*memory_);
      checksums_.push_back(crc32c(*memory_));
      return static_cast<double>(report.bytes) / report.seconds;
    });
    return result_.workloads.emplace_back(
        Workload{name, speed, std::move(report), limit_of(link_, supply)});
  }

  const File* file_;
  const storage::OpenFile* raw_;
  Buffer* memory_;
  unsigned threads_;
  bool is_bypassing_;
  const SurveyOptions* options_;
  Survey result_;
  std::optional<Ceiling> link_;
  std::vector<std::uint32_t> checksums_;
};

}  // namespace

Ceiling limit_of(const std::optional<Ceiling>& link, const Ceiling& supply) {
  return link && link->bytes_per_second < supply.bytes_per_second ? *link : supply;
}

Survey survey(const Engine& engine, const SurveyOptions& options) {
  std::error_code ignored;
  const bool is_folder = std::filesystem::is_directory(options.path, ignored);
  const File file = is_folder
                        ? File{storage::ScratchName{options.path}.path(), Mode::update, engine}
                        : File{options.path, Mode::read, engine};
  const std::uint64_t size = is_folder ? options.size : std::min(options.size, file.size());
  if (size < smallest_survey) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "measure",
                 .path = options.path,
                 .cause = fmt::format("{} bytes are too few to time", size),
                 .hint = "Use at least 1 MiB"}};
  }
  Buffer memory = allocate_within_means(size, options.device);
  if (is_folder) {
    options.on_stage("scratch file");
    write_random(file, size);
  }
  return Surveyor{file, memory, engine.options(), options}.run();
}

}  // namespace headrace::bench
