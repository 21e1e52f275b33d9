#include <memory>

#include <fmt/core.h>

#include <headrace/file.hpp>

#include "c/transfers.hpp"

using namespace headrace;
using namespace headrace::c;

struct headrace_file {
  File file;
};

namespace {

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

headrace_status headrace_file_open(const char* path, int mode, headrace_file** file) {
  return guard([&] {
    auto& made = output(file, "file");
    made = new headrace_file{File{text(path, "path"), mode_from(mode)}};
  });
}

headrace_status headrace_file_size(const headrace_file* file, uint64_t* size) {
  return guard([&] {
    auto& result = output(size, "size");
    result = opened(file).size();
  });
}

headrace_status headrace_file_read(const headrace_file* file, void* memory, size_t size,
                                   uint64_t offset, const headrace_transfer_options* options,
                                   headrace_report** report) {
  return guard([&] {
    finish(report, [&] {
      return opened(file).read(bytes(memory, size, "memory"), offset, options_from(options));
    });
  });
}

headrace_status headrace_file_read_async(const headrace_file* file, void* memory, size_t size,
                                         uint64_t offset, const headrace_transfer_options* options,
                                         headrace_transfer** transfer) {
  return guard([&] {
    start(transfer, [&] {
      return opened(file).read_async(bytes(memory, size, "memory"), offset, options_from(options));
    });
  });
}

headrace_status headrace_file_write(const headrace_file* file, const void* memory, size_t size,
                                    uint64_t offset, const headrace_transfer_options* options,
                                    headrace_report** report) {
  return guard([&] {
    finish(report, [&] {
      return opened(file).write(bytes(memory, size, "memory"), offset, options_from(options));
    });
  });
}

headrace_status headrace_file_write_async(const headrace_file* file, const void* memory,
                                          size_t size, uint64_t offset,
                                          const headrace_transfer_options* options,
                                          headrace_transfer** transfer) {
  return guard([&] {
    start(transfer, [&] {
      return opened(file).write_async(bytes(memory, size, "memory"), offset, options_from(options));
    });
  });
}

headrace_status headrace_file_gather(const headrace_file* file, void* memory, size_t size,
                                     const uint64_t* offsets, size_t count, const uint64_t* lengths,
                                     size_t length_count, const headrace_transfer_options* options,
                                     headrace_report** report) {
  return guard([&] {
    finish(report, [&] {
      return opened(file).gather(bytes(memory, size, "memory"), list(offsets, count, "offsets"),
                                 lengths_from(lengths, length_count, count), options_from(options));
    });
  });
}

headrace_status headrace_file_gather_async(const headrace_file* file, void* memory, size_t size,
                                           const uint64_t* offsets, size_t count,
                                           const uint64_t* lengths, size_t length_count,
                                           const headrace_transfer_options* options,
                                           headrace_transfer** transfer) {
  return guard([&] {
    start(transfer, [&] {
      return opened(file).gather_async(
          bytes(memory, size, "memory"), list(offsets, count, "offsets"),
          lengths_from(lengths, length_count, count), options_from(options));
    });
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
