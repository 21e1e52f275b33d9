#pragma once

#include <string_view>
#include <utility>

#include <headrace/headrace.h>

#include "support/models.hpp"
#include "support/test.hpp"

namespace headrace {

inline testing::AssertionResult is_ok(headrace_status status) {
  if (status == HEADRACE_OK) return testing::AssertionSuccess();
  return testing::AssertionFailure() << headrace_error_message();
}

inline testing::AssertionResult is_error(headrace_status status, headrace_status expected,
                                         std::string_view words) {
  const std::string_view message = headrace_error_message();
  if (status == expected && message.find(words) != message.npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << headrace_status_name(status) << ": " << message;
}

/// Owns a handle, and is the place where a call puts it.
template <typename Type, headrace_status (*Destroy)(Type*)>
class Handle {
 public:
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { reset(); }

  void reset() {
    if (pointer_ == nullptr) return;
    EXPECT_TRUE(is_ok(Destroy(std::exchange(pointer_, nullptr))));
  }
  Type** out() {
    reset();
    return &pointer_;
  }
  Type* operator->() const { return pointer_; }
  operator Type*() const { return pointer_; }  // NOLINT(*-explicit-*)

 private:
  Type* pointer_ = nullptr;
};

using CBuffer = Handle<headrace_buffer, headrace_buffer_destroy>;
using CFile = Handle<headrace_file, headrace_file_close>;
using CKernel = Handle<headrace_kernel, headrace_kernel_destroy>;
using CModel = Handle<headrace_model, headrace_model_close>;
using CModule = Handle<headrace_module, headrace_module_destroy>;
using CReport = Handle<headrace_report, headrace_report_destroy>;
using CStream = Handle<headrace_stream, headrace_stream_destroy>;
using CTensors = Handle<headrace_tensors, headrace_tensors_destroy>;
using CTransfer = Handle<headrace_transfer, headrace_transfer_destroy>;

template <typename Growable>
Growable defaults() {
  Growable options{};
  options.struct_size = sizeof options;
  return options;
}

inline constexpr std::string_view scale_source = R"(
template <typename Number>
__global__ void scale(const Number* x, Number* y, Number factor, size_t count) {
  const size_t i = static_cast<size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i] * factor * ONE;
})";

/// C uses the default engine, which stays, so these cannot count what is left as `EngineTest` does.
class CApi : public testing::Test {
 protected:
  void SetUp() override {
    const std::string weights =
        safetensors_file(R"({"bias":{"dtype":"I32","shape":[],"data_offsets":[0,4]},)"
                         R"("w":{"dtype":"F32","shape":[3,2],"data_offsets":[4,28]}})",
                         as_text(std::vector{7}) + as_text(std::vector<float>{1, 2, 3, 4, 5, 6}));
    ASSERT_TRUE(is_ok(headrace_file_open(path.c_str(), HEADRACE_MODE_UPDATE, file.out())));
    ASSERT_TRUE(
        is_ok(headrace_model_open(folder.write("m.safetensors", weights).c_str(), model.out())));
  }

  /// The module goes before its kernel is used.
  static void compile_scale(CKernel& kernel) {
    const char* const flag = "-DONE=1";
    auto options = defaults<headrace_module_options>();
    options.flags = &flag;
    options.flag_count = 1;
    CModule module;
    ASSERT_TRUE(is_ok(headrace_module_create(scale_source.data(), scale_source.size(), 0, &options,
                                             module.out())));
    ASSERT_TRUE(is_ok(headrace_module_kernel(module, "scale<float>", kernel.out())));
  }

  const Folder folder;
  const Bytes content = random_bytes(5 * mib + 3);
  const std::filesystem::path path = folder.write("data", content);
  CFile file;
  CModel model;
  CReport report;
  CTransfer transfer;
};

class CApiOn : public CApi, public testing::WithParamInterface<Device> {
 protected:
  void SetUp() override {
    if (!GetParam().is_host() && gpu_count() == 0) return skip_for_hardware("there is no GPU");
    CApi::SetUp();
  }
  static int device() { return GetParam().is_host() ? HEADRACE_HOST : 0; }
};

class CApiOnGpu : public CApi {
 protected:
  void SetUp() override {
    if (gpu_count() == 0) return skip_for_hardware("there is no GPU");
    CApi::SetUp();
  }
};

}  // namespace headrace
