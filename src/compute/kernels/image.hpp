#pragma once

#include <memory>
#include <mutex>
#include <string>

#include <headrace/device.hpp>

#include "compute/kernels/contents.hpp"
#include "cuda/context.hpp"

namespace headrace::compute {

/// Compiled code, which goes to its GPU on first use.
class Image {
 public:
  /// Lists compressed code by loading it, and then throws as `handle` does.
  Image(std::string code, Contents contents, Device device);
  Image(const Image&) = delete;
  Image& operator=(const Image&) = delete;

  /// Throws `no_device`, `bad_format`, and `unsupported` if the GPU or the driver cannot run it.
  CUmodule handle() const;  // NOLINT(modernize-use-nodiscard)

  [[nodiscard]] const std::string& code() const noexcept { return code_; }
  [[nodiscard]] const Contents& contents() const noexcept { return contents_; }
  [[nodiscard]] Device device() const noexcept { return device_; }

 private:
  struct Unload {
    Device device;
    void operator()(CUmodule module) const noexcept;
  };

  std::string code_;
  Contents contents_;
  Device device_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<CUmod_st, Unload> handle_;
};

}  // namespace headrace::compute
