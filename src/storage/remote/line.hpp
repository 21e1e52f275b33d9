#pragma once

#include <array>
#include <cstddef>
#include <exception>
#include <memory>

#include "base/clock.hpp"
#include "storage/remote/curl.hpp"
#include "storage/remote/session.hpp"

namespace headrace::storage::remote {

/// Makes the calls of one exchange at a time, each with an easy handle of libcurl's.
class Line {
 public:
  explicit Line(curl::Multi* multi) : multi_{multi} {}
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;
  ~Line() { hang_up(); }

  [[nodiscard]] bool is_free() const noexcept { return exchange_ == nullptr; }
  [[nodiscard]] bool owns(const curl::Easy* easy) const noexcept { return easy == easy_.get(); }

  void assign(Exchange& exchange) noexcept;

  /// Starts the next call if that is due, or ends one that has stalled.
  void attend();

  /// When `attend` has something to do next.
  [[nodiscard]] base::Clock::time_point due() const noexcept { return due_; }

  /// For a call that libcurl has ended.
  void finish(curl::Code result);

  /// Drops the exchange, and any call in flight.
  void release() noexcept;

 private:
  static std::size_t on_header(const char* text, std::size_t, std::size_t size,
                               void* line) noexcept;
  static std::size_t on_body(const char* text, std::size_t, std::size_t size, void* line) noexcept;

  template <typename Value>
  void set(curl::Option option, Value value);
  void dial();
  void add_header(std::string_view text);
  void add_body(std::string_view text);
  void begin_body();

  /// Whether the rest of the reply is of no use, so that the call is ended on purpose.
  [[nodiscard]] bool has_enough() const noexcept;
  [[nodiscard]] Breakdown breakdown_for(curl::Code result) const;
  void conclude();
  void hang_up() noexcept;
  void wait(Exchange::Pause pause) noexcept;

  const curl::Table& curl_ = curl::table();
  curl::Multi* multi_;
  std::unique_ptr<curl::List, void (*)(curl::List*)> headers_{nullptr, curl_.slist_free_all};
  std::array<char, curl::error_size> error_text_{};
  std::unique_ptr<curl::Easy, void (*)(curl::Easy*)> easy_{nullptr, curl_.easy_cleanup};
  Exchange* exchange_ = nullptr;
  base::Clock::time_point due_{};

  // Of the call in flight.
  bool is_in_flight_ = false;
  bool wants_content_ = true;
  bool has_begun_ = false;
  Exchange::Pause timeout_{};
  std::size_t header_bytes_ = 0;
  std::size_t progress_ = 0;  // Since the timeout last started.
  Reply reply_;
  std::exception_ptr error_;  // It must not pass through libcurl.
};

}  // namespace headrace::storage::remote
