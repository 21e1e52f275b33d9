#pragma once

#include <optional>
#include <string>
#include <vector>

#include <headrace/device.hpp>
#include <headrace/engine.hpp>

#include "command.hpp"

namespace headrace::cli {

/// Declares --device. "auto" leaves `device` empty.
void declare_device(Flags& flags, std::optional<Device>& device);

/// The flags that all commands which move data share.
struct EngineArguments {
  std::optional<Device> device;  ///< Empty for "auto".
  EngineOptions engine;
  bool json = false;

  /// Starts from the environment's settings, which the flags then change.
  void declare(Flags& flags);
};

struct Target {
  Device device;
  std::string description;         ///< "cuda:0 (its name)" or "host memory".
  std::vector<std::string> notes;  ///< Why "auto" fell back to the host, if it did.
};

/// Throws `no_device` if a GPU was named and cannot be used. `instead` tells the note what
/// happens without a GPU.
[[nodiscard]] Target choose_target(std::optional<Device> device,
                                   const char* instead = "host memory was used");

}  // namespace headrace::cli
