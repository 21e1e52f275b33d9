#include "transfer/gds/probe.hpp"

#include <fcntl.h>

#include <filesystem>
#include <span>

#include <fmt/core.h>

#include "base/child_process.hpp"
#include "base/text.hpp"
#include "cuda/cufile.hpp"
#include "storage/local/temporary_files.hpp"

// The bounds of the probe's program, which probe_image.cpp embeds.
extern "C" const std::byte headrace_gds_probe_begin;
extern "C" const std::byte headrace_gds_probe_end;

namespace headrace::transfer {
namespace {

constexpr std::chrono::seconds time_limit{20};

std::filesystem::path folder_of(const std::string& path) {
  std::error_code error;
  const auto real = std::filesystem::canonical(path, error);
  return (error ? std::filesystem::absolute(path, error) : real).parent_path();
}

Proof probe_on(const storage::OpenFile& file, Device device, Direction direction) {
  const std::size_t size =
      base::address_of(&headrace_gds_probe_end) - base::address_of(&headrace_gds_probe_begin);
  const auto output = base::run_child({&headrace_gds_probe_begin, size},
                                      {"headrace-gds-probe", cuda::cufile_path(), to_string(device),
                                       direction == Direction::read ? "read" : "write"},
                                      file.direct(), time_limit);
  if (!output) return {.refusal = fmt::format("cuFile hung for {} seconds", time_limit.count())};
  const std::string_view verdict = base::trim(*output);
  if (verdict == probe_says_direct) return {.is_direct = true};
  if (verdict == probe_says_direct_with_batches)
    return {.is_direct = true, .are_batches_direct = true};
  return {.refusal =
              verdict.empty() ? "cuFile crashed when it was tried" : base::printable(verdict)};
}

}  // namespace

Proof probe_gds(const storage::OpenFile& file, Device device, Direction direction) try {
  if (direction == Direction::read) return probe_on(file, device, direction);
  const storage::ScratchName scratch{folder_of(file.path())};  // cuFile opens a file again by name.
  return probe_on({scratch.path(), O_RDWR}, device, direction);
} catch (const Error& error) {
  return {.refusal =
              fmt::format("cannot {}: {}", error.details().operation, error.details().cause)};
}

}  // namespace headrace::transfer
