#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "storage/source.hpp"

namespace headrace::storage {

/// The inflated bytes of a deflate stream in another source. A read that goes backwards starts
/// over.
class InflatedSource final : public Source {
 public:
  /// `what` names the stream in messages. `size` is the inflated size that its archive states.
  InflatedSource(std::shared_ptr<const Source> file, Range compressed, std::uint64_t size,
                 std::string what);
  ~InflatedSource() override;

  [[nodiscard]] const std::string& name() const noexcept override { return file_->name(); }
  [[nodiscard]] Identity identity() const noexcept override { return file_->identity(); }
  [[nodiscard]] Version version() const override { return {size_, file_->version().stamp}; }
  [[nodiscard]] SourceTraits traits() const noexcept override {
    return {.is_sequential = true, .needs_server = file_->traits().needs_server};
  }
  [[nodiscard]] bool is_cached(std::span<const Segment> segments) const override;
  void read(std::span<const Segment> segments, ReadMode mode, IoContext& io) const override;

  /// Makes a read that reaches `end` the last one, which frees zlib's memory.
  void stop_at(std::uint64_t end) noexcept { last_wanted_ = end; }

 private:
  class Inflater;

  std::shared_ptr<const Source> file_;
  Range compressed_;
  std::uint64_t size_;
  std::uint64_t last_wanted_;
  std::string what_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<Inflater> inflater_;
};

}  // namespace headrace::storage
