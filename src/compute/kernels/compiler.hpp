#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <headrace/module.hpp>

#include "compute/kernels/disk_cache.hpp"
#include "compute/kernels/nvrtc.hpp"

namespace headrace::compute {

/// What to build for a GPU of compute capability `chip`: machine code if NVRTC knows its
/// generation, else PTX for the driver to finish. Empty if NVRTC knows only later GPUs.
[[nodiscard]] std::string architecture_for(int chip, std::span<const int> supported);

/// Compiles one source, as often as its templates and types are asked for.
class Compiler {
 public:
  /// `path` is empty for a source that is in no file, and `gpu` where there is none.
  Compiler(std::string source, const std::filesystem::path& path, const ModuleOptions& options,
           std::optional<Device> gpu);

  /// With these templates instantiated. Throws `CompileError`.
  [[nodiscard]] NvrtcOutput compile(std::vector<std::string> names) const;

  /// The type of `&name` as the demangler writes it. Empty if the source does not know that name.
  [[nodiscard]] std::string type_of_address(const std::string& name) const;

 private:
  [[nodiscard]] NvrtcOutput run_cached(const NvrtcInput& input) const;
  [[nodiscard]] std::optional<std::string> key_of(const NvrtcInput& input) const;
  [[nodiscard]] std::string printable_log(std::string log) const;

  const Nvrtc* api_;
  DiskCache cache_ = DiskCache::from_environment();
  NvrtcInput input_;
  std::string shown_name_;
  std::vector<std::filesystem::path> user_folders_;
  std::vector<std::filesystem::path> cuda_folders_;
};

}  // namespace headrace::compute
