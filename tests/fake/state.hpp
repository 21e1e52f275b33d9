#pragma once

#include <unistd.h>

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "fake/control.hpp"

struct CUctx_st {
  int device;
  bool is_active = false;
  std::set<int> peers{};  ///< Whose memory it has been given access to.
};

namespace fake {

/// The driver grants these two peer access, and the machine then loses their copies.
inline bool are_false_peers(int one, int other) {
  return (one == 1 && other == 3) || (one == 3 && other == 1);
}

/// One step of a stream. Both functions are called under the lock.
struct Operation {
  std::function<bool()> is_ready;
  std::function<void()> run;
};

struct Queue {
  int device = 0;
  unsigned long long id = 0;
  std::deque<Operation> operations{};
};

enum class Kind { device, pool, managed, pinned };

struct Region {
  Kind kind;
  int device;
  std::size_t size;
  std::byte* bytes;  ///< For GPU memory, not the address that callers see: that one faults.
  bool is_read_only = false;
};

struct Failure {
  long successes;
  CUresult result;
  bool is_once;
};

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  pid_t process = 0;          // That which called cuInit.
  std::set<CUevent> events;   // The driver owns them, so those left at the exit are no leak.
  bool is_exclusive = false;  // Someone waits for all streams, and holds up every other call.
  bool has_crashed = false;
  CUstream capturing = nullptr;  // The stream that is capturing a graph, in the global mode.
  bool is_capture_ruined = false;
  std::mt19937_64 random;
  std::vector<CUctx_st> contexts;
  std::map<std::uintptr_t, Region> regions;
  std::map<const void*, std::shared_ptr<Queue>> queues;  // By handle; a default stream by context.
  std::vector<std::shared_ptr<Queue>> busy_queues;
  unsigned long long queues_made = 0;
  std::map<std::string, Failure, std::less<>> failures;
  std::map<std::string, long, std::less<>> calls;
  Resources resources{};
};

State& state();
long setting(const char* name, long fallback);

/// The device of the thread's context, or -1.
int current_device();

/// A use of the driver that real hardware would punish with wrong bytes.
[[noreturn]] void misuse(const char* what);

using Lock = std::unique_lock<std::mutex>;

enum class Needs { nothing, context };

/// What every entry point does: takes the lock, checks the preconditions, injects errors.
CUresult call(const char* name, Needs needs, const std::function<CUresult(Lock&)>& body);

/// Null for a handle that is not a live stream's.
std::shared_ptr<Queue> queue_of(CUstream stream);
CUresult push(CUstream stream, Operation operation);
void start_executor();

/// As cudaFree and lazy loading do: waits for every stream, while no other thread gets in.
void wait_for_all_exclusively(Lock& lock);

/// A GPU address. Never reused, so that a stale pointer stays invalid.
/// Neighbours touch, as real ones can.
std::uintptr_t new_address(std::size_t size);

/// The region that holds `address`, with its start, or null.
const std::pair<const std::uintptr_t, Region>* region_at(std::uintptr_t address);

/// The bytes behind a range that the GPU is about to touch.
std::byte* resolve(std::uintptr_t address, std::size_t size);

}  // namespace fake
