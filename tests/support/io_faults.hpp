#pragma once

#include <cstdint>
#include <functional>

// The test program is linked with wrappers around the library's system calls.
namespace support {

enum class Call {
  read,         ///< pread
  write,        ///< pwrite
  queued_read,  ///< One entry of an io_uring. Any error becomes EINVAL.
  ring_setup,
  ring_submit,
  kernel_copy,  ///< process_vm_readv and process_vm_writev
  allocate,
  sync,  ///< fdatasync and fsync
};

struct Fault {
  int error = 0;
  bool is_short = false;  ///< Moves only half.
};

/// While it lives, `decide` is asked before each call, on the calling thread, with the file offset.
class IoFaults {
 public:
  using Decide = std::function<Fault(Call, std::uint64_t)>;

  explicit IoFaults(Decide decide);

  /// Fails every such call.
  IoFaults(Call call, int error);

  IoFaults(const IoFaults&) = delete;
  IoFaults& operator=(const IoFaults&) = delete;
  ~IoFaults();

 private:
  Decide decide_;
};

}  // namespace support
