#pragma once

#include <chrono>
#include <semaphore>

#include "base/size.hpp"
#include "support/io_faults.hpp"

namespace support {

/// Lets the reads of all tasks but the first go ahead only one by one, as they are allowed.
class Turnstile {
 public:
  void allow(std::ptrdiff_t reads = 1) { passes_.release(reads); }
  void open() { allow(1 << 20); }
  void await_arrival() { arrivals_.acquire(); }

 private:
  std::counting_semaphore<> passes_{0};
  std::counting_semaphore<> arrivals_{0};
  IoFaults faults_{[this](Call call, std::uint64_t offset) {
    if (call == Call::read && offset > 0 && offset % (2 * headrace::base::mib) == 0) {
      arrivals_.release();
      // In steps, since this semaphore can miss a wake-up in some versions of libstdc++.
      while (!passes_.try_acquire_for(std::chrono::milliseconds{5})) {
      }
    }
    return Fault{};
  }};
};

}  // namespace support
