/// @file
/// Headrace for C99, and for any language that can call C.
///
/// Errors. A call that can fail returns a status, and no exception leaves it. After a failure the
/// handle that it was to make is null. No call is a cancellation point.
///
/// Null. A null handle or pointer is HEADRACE_ERROR_INVALID_ARGUMENT, with these exceptions:
/// `options`, `selection`, `report` and the `stream` of a copy, a fill or a checksum are optional,
/// and memory or a list may be null if it is empty.
///
/// Options. Set `struct_size` to the struct's `sizeof`, and leave the rest zero for the defaults.
/// Later versions add members at the end, and take a shorter struct as it is. An earlier library
/// refuses a member that it does not know, if that is set.
///
/// Every handle is thread-safe, but for the call that ends it. Sizes are in bytes. A device is
/// HEADRACE_HOST or a CUDA device number. Memory may be of any kind and alignment.

#ifndef HEADRACE_HEADRACE_H
#define HEADRACE_HEADRACE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct headrace_stream headrace_stream;
typedef struct headrace_buffer headrace_buffer;
typedef struct headrace_file headrace_file;
typedef struct headrace_transfer headrace_transfer;
typedef struct headrace_model headrace_model;
typedef struct headrace_tensors headrace_tensors;
typedef struct headrace_module headrace_module;
typedef struct headrace_kernel headrace_kernel;

// Errors ------------------------------------------------------------------------------------------

/// Later versions may add values.
typedef int headrace_status;
enum {
  HEADRACE_OK = 0,
  HEADRACE_ERROR_INVALID_ARGUMENT = 1,   ///< The request makes no sense. No byte has moved.
  HEADRACE_ERROR_OUT_OF_RANGE = 2,       ///< A range is out of bounds. No byte has moved.
  HEADRACE_ERROR_NOT_FOUND = 3,          ///< The path does not exist.
  HEADRACE_ERROR_PERMISSION_DENIED = 4,  ///< The file may not be read, or may not be written.
  HEADRACE_ERROR_OUT_OF_MEMORY = 5,      ///< Host or GPU memory ran out.
  HEADRACE_ERROR_NO_SPACE = 6,           ///< The disk is full, or a quota or limit was reached.
  HEADRACE_ERROR_IO = 7,                 ///< The operating system failed otherwise.
  HEADRACE_ERROR_FILE_CHANGED = 8,       ///< Someone else changed the file during the read.
  HEADRACE_ERROR_NO_DEVICE = 9,          ///< The GPU that was asked for cannot be used.
  HEADRACE_ERROR_DEVICE = 10,            ///< The CUDA driver or cuFile failed.
  HEADRACE_ERROR_UNSUPPORTED = 11,       ///< A route, a type, a cast or an option cannot work.
  HEADRACE_ERROR_CANCELLED = 12,         ///< The transfer was cancelled.
  HEADRACE_ERROR_BAD_FORMAT = 13,        ///< The file is not what it should be, or is damaged.
  HEADRACE_ERROR_NO_TENSOR = 14,         ///< The model has no tensor of that name.
  HEADRACE_ERROR_BAD_CHECKSUM = 15,      ///< A tensor's bytes are not those that were saved.
  HEADRACE_ERROR_INTERNAL = 16           ///< A fault in Headrace itself.
};

/// Such as "not_found", or "unknown".
const char* headrace_status_name(headrace_status status);

/// This thread's last failure in one line: what was tried, the cause, and what to try instead.
/// It is never null, and lasts until the thread's next failure.
const char* headrace_error_message(void);

/// The errno behind this thread's last failure, or 0.
int headrace_error_errno(void);

// Devices and streams -----------------------------------------------------------------------------

enum { HEADRACE_HOST = -1 };

/// How many GPUs this process can use: 0 without a working driver. Starts the driver.
headrace_status headrace_gpu_count(int* count);

/// A new stream, which does not synchronise with the default stream. On the host it does nothing.
headrace_status headrace_stream_create(int device, headrace_stream** stream);

/// Names a `cudaStream_t` or `CUstream` of the device's primary context, which stays the caller's.
/// Here null is the legacy default stream.
headrace_status headrace_stream_from_native_handle(void* handle, int device,
                                                   headrace_stream** stream);
headrace_status headrace_stream_native_handle(const headrace_stream* stream, void** handle);

/// Waits for all the work queued so far.
headrace_status headrace_stream_synchronize(const headrace_stream* stream);

/// A stream must outlive the transfers and buffers that were given it.
headrace_status headrace_stream_destroy(headrace_stream* stream);

// Memory ------------------------------------------------------------------------------------------

enum {
  HEADRACE_MEMORY_PAGEABLE = 1,        ///< Ordinary host memory.
  HEADRACE_MEMORY_PINNED = 2,          ///< Host memory that a GPU can reach by DMA.
  HEADRACE_MEMORY_MAPPED = 3,          ///< Pinned memory that kernels can address too.
  HEADRACE_MEMORY_DEVICE = 4,          ///< GPU memory.
  HEADRACE_MEMORY_STREAM_ORDERED = 5,  ///< GPU memory from a stream's pool.
  HEADRACE_MEMORY_MANAGED = 6          ///< Memory that migrates between the host and GPUs.
};

typedef struct headrace_buffer_options {
  size_t struct_size;
  /// By default HEADRACE_MEMORY_DEVICE on a GPU. The host has only HEADRACE_MEMORY_PAGEABLE.
  int64_t kind;
  /// Where stream-ordered memory is allocated and freed.
  const headrace_stream* stream;
} headrace_buffer_options;

/// Allocates uninitialised memory.
headrace_status headrace_buffer_create(size_t size, int device,
                                       const headrace_buffer_options* options,
                                       headrace_buffer** buffer);

/// The address, which is null for an empty buffer.
headrace_status headrace_buffer_data(const headrace_buffer* buffer, void** data);
headrace_status headrace_buffer_destroy(headrace_buffer* buffer);

/// The GPU that holds the memory, or that it was pinned for; else the host. Never starts CUDA.
headrace_status headrace_device_of(const void* memory, int* device);

/// With a stream these two are queued there. Without one they follow the default stream's work, and
/// are done on return.
headrace_status headrace_copy(void* destination, const void* source, size_t size,
                              const headrace_stream* stream);
headrace_status headrace_fill(void* memory, size_t size, uint8_t value,
                              const headrace_stream* stream);

/// The CRC-32C of the memory, computed where it lies, after the earlier work on the stream.
headrace_status headrace_crc32c(const void* memory, size_t size, const headrace_stream* stream,
                                uint32_t* crc32c);

// Transfers ---------------------------------------------------------------------------------------

enum {
  /// A write is done only when its bytes would survive a power cut.
  HEADRACE_TRANSFER_DURABLE = 1,
  /// Computes the report's `crc32c` as the bytes pass. Not for models.
  HEADRACE_TRANSFER_CHECKSUM = 2,
  /// Later work on the stream waits for the transfer, so that the host need not. A failure lets the
  /// stream go on, so wait for the transfer before trusting what that work produced.
  HEADRACE_TRANSFER_ENQUEUE = 4,
  /// A load does not check tensors against their stored checksums.
  HEADRACE_TRANSFER_NO_VERIFY = 8,
  /// A load lets values overflow the type that they are cast to. Otherwise that is
  /// HEADRACE_ERROR_UNSUPPORTED.
  HEADRACE_TRANSFER_UNSAFE_CASTING = 16
};

typedef struct headrace_transfer_options {
  size_t struct_size;
  /// The transfer starts after the earlier work on it. By default, memory that CUDA knows follows
  /// its GPU's default stream.
  const headrace_stream* stream;
  const char* cache;  ///< "auto", "keep" or "bypass".
  const char* route;  ///< "auto", or a route to force, such as "staged".
  uint64_t flags;     ///< Any HEADRACE_TRANSFER flags, joined by `|`.
} headrace_transfer_options;

typedef struct headrace_route_bytes {
  const char* route;
  uint64_t bytes;
} headrace_route_bytes;

/// What a transfer did. Only Headrace makes one, and later versions may add members at the end.
typedef struct headrace_report {
  uint64_t bytes;
  double seconds;           ///< From the call until the last byte was in place.
  uint64_t cached_bytes;    ///< Those of a read that were found in the page cache.
  uint64_t verified_bytes;  ///< Those of a model that agreed with their stored checksums.
  const headrace_route_bytes* routes;  ///< They add up to `stored_bytes`.
  size_t route_count;
  const char* const* notes;  ///< Why a faster route was passed over, in words for people.
  size_t note_count;
  const uint32_t* crc32c;  ///< Of the caller's memory. Null without HEADRACE_TRANSFER_CHECKSUM.
  int target;              ///< The device of the caller's memory.
  uint64_t stored_bytes;   ///< `bytes` as they were moved: less for a compressed model.
} headrace_report;

headrace_status headrace_report_destroy(headrace_report* report);

/// Waits, and returns the transfer's own status, as often as it is asked. Whatever that is, nothing
/// touches the caller's memory any more. After a failure the destination's bytes are unspecified.
headrace_status headrace_transfer_wait(const headrace_transfer* transfer, headrace_report** report);

/// Whether it has ended, well or badly.
headrace_status headrace_transfer_done(const headrace_transfer* transfer, bool* done);

/// Starts no more reads or writes. The wait then gives HEADRACE_ERROR_CANCELLED, unless it had
/// ended.
headrace_status headrace_transfer_cancel(const headrace_transfer* transfer);

/// Waits for the transfer. If no wait has given a write's error, closing its file will.
headrace_status headrace_transfer_destroy(headrace_transfer* transfer);

// Files -------------------------------------------------------------------------------------------

enum {
  HEADRACE_MODE_READ = 0,    ///< An existing file, for reading.
  HEADRACE_MODE_UPDATE = 1,  ///< An existing file, for reading and writing.
  HEADRACE_MODE_WRITE = 2,   ///< Creates the file, or empties it.
  HEADRACE_MODE_REPLACE = 3  ///< An unseen new file that a commit puts in the path's place.
};

/// A regular file, or for HEADRACE_MODE_READ an http, https, s3 or hf URL.
headrace_status headrace_file_open(const char* path, int mode, headrace_file** file);
headrace_status headrace_file_size(const headrace_file* file, uint64_t* size);

/// Fills the memory from `offset`. At the end of the file it stops short, as read(2) does.
headrace_status headrace_file_read(const headrace_file* file, void* memory, size_t size,
                                   uint64_t offset, const headrace_transfer_options* options,
                                   headrace_report** report);

/// Writes all of the memory at `offset`, growing the file as needed.
headrace_status headrace_file_write(const headrace_file* file, const void* memory, size_t size,
                                    uint64_t offset, const headrace_transfer_options* options,
                                    headrace_report** report);

/// Reads `count` ranges, packed in order at the start of the memory. `length_count` is `count`, or
/// 1 for ranges of one length. A range past the end of the file is HEADRACE_ERROR_OUT_OF_RANGE.
headrace_status headrace_file_gather(const headrace_file* file, void* memory, size_t size,
                                     const uint64_t* offsets, size_t count, const uint64_t* lengths,
                                     size_t length_count, const headrace_transfer_options* options,
                                     headrace_report** report);

/// These start the same, and return. The memory must outlive the transfer; the file, the lists and
/// the options need not.
headrace_status headrace_file_read_async(const headrace_file* file, void* memory, size_t size,
                                         uint64_t offset, const headrace_transfer_options* options,
                                         headrace_transfer** transfer);
headrace_status headrace_file_write_async(const headrace_file* file, const void* memory,
                                          size_t size, uint64_t offset,
                                          const headrace_transfer_options* options,
                                          headrace_transfer** transfer);
headrace_status headrace_file_gather_async(const headrace_file* file, void* memory, size_t size,
                                           const uint64_t* offsets, size_t count,
                                           const uint64_t* lengths, size_t length_count,
                                           const headrace_transfer_options* options,
                                           headrace_transfer** transfer);

/// For HEADRACE_MODE_REPLACE: makes the new file durable, and puts it in place in one step.
headrace_status headrace_file_commit(const headrace_file* file);

/// Ends the handle, even if it fails. It gives the error of a write that has ended, unless a wait
/// has. For HEADRACE_MODE_REPLACE with no commit, it drops the new file and fails.
headrace_status headrace_file_close(headrace_file* file);

/// Ends the handle, and reports nothing. It drops a new file that has not been committed.
headrace_status headrace_file_discard(headrace_file* file);

// Models ------------------------------------------------------------------------------------------

/// What a header says of a tensor. Its model owns it. Later versions may add members at the end.
typedef struct headrace_tensor_info {
  const char* name;
  const char* dtype;  ///< Such as "float32", "bfloat16", "int64" or "bool".
  const uint64_t* shape;
  size_t rank;
  uint64_t bytes;
  const uint64_t* compressed_bytes;  ///< What its blocks take in an .hrz file, or else null.
} headrace_tensor_info;

/// A further name for the stored tensor `to`. It serves wherever a stored name does.
typedef struct headrace_tie {
  const char* name;
  const char* to;
} headrace_tie;

typedef struct headrace_metadata_entry {
  const char* key;
  const char* value;
} headrace_metadata_entry;

/// Python's `start:stop:step`. INT64_MAX and INT64_MIN pass either end. A step of 0 means 1.
typedef struct headrace_range {
  int64_t start, stop, step;
} headrace_range;

/// A tensor, or part of one, and where it goes. It arrives dense, in C order and little-endian.
/// It grows as options do, and all in one list have the same `struct_size`.
typedef struct headrace_tensor_read {
  size_t struct_size;
  const char* name;
  void* memory;
  size_t size;
  const char* dtype;            ///< What to cast it to on the way, if anything.
  const headrace_range* slice;  ///< One range for each of the first `slice_rank` dimensions.
  size_t slice_rank;
} headrace_tensor_read;

/// Opens a safetensors, `.hrz`, PyTorch, `.npy` or `.npz` file, an index of shards, or a model's
/// folder. The path may be a URL. A tensor's name with a zero byte is HEADRACE_ERROR_UNSUPPORTED.
headrace_status headrace_model_open(const char* path, headrace_model** model);

/// Opens files of one format as the parts of one model. No two may have a name in common.
headrace_status headrace_model_open_files(const char* const* paths, size_t count,
                                          headrace_model** model);
headrace_status headrace_model_tensor_count(const headrace_model* model, size_t* count);

/// By its place in the header or the index, and by its name.
headrace_status headrace_model_tensor(const headrace_model* model, size_t index,
                                      const headrace_tensor_info** tensor);
headrace_status headrace_model_find(const headrace_model* model, const char* name,
                                    const headrace_tensor_info** tensor);

/// The ties that a save has recorded, and the names that the model lists but cannot load. The model
/// owns both lists.
headrace_status headrace_model_ties(const headrace_model* model, const headrace_tie** ties,
                                    size_t* count);
headrace_status headrace_model_omitted(const headrace_model* model, const char* const** names,
                                       size_t* count);

/// The metadata, in the order of its keys. The model owns the list. A key or a value with a zero
/// byte is HEADRACE_ERROR_UNSUPPORTED.
headrace_status headrace_model_metadata(const headrace_model* model,
                                        const headrace_metadata_entry** entries, size_t* count);

/// A sentence for whoever loads the whole model, as when a name is omitted, or else null. The model
/// owns it.
headrace_status headrace_model_warning(const headrace_model* model, const char** warning);

/// The memory that the read needs, with its slice and its cast. Its own memory is ignored.
headrace_status headrace_model_bytes_of(const headrace_model* model,
                                        const headrace_tensor_read* read, uint64_t* bytes);

/// Moves them all as one transfer, and only the bytes that are wanted. Only the memory must outlive
/// the transfer.
headrace_status headrace_model_load(const headrace_model* model, const headrace_tensor_read* reads,
                                    size_t count, const headrace_transfer_options* options,
                                    headrace_report** report);
headrace_status headrace_model_load_async(const headrace_model* model,
                                          const headrace_tensor_read* reads, size_t count,
                                          const headrace_transfer_options* options,
                                          headrace_transfer** transfer);
headrace_status headrace_model_close(headrace_model* model);

// Loading into new memory -------------------------------------------------------------------------

enum {
  /// Allocates and reads nothing, and only lists the tensors as they would arrive. A caller with an
  /// allocator of its own can then give them to `headrace_model_load`.
  HEADRACE_SELECTION_DRY_RUN = 1
};

/// What to load of a model. It grows as options do.
typedef struct headrace_selection {
  size_t struct_size;
  /// If it is null, all stored and tied names. A name that is repeated counts once.
  const char* const* names;
  size_t name_count;
  /// Casts the tensors of this type's family (floats, integers or complex numbers), except 0-d
  /// ones. A cast of floats refuses those of 8 bits or fewer, since it would not apply their
  /// scales.
  const char* dtype;
  uint64_t flags;  ///< Any HEADRACE_SELECTION flags, joined by `|`.
} headrace_selection;

/// A loaded tensor: dense, in C order and little-endian. Its `headrace_tensors` owns it and its
/// memory. Later versions may add members at the end.
typedef struct headrace_tensor {
  const char* name;
  const char* dtype;
  const uint64_t* shape;
  size_t rank;
  uint64_t bytes;
  void* memory;         ///< Aligned to 256 bytes. Null if `bytes` is 0, and after a dry run.
  const char* tied_to;  ///< The name of an earlier tensor whose memory it shares, or else null.
} headrace_tensor;

/// Loads tensors into one new allocation on the device, as one transfer. They outlive the model.
headrace_status headrace_tensors_load(const headrace_model* model,
                                      const headrace_selection* selection, int device,
                                      const headrace_transfer_options* options,
                                      headrace_tensors** tensors, headrace_report** report);
headrace_status headrace_tensors_count(const headrace_tensors* tensors, size_t* count);

/// By its place among the selection's names or in the model, and by its name.
headrace_status headrace_tensors_at(const headrace_tensors* tensors, size_t index,
                                    const headrace_tensor** tensor);
headrace_status headrace_tensors_find(const headrace_tensors* tensors, const char* name,
                                      const headrace_tensor** tensor);

/// Frees the memory of them all.
headrace_status headrace_tensors_destroy(headrace_tensors* tensors);

// Saving ------------------------------------------------------------------------------------------

/// A tensor to save. Its memory is dense, in C order, and exactly of its size. It grows as options
/// do, and all in one list have the same `struct_size`.
typedef struct headrace_tensor_write {
  size_t struct_size;
  const char* name;
  const char* dtype;
  const uint64_t* shape;
  size_t rank;
  const void* memory;
  size_t size;
} headrace_tensor_write;

enum {
  /// Stores the tensors in `.hrz` files, without loss. A path that ends in ".hrz" implies it.
  HEADRACE_SAVE_COMPRESS = 1
};

typedef struct headrace_save_options {
  size_t struct_size;
  const headrace_stream* stream;  ///< This and the next two are as for a transfer.
  const char* cache;
  const char* route;
  uint64_t flags;  ///< Any HEADRACE_SAVE flags, joined by `|`.
  /// For a folder: the most bytes of tensors in one file. A larger tensor gets a file of its own.
  uint64_t max_shard_size;
  /// For safetensors and `.hrz`. No key may be repeated. "format" is "pt" unless it is given.
  const headrace_metadata_entry* metadata;
  size_t metadata_count;
} headrace_save_options;

/// Saves atomically and durably: whenever it fails or is killed, the path holds the previous
/// tensors or the new ones. A path that ends in ".safetensors", ".hrz", ".npy" or ".npz" is a file
/// of that format. One that ends in a slash is a folder, which is made if need be, and keeps all
/// but its previous weights. The tensors may be on several devices.
headrace_status headrace_save(const char* path, const headrace_tensor_write* tensors, size_t count,
                              const headrace_save_options* options, headrace_report** report);

// Modules and kernels -----------------------------------------------------------------------------

typedef struct headrace_module_options {
  size_t struct_size;
  /// Such as "sm_90a", or "compute_80" for PTX. By default the GPU's.
  const char* architecture;
  const char* const* flags;  ///< For NVRTC, such as "-DTILE=32" or "-Iinclude".
  size_t flag_count;
} headrace_module_options;

/// From CUDA C++, which NVRTC compiles unless the disk cache has it, or PTX, a cubin or a fatbin.
headrace_status headrace_module_create(const void* code, size_t size, int device,
                                       const headrace_module_options* options,
                                       headrace_module** module);

/// By its name in the source: "scale", "image::blur" or "scale<float>". It outlives its module.
headrace_status headrace_module_kernel(const headrace_module* module, const char* name,
                                       headrace_kernel** kernel);
headrace_status headrace_module_destroy(headrace_module* module);

enum {
  /// `data` is memory that the GPU can address, or null.
  HEADRACE_ARGUMENT_ARRAY = 1,
  /// The same, for a parameter that must not be a pointer to non-const.
  HEADRACE_ARGUMENT_CONST_ARRAY = 2,
  /// `data` points to a number or a struct on the host.
  HEADRACE_ARGUMENT_VALUE = 3
};

typedef struct headrace_argument {
  int kind;
  const void* data;
  size_t size;  ///< Of a value. An array needs none.
  /// If given, an array's elements are checked against it, and a number is converted from it to its
  /// parameter's type, if it fits. Without it, only a value's size is checked.
  const char* dtype;
} headrace_argument;

/// Give `threads`, `block`, both, or `grid` and `block`. Each points to `rank` sizes, of which the
/// first varies fastest, or is null. With a size of 0, no thread runs.
typedef struct headrace_launch_options {
  size_t struct_size;
  size_t rank;  ///< 1 to 3. By default 1.
  /// At least so many in all, so the kernel must check its index. Without `block`, the block's size
  /// is chosen by occupancy.
  const uint64_t* threads;
  const uint64_t* grid;
  const uint64_t* block;
  size_t shared_bytes;            ///< Dynamic shared memory for each block.
  const headrace_stream* stream;  ///< By default the default stream.
} headrace_launch_options;

/// Checks the arguments against the kernel's signature, and queues it. Arrays must live until it
/// has run.
headrace_status headrace_kernel_launch(const headrace_kernel* kernel,
                                       const headrace_launch_options* launch,
                                       const headrace_argument* arguments, size_t count);
headrace_status headrace_kernel_destroy(headrace_kernel* kernel);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
