// The C functions for files, transfers and reports.

#include <memory>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include <headrace/file.hpp>

#include "c/call.hpp"

struct headrace_file {
  headrace::File file;
};

namespace headrace::c {
namespace {

/// C's view of a report, and all that it points to.
class OwnedReport : public headrace_report {
 public:
  explicit OwnedReport(Report report) : headrace_report{}, report_{std::move(report)} {
    for (const auto& [name, moved] : report_.routes) routes_.push_back({name.c_str(), moved});
    for (const std::string& note : report_.notes) notes_.push_back(note.c_str());
    static_cast<headrace_report&>(*this) = {.bytes = report_.bytes,
                                            .seconds = report_.seconds,
                                            .cached_bytes = report_.cached_bytes,
                                            .verified_bytes = report_.verified_bytes,
                                            .routes = routes_.data(),
                                            .route_count = routes_.size(),
                                            .notes = notes_.data(),
                                            .note_count = notes_.size(),
                                            .crc32c = report_.crc32c ? &*report_.crc32c : nullptr,
                                            .target = number_of(report_.target),
                                            .stored_bytes = report_.stored_bytes};
  }
  OwnedReport(const OwnedReport&) = delete;
  OwnedReport& operator=(const OwnedReport&) = delete;

 private:
  Report report_;
  std::vector<headrace_route_bytes> routes_;
  std::vector<const char*> notes_;
};

const File& opened(const headrace_file* file) { return required(file, "file").file; }

Mode mode_from(int mode) {
  switch (mode) {
    case HEADRACE_MODE_READ: return Mode::read;
    case HEADRACE_MODE_UPDATE: return Mode::update;
    case HEADRACE_MODE_WRITE: return Mode::write;
    case HEADRACE_MODE_REPLACE: return Mode::replace;
    default: refuse_value("mode", mode);
  }
}

Lengths lengths_from(const std::uint64_t* lengths, std::size_t length_count, std::size_t count) {
  if (length_count != 1 && length_count != count) {
    throw Refusal{
        fmt::format("it was given {} offsets and {} lengths. Give one length, or one for "
                    "each offset",
                    count, length_count)};
  }
  const Lengths::List each = list(lengths, length_count, "lengths");
  return length_count == 1 ? Lengths{each.front()} : Lengths{each};
}

}  // namespace

TransferOptions options_from(const headrace_transfer_options* options) {
  const auto given = current(options, "options");
  constexpr std::uint64_t known_flags = HEADRACE_TRANSFER_DURABLE | HEADRACE_TRANSFER_CHECKSUM |
                                        HEADRACE_TRANSFER_ENQUEUE | HEADRACE_TRANSFER_NO_VERIFY |
                                        HEADRACE_TRANSFER_UNSAFE_CASTING;
  check_flags(given.flags, known_flags, "options");
  TransferOptions known{.stream = view_of(given.stream),
                        .enqueue = (given.flags & HEADRACE_TRANSFER_ENQUEUE) != 0,
                        .durable = (given.flags & HEADRACE_TRANSFER_DURABLE) != 0,
                        .checksum = (given.flags & HEADRACE_TRANSFER_CHECKSUM) != 0,
                        .verify = (given.flags & HEADRACE_TRANSFER_NO_VERIFY) == 0};
  if ((given.flags & HEADRACE_TRANSFER_UNSAFE_CASTING) != 0) known.casting = Casting::unsafe;
  if (given.route != nullptr) known.route = parse_route(given.route);
  if (given.cache != nullptr) known.cache = parse_cache(given.cache);
  return known;
}

headrace_report* new_report(Report report) { return new OwnedReport{std::move(report)}; }

}  // namespace headrace::c

using namespace headrace;
using namespace headrace::c;

headrace_status headrace_file_open(const char* path, int mode, headrace_file** file) {
  return guard_result(file, "file",
                      [&] { return new headrace_file{File{text(path, "path"), mode_from(mode)}}; });
}

headrace_status headrace_file_size(const headrace_file* file, uint64_t* size) {
  return guard_result(size, "size", [&] { return opened(file).size(); });
}

headrace_status headrace_file_read(const headrace_file* file, void* memory, size_t size,
                                   uint64_t offset, const headrace_transfer_options* options,
                                   headrace_report** report) {
  return guard_report(report, [&] {
    return opened(file).read(bytes(memory, size, "memory"), offset, options_from(options));
  });
}

headrace_status headrace_file_read_async(const headrace_file* file, void* memory, size_t size,
                                         uint64_t offset, const headrace_transfer_options* options,
                                         headrace_transfer** transfer) {
  return guard_transfer(transfer, [&] {
    return opened(file).read_async(bytes(memory, size, "memory"), offset, options_from(options));
  });
}

headrace_status headrace_file_write(const headrace_file* file, const void* memory, size_t size,
                                    uint64_t offset, const headrace_transfer_options* options,
                                    headrace_report** report) {
  return guard_report(report, [&] {
    return opened(file).write(bytes(memory, size, "memory"), offset, options_from(options));
  });
}

headrace_status headrace_file_write_async(const headrace_file* file, const void* memory,
                                          size_t size, uint64_t offset,
                                          const headrace_transfer_options* options,
                                          headrace_transfer** transfer) {
  return guard_transfer(transfer, [&] {
    return opened(file).write_async(bytes(memory, size, "memory"), offset, options_from(options));
  });
}

headrace_status headrace_file_gather(const headrace_file* file, void* memory, size_t size,
                                     const uint64_t* offsets, size_t count, const uint64_t* lengths,
                                     size_t length_count, const headrace_transfer_options* options,
                                     headrace_report** report) {
  return guard_report(report, [&] {
    return opened(file).gather(bytes(memory, size, "memory"), list(offsets, count, "offsets"),
                               lengths_from(lengths, length_count, count), options_from(options));
  });
}

headrace_status headrace_file_gather_async(const headrace_file* file, void* memory, size_t size,
                                           const uint64_t* offsets, size_t count,
                                           const uint64_t* lengths, size_t length_count,
                                           const headrace_transfer_options* options,
                                           headrace_transfer** transfer) {
  return guard_transfer(transfer, [&] {
    return opened(file).gather_async(bytes(memory, size, "memory"), list(offsets, count, "offsets"),
                                     lengths_from(lengths, length_count, count),
                                     options_from(options));
  });
}

headrace_status headrace_file_commit(const headrace_file* file) {
  return guard([&] { opened(file).commit(); });
}

headrace_status headrace_file_close(headrace_file* file) {
  return guard([&] {
    std::unique_ptr<headrace_file> { &required(file, "file") } -> file.close();
  });
}

headrace_status headrace_file_discard(headrace_file* file) {
  return guard([&] { delete &required(file, "file"); });
}

headrace_status headrace_report_destroy(headrace_report* report) {
  return guard([&] { delete &static_cast<OwnedReport&>(required(report, "report")); });
}

headrace_status headrace_transfer_wait(const headrace_transfer* transfer,
                                       headrace_report** report) {
  return guard_report(report, [&] { return required(transfer, "transfer").transfer.wait(); });
}

headrace_status headrace_transfer_done(const headrace_transfer* transfer, bool* done) {
  return guard_result(done, "done", [&] { return required(transfer, "transfer").transfer.done(); });
}

headrace_status headrace_transfer_cancel(const headrace_transfer* transfer) {
  return guard([&] { required(transfer, "transfer").transfer.cancel(); });
}

headrace_status headrace_transfer_destroy(headrace_transfer* transfer) {
  return guard([&] { delete &required(transfer, "transfer"); });
}
