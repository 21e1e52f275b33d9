// What holds for every C function: errors, options of other versions, and null pointers.

#include <cerrno>
#include <thread>

#include "c/fixtures.hpp"

namespace headrace {
namespace {

TEST_F(CApi, AFailureHasAStatusAMessageAndAnErrnoOfItsOwnThread) {
  auto* stale = static_cast<headrace_file*>(file);
  const auto missing = folder / "missing";
  EXPECT_TRUE(is_error(headrace_file_open(missing.c_str(), 0, &stale), HEADRACE_ERROR_NOT_FOUND,
                       "missing"));
  EXPECT_EQ(stale, nullptr);
  std::thread{[] {
    EXPECT_STREQ(headrace_error_message(), "");
    EXPECT_EQ(headrace_gpu_count(nullptr), HEADRACE_ERROR_INVALID_ARGUMENT);
    EXPECT_STREQ(headrace_error_message(), "cannot call headrace_gpu_count: `count` is null.");
  }}.join();
  EXPECT_EQ(headrace_error_errno(), ENOENT);
  EXPECT_TRUE(is_error(headrace_file_open(path.c_str(), 4, &stale), HEADRACE_ERROR_INVALID_ARGUMENT,
                       "`mode` is 4"));
  EXPECT_EQ(headrace_error_errno(), 0);

  CBuffer buffer;
  CModule module;
  std::byte byte{};
  EXPECT_TRUE(
      is_error(headrace_buffer_create(1, 99, nullptr, buffer.out()), HEADRACE_ERROR_NO_DEVICE, ""));
  EXPECT_TRUE(is_error(headrace_buffer_create(1, -2, nullptr, buffer.out()),
                       HEADRACE_ERROR_INVALID_ARGUMENT, "`device` is -2"));
  EXPECT_TRUE(is_error(headrace_buffer_create(SIZE_MAX, HEADRACE_HOST, nullptr, buffer.out()),
                       HEADRACE_ERROR_OUT_OF_MEMORY, "allocate"));
  EXPECT_TRUE(is_error(headrace_fill(&byte, SIZE_MAX, 0, nullptr), HEADRACE_ERROR_INVALID_ARGUMENT,
                       "negative"));
  EXPECT_TRUE(
      is_error(headrace_model_open(path.c_str(), model.out()), HEADRACE_ERROR_BAD_FORMAT, "data"));
  EXPECT_TRUE(is_error(headrace_module_create("int x;", 6, 99, nullptr, module.out()),
                       HEADRACE_ERROR_NO_DEVICE, ""));
}

TEST_F(CApi, StatusesHaveTheNamesOfTheirErrors) {
  EXPECT_STREQ(headrace_status_name(HEADRACE_OK), "ok");
  EXPECT_STREQ(headrace_status_name(HEADRACE_ERROR_INVALID_ARGUMENT), "invalid_argument");
  EXPECT_STREQ(headrace_status_name(HEADRACE_ERROR_BAD_CHECKSUM), "bad_checksum");
  EXPECT_STREQ(headrace_status_name(HEADRACE_ERROR_INTERNAL), "internal");
  EXPECT_STREQ(headrace_status_name(-1), "unknown");
}

TEST_F(CApi, ACancelledThreadFinishesItsCall) {
  Bytes memory(content.size());
  headrace_status status = HEADRACE_ERROR_INTERNAL;
  std::thread{[&] {
    ::pthread_cancel(::pthread_self());
    status = headrace_file_read(file, memory.data(), memory.size(), 0, nullptr, nullptr);
    ::pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
  }}.join();
  EXPECT_EQ(status, HEADRACE_OK);
  EXPECT_TRUE(same_bytes(memory, content));
}

TEST_F(CApi, OptionsOfEarlierAndLaterVersionsWork) {
  struct {
    headrace_transfer_options known = defaults<headrace_transfer_options>();
    std::uint64_t later = 0;
  } options;
  std::array<std::byte, 9> memory{};
  const auto read = [&](std::size_t struct_size) {
    options.known.struct_size = struct_size;
    return headrace_file_read(file, memory.data(), memory.size(), 0, &options.known, report.out());
  };
  options.known.flags = HEADRACE_TRANSFER_CHECKSUM;
  ASSERT_TRUE(is_ok(read(offsetof(headrace_transfer_options, flags))));
  EXPECT_EQ(report->crc32c, nullptr);
  ASSERT_TRUE(is_ok(read(sizeof options)));
  EXPECT_NE(report->crc32c, nullptr);
  options.later = 1;
  EXPECT_TRUE(is_error(read(sizeof options), HEADRACE_ERROR_UNSUPPORTED, "a member"));
  for (const std::size_t size : {0UL, 13UL, 1UL << 40}) {
    EXPECT_TRUE(is_error(read(size), HEADRACE_ERROR_INVALID_ARGUMENT, "struct_size"));
  }
  options.known.flags = std::uint64_t{1} << 63;
  EXPECT_TRUE(is_error(read(sizeof options.known), HEADRACE_ERROR_UNSUPPORTED, "a flag"));
  options.known.flags = 0;
  options.known.cache = "warm";
  EXPECT_TRUE(is_error(read(sizeof options.known), HEADRACE_ERROR_INVALID_ARGUMENT, "bypass"));
}

TEST_F(CApi, AListOfLaterTensorReadsIsWalkedByTheirSize) {
  struct Later {
    headrace_tensor_read known;
    std::uint64_t later;
  };
  int bias = 0;
  std::vector<float> w(6);
  std::array<Later, 2> reads{{{{sizeof(Later), "bias", &bias, 4, nullptr, nullptr, 0}, 0},
                              {{sizeof(Later), "w", w.data(), 24, nullptr, nullptr, 0}, 0}}};
  const auto load = [&] {
    return headrace_model_load(model, &reads[0].known, 2, nullptr, nullptr);
  };
  ASSERT_TRUE(is_ok(load()));
  EXPECT_EQ(bias, 7);
  EXPECT_EQ(w, (std::vector<float>{1, 2, 3, 4, 5, 6}));
  reads[1].known.struct_size = sizeof(headrace_tensor_read);
  EXPECT_TRUE(is_error(load(), HEADRACE_ERROR_INVALID_ARGUMENT, "not the same"));
}

/// Calls `function` once for each pointer among the arguments, with that one null. An optional
/// pointer is given as `nullptr`.
template <typename... Parameters, typename... Arguments>
void expect_refuses_nulls(headrace_status (*function)(Parameters...), const Arguments&... given) {
  const std::array is_optional{std::is_null_pointer_v<Arguments>...};
  const std::array is_pointer{std::is_pointer_v<Parameters>...};
  for (std::size_t chosen = 0; chosen < is_pointer.size(); ++chosen) {
    if (!is_pointer[chosen] || is_optional[chosen]) continue;
    std::size_t index = 0;
    const auto next = [&](auto value) { return index++ == chosen ? decltype(value){} : value; };
    const std::tuple<Parameters...> arguments{next(static_cast<Parameters>(given))...};
    EXPECT_TRUE(
        is_error(std::apply(function, arguments), HEADRACE_ERROR_INVALID_ARGUMENT, "` is null."))
        << "argument " << chosen;
  }
}

TEST_F(CApi, EveryNullAmongMemoryAndStreamsIsAnErrorWithAMessage) {
  CBuffer buffer;
  CStream stream;
  int number = 0;
  std::uint32_t crc = 0;
  void* address = nullptr;
  expect_refuses_nulls(headrace_gpu_count, &number);
  expect_refuses_nulls(headrace_stream_create, HEADRACE_HOST, stream.out());
  expect_refuses_nulls(headrace_stream_from_native_handle, nullptr, 0, stream.out());
  expect_refuses_nulls(headrace_buffer_create, 1, HEADRACE_HOST, nullptr, buffer.out());
  ASSERT_TRUE(is_ok(headrace_stream_create(HEADRACE_HOST, stream.out())));
  ASSERT_TRUE(is_ok(headrace_buffer_create(1, HEADRACE_HOST, nullptr, buffer.out())));
  expect_refuses_nulls(headrace_stream_native_handle, stream, &address);
  expect_refuses_nulls(headrace_stream_synchronize, stream);
  expect_refuses_nulls(headrace_stream_destroy, stream);
  expect_refuses_nulls(headrace_buffer_data, buffer, &address);
  expect_refuses_nulls(headrace_buffer_destroy, buffer);
  expect_refuses_nulls(headrace_device_of, &crc, &number);
  expect_refuses_nulls(headrace_copy, &crc, &number, 4, nullptr);
  expect_refuses_nulls(headrace_fill, &crc, 4, 0, nullptr);
  expect_refuses_nulls(headrace_crc32c, &number, 4, nullptr, &crc);
  EXPECT_TRUE(is_ok(headrace_copy(nullptr, nullptr, 0, nullptr)));
}

TEST_F(CApi, EveryNullAmongFilesAndTransfersIsAnErrorWithAMessage) {
  CFile other;
  std::uint64_t word = 0;
  const std::uint64_t one = 1;
  bool done = false;
  expect_refuses_nulls(headrace_file_open, path.c_str(), 0, other.out());
  expect_refuses_nulls(headrace_file_size, file, &word);
  expect_refuses_nulls(headrace_file_read, file, &word, 8, 0, nullptr, nullptr);
  expect_refuses_nulls(headrace_file_write, file, &word, 8, 0, nullptr, nullptr);
  expect_refuses_nulls(headrace_file_gather, file, &word, 8, &one, 1, &one, 1, nullptr, nullptr);
  expect_refuses_nulls(headrace_file_read_async, file, &word, 8, 0, nullptr, transfer.out());
  expect_refuses_nulls(headrace_file_write_async, file, &word, 8, 0, nullptr, transfer.out());
  expect_refuses_nulls(headrace_file_gather_async, file, &word, 8, &one, 1, &one, 1, nullptr,
                       transfer.out());
  expect_refuses_nulls(headrace_file_commit, file);
  expect_refuses_nulls(headrace_file_close, file);
  expect_refuses_nulls(headrace_file_discard, file);
  ASSERT_TRUE(is_ok(headrace_file_read_async(file, nullptr, 0, 0, nullptr, transfer.out())));
  expect_refuses_nulls(headrace_transfer_wait, transfer, nullptr);
  expect_refuses_nulls(headrace_transfer_done, transfer, &done);
  expect_refuses_nulls(headrace_transfer_cancel, transfer);
  expect_refuses_nulls(headrace_transfer_destroy, transfer);
  expect_refuses_nulls(headrace_report_destroy, report);
  EXPECT_TRUE(same_bytes(contents_of(path), content));
}

TEST_F(CApi, EveryNullAmongModelsIsAnErrorWithAMessage) {
  CModel other;
  std::uint64_t word = 0;
  const headrace_tensor_info* tensor = nullptr;
  const headrace_tensor_read read{sizeof read, "bias", &word, 8, nullptr, nullptr, 0};
  expect_refuses_nulls(headrace_model_open, path.c_str(), other.out());
  expect_refuses_nulls(headrace_model_tensor_count, model, &word);
  expect_refuses_nulls(headrace_model_tensor, model, 0, &tensor);
  expect_refuses_nulls(headrace_model_find, model, "w", &tensor);
  expect_refuses_nulls(headrace_model_bytes_of, model, &read, &word);
  expect_refuses_nulls(headrace_model_load, model, &read, 1, nullptr, nullptr);
  expect_refuses_nulls(headrace_model_load_async, model, &read, 1, nullptr, transfer.out());
  const char* const name = path.c_str();
  const headrace_metadata_entry* entries = nullptr;
  expect_refuses_nulls(headrace_model_open_files, &name, 1, other.out());
  expect_refuses_nulls(headrace_model_metadata, model, &entries, &word);
  expect_refuses_nulls(headrace_model_close, model);
  for (const headrace_tensor_read& holed :
       {headrace_tensor_read{sizeof read, nullptr, &word, 8, nullptr, nullptr, 0},
        headrace_tensor_read{sizeof read, "bias", nullptr, 8, nullptr, nullptr, 0},
        headrace_tensor_read{sizeof read, "w", &word, 8, nullptr, nullptr, 1}}) {
    EXPECT_TRUE(is_error(headrace_model_load(model, &holed, 1, nullptr, nullptr),
                         HEADRACE_ERROR_INVALID_ARGUMENT, "` is null."));
  }
}

TEST_F(CApi, EveryNullAmongLoadedAndSavedTensorsIsAnErrorWithAMessage) {
  CTensors loaded;
  std::size_t count = 0;
  const headrace_tensor* tensor = nullptr;
  const headrace_tensor_write write{sizeof write, "t", "uint8", nullptr, 0, "x", 1};
  expect_refuses_nulls(headrace_save, path.c_str(), &write, 1, nullptr, nullptr);
  expect_refuses_nulls(headrace_tensors_load, model, nullptr, HEADRACE_HOST, nullptr, loaded.out(),
                       nullptr);
  ASSERT_TRUE(
      is_ok(headrace_tensors_load(model, nullptr, HEADRACE_HOST, nullptr, loaded.out(), nullptr)));
  expect_refuses_nulls(headrace_tensors_count, loaded, &count);
  expect_refuses_nulls(headrace_tensors_at, loaded, 0, &tensor);
  expect_refuses_nulls(headrace_tensors_find, loaded, "w", &tensor);
  expect_refuses_nulls(headrace_tensors_destroy, loaded);
}

TEST_F(CApiOnGpu, EveryNullAmongModulesAndKernelsIsAnErrorWithAMessage) {
  CModule module;
  CKernel kernel;
  const int word = 0;
  const std::string_view code = "__global__ void idle(int) {}";
  const auto launch = defaults<headrace_launch_options>();
  const headrace_argument argument{HEADRACE_ARGUMENT_VALUE, &word, 4, "int32"};
  EXPECT_TRUE(is_error(headrace_module_create("nonsense;", 9, 0, nullptr, module.out()),
                       HEADRACE_ERROR_INVALID_ARGUMENT, "compile"));
  expect_refuses_nulls(headrace_module_create, code.data(), code.size(), 0, nullptr, module.out());
  ASSERT_TRUE(is_ok(headrace_module_create(code.data(), code.size(), 0, nullptr, module.out())));
  expect_refuses_nulls(headrace_module_kernel, module, "idle", kernel.out());
  expect_refuses_nulls(headrace_module_destroy, module);
  ASSERT_TRUE(is_ok(headrace_module_kernel(module, "idle", kernel.out())));
  expect_refuses_nulls(headrace_kernel_launch, kernel, &launch, &argument, 1);
  expect_refuses_nulls(headrace_kernel_destroy, kernel);
}

}  // namespace
}  // namespace headrace
