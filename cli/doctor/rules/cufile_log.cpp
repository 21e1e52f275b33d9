// What the errors in a cufile.log mean.

#include <algorithm>

#include "doctor/redaction.hpp"
#include "doctor/rules/rules.hpp"

namespace headrace::cli::doctor {
namespace {

struct Explanation {
  const char* id;
  std::array<std::string_view, 3> signs;  ///< In lower case. Any one will do.
  const char* cause;
  const char* fix;
};

// A line takes the first that fits. Those near the end are effects, which follow a cause.
constexpr std::array<Explanation, 16> explanations{{
    {"log-ext4-mode",
     {"mount option not found", "journal options not found", "journal mode for device"},
     "ext4 was not mounted with an explicit data=ordered",
     fixes::ordered_mode},
    {"log-block-device",
     {"unsupported block device"},
     "The file was on LVM, another device-mapper volume, or a disk that is not NVMe",
     fixes::bare_nvme},
    {"log-raid",
     {"raid level not supported", "raid member not supported"},
     "The file was on a RAID that is not of NVMe drives, or of a level that cuFile refuses",
     fixes::bare_nvme},
    {"log-udev",
     {"udev property not found", "error creating udev"},
     "udev had no record of the device, or the file was on an overlay",
     fixes::udev},
    {"log-storage-driver",
     {"driver not registered with"},
     "The storage driver had no hooks for nvidia-fs",
     fixes::storage_hooks},
    {"log-nvidia-fs",
     {"-fs.ko driver not loaded", "driver version mismatch", "-fs driver is not loaded"},
     "nvidia-fs was not loaded, or was too old",
     fixes::nvidia_fs},
    {"log-p2pdma",
     {"errornum: 801", "errornum:801"},
     "P2PDMA failed with 801; probably the driver's registry keys were missing",
     "# This gives the keys that these GPUs need:\nCUFILE_USE_PCIP2PDMA=true headrace doctor"},
    {"log-bar1",
     {"bar-usage failed", "exceeds permitted bar size", "failed to allocate pinned gpu memory"},
     "BAR1, or max_device_pinned_mem_size_kb, was used up",
     fixes::bar1},
    {"log-pinning",
     {"ioctl_return: -22", "error allocating nvfs handle", "not supported on gpu index"},
     "The GPU's memory could not be pinned, as on a GeForce card or with the proprietary module",
     "nvidia-smi -L; cat /proc/driver/nvidia/version"},
    {"log-iommu",
     {"ret -5 ", "ret: -5 ", "ioctl_return: -5 "},
     "A transfer failed with -5; across the root complex, that is probably a translating IOMMU",
     fixes::iommu},
    {"log-metadata",
     {"with drive integrity check"},
     "The drive was formatted with protection metadata",
     "grep . /sys/block/nvme*/metadata_bytes"},
    {"log-rdma",
     {"_peermem.ko is not loaded"},
     "nvidia_peermem was not loaded, which matters only for Weka and GPFS",
     fixes::peer_memory},
    {"log-open-flags",
     {"unsupported flags", "unsupported file open flags"},
     "A file was opened with a flag that cuFile refuses, such as O_APPEND or O_NONBLOCK",
     "# See how the program opens it: strace -f -e trace=openat PROGRAM\nman 2 open"},
    {"log-fork",
     {"fork is not supported"},
     "cuFile was used in a forked child",
     "# Start workers by spawn or exec, as Python does after:\n"
     "# multiprocessing.set_start_method('spawn')\nman 2 fork"},
    {"log-file-refused",
     {"cufilehandleregister error", "volume attributes", "mount options not specified"},
     "cuFile refused a file; the error before this one says why",
     "# Name the folder of that file:\nheadrace doctor ."},
    {"log-compat",
     {"running in compatible mode", "compat mode enabled"},
     "cuFile fell back to compat mode, through host memory",
     "# Name the folder of the data:\nheadrace doctor ."},
}};

constexpr Explanation unexplained{
    "log-other",
    {},
    "cuFile logged other errors",
    "# Run the program again after this, and read the lines before the error:\n"
    "export CUFILE_LOGGING_LEVEL=DEBUG"};

const Explanation* explanation_of(std::string_view line) {
  const std::string lower = base::lower_case(base::trim(line)) + " ";
  for (const Explanation& explanation : explanations) {
    for (const std::string_view sign : explanation.signs) {
      if (!sign.empty() && contains(lower, sign)) return &explanation;
    }
  }
  return contains(line, "ERROR ") ? &unexplained : nullptr;
}

}  // namespace

Findings explain_log(const Log& log) {
  constexpr std::size_t longest_quote = 300;
  struct Hits {
    std::size_t count = 0;
    std::string_view last{};
  };
  std::map<const Explanation*, Hits> hits;
  for (const std::string_view line : base::split(log.text, '\n')) {
    if (contains(line, " INFO ") || contains(line, " DEBUG ") || contains(line, " TRACE "))
      continue;
    if (const Explanation* explanation = explanation_of(line)) {
      hits[explanation] = {hits[explanation].count + 1, base::trim(line)};
    }
  }
  Findings findings;
  const auto add = [&](const Explanation& explanation) {
    const Hits found = hits[&explanation];
    if (found.count == 0) return;
    findings.push_back(Check{explanation.id, log.path}.warn(
        explanation.cause,
        fmt::format("{} line{}, the last: {}", found.count, found.count == 1 ? "" : "s",
                    without_credentials(found.last).substr(0, longest_quote)),
        explanation.fix));
  };
  std::ranges::for_each(explanations, add);
  add(unexplained);
  return findings;
}

}  // namespace headrace::cli::doctor
