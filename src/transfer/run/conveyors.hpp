#pragma once

#include <map>
#include <mutex>

#include <headrace/stream.hpp>

namespace headrace::transfer {

/// For each GPU, the one stream on which all workers queue the copies of long cached reads.
///
/// DMA is slow from a core's own cache, where a slot lies until its worker has filled the next. On
/// one stream, slots cross the link in the order in which they were filled. Threads may share one.
class Conveyors {
 public:
  [[nodiscard]] StreamView to(Device device) {
    const std::scoped_lock lock{mutex_};
    return streams_.try_emplace(device, device).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<Device, Stream> streams_;
};

}  // namespace headrace::transfer
