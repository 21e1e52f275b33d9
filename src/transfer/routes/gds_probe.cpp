#include "transfer/routes/gds_probe.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <span>

#include <fmt/core.h>

#include "base/child_process.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "cuda/cufile.hpp"

// The program built from gds_probe_main.cpp travels inside the library, so that nothing has to be
// installed beside it.
asm(R"(
  .pushsection .rodata
  .hidden headrace_gds_probe_begin, headrace_gds_probe_end
  .globl headrace_gds_probe_begin, headrace_gds_probe_end
headrace_gds_probe_begin:
  .incbin ")" HEADRACE_GDS_PROBE R"("
headrace_gds_probe_end:
  .popsection
)");
extern "C" const std::byte headrace_gds_probe_begin;
extern "C" const std::byte headrace_gds_probe_end;

namespace headrace::transfer {
namespace {

constexpr std::chrono::seconds time_limit{20};

/// Named for a moment, since cuFile refuses O_TMPFILE.
base::Descriptor scratch_beside(const std::string& path) {
  std::error_code error;
  auto folder = std::filesystem::canonical(path, error).parent_path();
  if (error) folder = std::filesystem::absolute(path, error).parent_path();
  std::string name = folder / ".headrace-XXXXXX";
  base::Descriptor scratch{::mkostemp(name.data(), O_CLOEXEC)};
  if (!scratch || ::unlink(name.c_str()) != 0 || ::fcntl(scratch.get(), F_SETFL, O_DIRECT) != 0) {
    throw base::system_error(errno, "make a scratch file in", folder.native());
  }
  return scratch;
}

}  // namespace

Proof probe_gds(const storage::OpenFile& file, Device device, Direction direction) try {
  const bool is_read = direction == Direction::read;
  const base::Descriptor scratch = is_read ? base::Descriptor{} : scratch_beside(file.path());
  const std::size_t size =
      base::address_of(&headrace_gds_probe_end) - base::address_of(&headrace_gds_probe_begin);
  const auto output = base::run_child(
      {&headrace_gds_probe_begin, size},
      {"headrace-gds-probe", cuda::cufile_path(), to_string(device), is_read ? "read" : "write"},
      is_read ? file.direct() : scratch, time_limit);
  if (!output) return {.refusal = fmt::format("cuFile hung for {} seconds", time_limit.count())};
  const std::string_view verdict = base::trim(*output);
  if (verdict == probe_says_direct) return {.is_direct = true};
  if (verdict == probe_says_direct_with_batches)
    return {.is_direct = true, .are_batches_direct = true};
  return {.refusal =
              verdict.empty() ? "cuFile crashed when it was tried" : base::printable(verdict)};
} catch (const Error& error) {
  return {.refusal =
              fmt::format("cannot {}: {}", error.details().operation, error.details().cause)};
}

}  // namespace headrace::transfer
