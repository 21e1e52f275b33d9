// Loads a file into GPU memory from C, and prints the routes that it took.
// Usage: read_file_c PATH

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <headrace/headrace.h>

static void check(headrace_status status) {
  if (status == HEADRACE_OK) return;
  fprintf(stderr, "%s\n", headrace_error_message());
  exit(1);
}

int main(int argc, char** argv) {
  int gpus;
  check(headrace_gpu_count(&gpus));

  headrace_file* file;
  uint64_t size;
  check(headrace_file_open(argc > 1 ? argv[1] : argv[0], HEADRACE_MODE_READ, &file));
  check(headrace_file_size(file, &size));

  headrace_buffer* buffer;
  void* memory;
  check(headrace_buffer_create(size, gpus > 0 ? 0 : HEADRACE_HOST, NULL, &buffer));
  check(headrace_buffer_data(buffer, &memory));

  const headrace_transfer_options options = {sizeof options, .flags = HEADRACE_TRANSFER_CHECKSUM};
  headrace_report* report;
  check(headrace_file_read(file, memory, size, 0, &options, &report));
  for (size_t i = 0; i < report->route_count; ++i) {
    printf("%" PRIu64 " bytes by %s\n", report->routes[i].bytes, report->routes[i].route);
  }
  printf("CRC-32C %08" PRIx32 "\n", *report->crc32c);

  headrace_report_destroy(report);
  headrace_buffer_destroy(buffer);
  headrace_file_close(file);
  return 0;
}
