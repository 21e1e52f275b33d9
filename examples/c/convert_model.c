// Loads a model into GPU memory from C, and saves it. An OUTPUT that ends in .hrz is compressed.
// Usage: convert_model_c INPUT OUTPUT [DTYPE]

#include <stdio.h>
#include <stdlib.h>

#include <headrace/headrace.h>

static void check(headrace_status status) {
  if (status == HEADRACE_OK) return;
  fprintf(stderr, "%s\n", headrace_error_message());
  exit(1);
}

static void save(const char* path, const headrace_tensors* tensors, const headrace_model* model) {
  size_t count;
  check(headrace_tensors_count(tensors, &count));
  headrace_tensor_write* writes = calloc(count, sizeof *writes);
  if (writes == NULL && count > 0) abort();
  for (size_t i = 0; i < count; ++i) {
    const headrace_tensor* tensor;
    check(headrace_tensors_at(tensors, i, &tensor));
    writes[i] =
        (headrace_tensor_write){sizeof *writes, tensor->name,   tensor->dtype, tensor->shape,
                                tensor->rank,   tensor->memory, tensor->bytes};
  }
  headrace_save_options options = {.struct_size = sizeof options};
  check(headrace_model_metadata(model, &options.metadata, &options.metadata_count));
  check(headrace_save(path, writes, count, &options, NULL));
  free(writes);
}

int main(int argc, char** argv) {
  if (argc < 3 || argc > 4) {
    fputs("usage: convert_model_c INPUT OUTPUT [DTYPE]\n", stderr);
    return 2;
  }
  int gpus;
  check(headrace_gpu_count(&gpus));

  headrace_model* model;
  const char* warning;
  check(headrace_model_open(argv[1], &model));
  check(headrace_model_warning(model, &warning));
  if (warning != NULL) fprintf(stderr, "warning: %s\n", warning);

  const headrace_selection selection = {sizeof selection, .dtype = argc > 3 ? argv[3] : NULL};
  headrace_tensors* tensors;
  check(
      headrace_tensors_load(model, &selection, gpus > 0 ? 0 : HEADRACE_HOST, NULL, &tensors, NULL));
  save(argv[2], tensors, model);

  headrace_tensors_destroy(tensors);
  headrace_model_close(model);
  return 0;
}
