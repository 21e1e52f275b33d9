#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "storage/local/blocks.hpp"
#include "storage/source.hpp"

namespace headrace::storage {

/// What a deflate stream within another source holds. A read that goes backwards starts over.
class InflatedSource final : public Source {
 public:
  /// `what` names the stream in messages. `size` is what it is said to hold.
  InflatedSource(std::shared_ptr<const Source> file, Range compressed, std::uint64_t size,
                 std::string what);
  ~InflatedSource() override;

  [[nodiscard]] const std::string& name() const noexcept override { return file_->name(); }
  [[nodiscard]] Identity identity() const noexcept override { return file_->identity(); }
  [[nodiscard]] Version version() const override { return {size_, file_->version().stamp}; }
  [[nodiscard]] bool is_sequential() const noexcept override { return true; }
  [[nodiscard]] bool is_cached(std::span<const Segment> segments) const override;
  void read(std::span<const Segment> segments, ReadMode mode, IoContext& io) const override;

  [[nodiscard]] const Source& file() const noexcept { return *file_; }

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
