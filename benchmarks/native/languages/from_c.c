// C's contender in main.cpp. It asks for the reports, which the others get too.

#include <headrace/headrace.h>

uint64_t read_from_c(const char* path, void* memory, size_t size, size_t piece) {
  headrace_file* file;
  if (headrace_file_open(path, HEADRACE_MODE_READ, &file) != HEADRACE_OK) return 0;
  uint64_t bytes = 0;
  for (size_t at = 0; at < size; at += piece) {
    headrace_report* report;
    if (headrace_file_read(file, (char*)memory + at, piece, at, NULL, &report) != HEADRACE_OK)
      break;
    bytes += report->bytes;
    headrace_report_destroy(report);
  }
  headrace_file_close(file);
  return bytes;
}
