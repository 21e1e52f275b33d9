#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <headrace/ranks.hpp>

#include "support/models.hpp"

// These tests run under mpirun, each on all ranks at once. They use EXPECT and not ASSERT, since a
// rank that left a test early would keep the others waiting.
namespace headrace {

/// MPI_COMM_WORLD.
Ranks& world();

inline bool is_first() { return world().rank() == 0; }
inline bool is_last() { return world().rank() + 1 == world().size(); }
inline void barrier() { std::ignore = world().all_gather(""); }

std::uint64_t sum_over_ranks(std::uint64_t own);

/// The code that `action` throws, if any. It expects the same on all ranks.
std::optional<ErrorCode> common_outcome(const std::function<void()>& action);

/// What an engine has read, by its counters.
std::uint64_t bytes_read(const Engine& engine);

/// Whether the condition comes to hold within some seconds.
bool eventually(const std::function<bool()>& condition);

/// The world, behind a transport that takes a device's memory as NCCL does, and can be watched.
class Detour final : public Ranks {
 public:
  explicit Detour(
      Device device, std::function<void()> on_share = [] {})
      : device_{device}, on_share_{std::move(on_share)} {}

  [[nodiscard]] std::size_t rank() const override { return world().rank(); }
  [[nodiscard]] std::size_t size() const override { return world().size(); }
  [[nodiscard]] Device device() const override { return device_; }
  std::vector<std::string> all_gather(std::string_view text) override {
    return world().all_gather(text);
  }
  void share(std::span<std::byte> memory, std::span<const std::uint64_t> sizes) override;

 private:
  Device device_;
  std::function<void()> on_share_;
};

/// Has rank 0's folder, which all ranks see, beside each one's own.
class RanksTest : public TargetTest {
 protected:
  RanksTest() : shared_{world().all_gather(folder().path().native()).front()} {}
  ~RanksTest() override { barrier(); }

  [[nodiscard]] std::filesystem::path shared(std::string_view name) const { return shared_ / name; }

  /// Rank 0 writes it, and the others wait for that.
  [[nodiscard]] std::filesystem::path write_shared(std::string_view name,
                                                   std::string_view content) const {
    if (is_first()) folder().write(name, content);
    barrier();
    return shared(name);
  }

 private:
  std::filesystem::path shared_;
};

}  // namespace headrace
