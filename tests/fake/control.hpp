#pragma once

#include <cstdint>

#include <cuda.h>

// The fake driver is a libcuda.so.1 of its own, which tests put first on the library path. These
// variables shape it: HEADRACE_FAKE_SEED, HEADRACE_FAKE_GPUS, HEADRACE_FAKE_MEMORY (bytes per GPU),
// HEADRACE_FAKE_INTEGRATED and HEADRACE_FAKE_VERSION. Tests reach the rest through the symbol
// `headrace_fake_control`. GPUs 0 and 1 can be peers, and so can 2 and 3. So can 1 and 3, but their
// direct copies are lost.
namespace fake {

struct Resources {
  long device_bytes;
  long pinned_bytes;
  long streams;
  long events;

  friend bool operator==(const Resources&, const Resources&) = default;
};

struct Control {
  /// Restarts the order in which streams run.
  void (*reseed)(std::uint64_t seed);
  /// After `successes` more calls, `function` gives `result` every time.
  void (*fail)(const char* function, long successes, CUresult result);
  /// The same, once.
  void (*fail_once)(const char* function, long successes, CUresult result);
  /// As after a faulting kernel: queued work is dropped, and every call fails.
  void (*crash)();
  /// Undoes `fail` and `crash`.
  void (*heal)();
  /// Copies between two GPUs also count as "peer copy", or without access as "bounced copy".
  long (*calls)(const char* function);
  /// What is allocated now.
  Resources (*resources)();
};

}  // namespace fake
