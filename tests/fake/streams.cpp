// Streams are queues that one thread runs late, in an order drawn from the seed.

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "fake/state.hpp"

struct CUstream_st {};

struct CUevent_st {
  struct Mark {
    bool is_reached = true;
    std::chrono::steady_clock::time_point time;
  };

  int device;
  bool has_timing;
  std::shared_ptr<Mark> mark = std::make_shared<Mark>();
};

namespace fake {
namespace {

using std::chrono::microseconds;

void execute() {
  State& all = state();
  Lock lock{all.mutex};
  for (;;) {
    all.changed.wait(lock, [&] { return !all.busy_queues.empty(); });
    // Dawdling gives the host the time to reuse what it should have waited for.
    const microseconds pause{all.random() % 4 == 0 ? all.random() % 300 : 0};
    lock.unlock();
    std::this_thread::sleep_for(pause);
    lock.lock();

    std::ranges::shuffle(all.busy_queues, all.random);
    const auto ready = std::ranges::find_if(all.busy_queues, [](const auto& queue) {
      const Operation& next = queue->operations.front();
      return !next.is_ready || next.is_ready();
    });
    if (ready == all.busy_queues.end()) continue;
    auto& operations = (*ready)->operations;
    if (operations.front().run) operations.front().run();
    operations.pop_front();
    if (operations.empty()) all.busy_queues.erase(ready);
    all.changed.notify_all();
  }
}

CUresult wait_until(Lock& lock, const std::function<bool()>& is_done) {
  bool has_crashed = false;
  state().changed.wait(lock, [&] {
    has_crashed = state().has_crashed;
    return has_crashed || is_done();
  });
  return has_crashed ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult on_queue(const char* name, CUstream stream,
                  const std::function<CUresult(Lock&, Queue&)>& body) {
  return call(name, Needs::context, [&](Lock& lock) {
    const auto queue = queue_of(stream);
    return queue ? body(lock, *queue) : CUDA_ERROR_INVALID_HANDLE;
  });
}

std::atomic_ref<std::uint32_t> flag_at(CUdeviceptr address) {
  return std::atomic_ref{
      *reinterpret_cast<std::uint32_t*>(resolve(address, sizeof(std::uint32_t)))};
}

}  // namespace

void start_executor() {
  std::thread executor{execute};
  ::pthread_setname_np(executor.native_handle(), "fake-gpu");
  executor.detach();
}

std::shared_ptr<Queue> queue_of(CUstream stream) {
  State& all = state();
  if (stream != nullptr) return all.queues.contains(stream) ? all.queues[stream] : nullptr;
  auto& queue = all.queues[&all.contexts.at(static_cast<std::size_t>(current_device()))];
  if (!queue) queue = std::make_shared<Queue>(Queue{current_device(), ++all.queues_made});
  return queue;
}

CUresult push(CUstream stream, Operation operation) {
  const auto queue = queue_of(stream);
  if (!queue) return CUDA_ERROR_INVALID_HANDLE;
  if (queue->operations.empty()) state().busy_queues.push_back(queue);
  queue->operations.push_back(std::move(operation));
  state().changed.notify_all();
  return CUDA_SUCCESS;
}

void wait_for_all_exclusively(Lock& lock) {
  state().is_exclusive = true;
  wait_until(lock, [] { return state().busy_queues.empty(); });
  state().is_exclusive = false;
  state().changed.notify_all();
}

}  // namespace fake

using namespace fake;

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return call(__func__, Needs::context, [&](Lock&) {
    if (flags != CU_STREAM_NON_BLOCKING) misuse("a stream would wait for the default stream");
    *stream = new CUstream_st;
    state().queues[*stream] =
        std::make_shared<Queue>(Queue{current_device(), ++state().queues_made});
    ++state().resources.streams;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return call(__func__, Needs::nothing, [&](Lock&) {
    if (state().queues.erase(stream) == 0) misuse("a stream was destroyed twice");
    delete stream;
    --state().resources.streams;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return on_queue(__func__, stream, [&](Lock&, Queue& queue) {
    *id = queue.id;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return on_queue(__func__, stream, [&](Lock&, Queue&) {
    const bool is_capturing = stream != nullptr && stream == state().capturing;
    *status = is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
  });
}

// A capture records nothing here. It only makes other calls fail, as on a real driver.
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return on_queue(__func__, stream, [&](Lock&, Queue&) {
    state().capturing = stream;
    state().is_capture_ruined = false;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return on_queue(__func__, stream, [&](Lock&, Queue&) {
    *graph = nullptr;
    state().capturing = nullptr;
    return state().is_capture_ruined ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return on_queue(__func__, stream, [](Lock&, Queue& queue) {
    return queue.operations.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return on_queue(__func__, stream, [&](Lock& lock, Queue& queue) {
    if (queue.operations.empty()) return CUDA_SUCCESS;
    const auto is_reached = std::make_shared<bool>(false);
    push(stream, {{}, [is_reached] { *is_reached = true; }});
    return wait_until(lock, [&] { return *is_reached; });
  });
}

CUresult cuCtxSynchronize() {
  return call(__func__, Needs::context, [&](Lock& lock) {
    return wait_until(lock, [device = current_device()] {
      return std::ranges::none_of(state().busy_queues,
                                  [&](const auto& queue) { return queue->device == device; });
    });
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return call(__func__, Needs::context, [&](Lock&) {
    return push(stream, {[mark = event->mark] { return mark->is_reached; }, {}});
  });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned /*flags*/) {
  return call("cuStreamWaitValue32", Needs::context, [&](Lock&) {
    return push(stream, {[=] { return flag_at(address).load() >= value; }, {}});
  });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                              unsigned /*flags*/) {
  return call("cuStreamWriteValue32", Needs::context,
              [&](Lock&) { return push(stream, {{}, [=] { flag_at(address).store(value); }}); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return call(__func__, Needs::context, [&](Lock&) {
    *event = new CUevent_st{current_device(), (flags & CU_EVENT_DISABLE_TIMING) == 0};
    state().events.insert(*event);
    ++state().resources.events;
    return CUDA_SUCCESS;
  });
}

CUresult cuEventDestroy(CUevent event) {
  return call(__func__, Needs::nothing, [&](Lock&) {
    if (state().events.erase(event) == 0) misuse("an event was destroyed twice");
    delete event;
    --state().resources.events;
    return CUDA_SUCCESS;
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return on_queue(__func__, stream, [&](Lock&, Queue& queue) {
    if (queue.device != event->device) return CUDA_ERROR_INVALID_HANDLE;
    event->mark = std::make_shared<CUevent_st::Mark>(CUevent_st::Mark{false, {}});
    return push(stream,
                {{}, [mark = event->mark] { *mark = {true, std::chrono::steady_clock::now()}; }});
  });
}

CUresult cuEventQuery(CUevent event) {
  return call(__func__, Needs::context,
              [&](Lock&) { return event->mark->is_reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; });
}

CUresult cuEventSynchronize(CUevent event) {
  return call(__func__, Needs::context, [&](Lock& lock) {
    return wait_until(lock, [mark = event->mark] { return mark->is_reached; });
  });
}

// Under the name that driver 525 has, which newer headers turn into another.
#undef cuEventElapsedTime
extern "C" __attribute__((visibility("default"))) CUresult cuEventElapsedTime(float* milliseconds,
                                                                              CUevent start,
                                                                              CUevent end) {
  return call(__func__, Needs::context, [&](Lock&) {
    if (!start->has_timing || !end->has_timing) return CUDA_ERROR_INVALID_HANDLE;
    if (!start->mark->is_reached || !end->mark->is_reached) return CUDA_ERROR_NOT_READY;
    *milliseconds =
        std::chrono::duration<float, std::milli>{end->mark->time - start->mark->time}.count();
    return CUDA_SUCCESS;
  });
}
