#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/ranks.hpp>

#include "tensors/formats/entry.hpp"

namespace headrace::cluster {

/// Numbers and texts for other ranks.
class Message {
 public:
  Message& add(std::uint64_t number) {
    tensors::append_little_endian(bytes_, number, sizeof number);
    return *this;
  }

  Message& add(std::string_view text) {
    add(text.size()).bytes_ += text;
    return *this;
  }

  Message& add(const Shape& shape) {
    add(shape.size());
    for (const std::uint64_t length : shape) add(length);
    return *this;
  }

  [[nodiscard]] const std::string& bytes() const noexcept { return bytes_; }

 private:
  std::string bytes_;
};

/// Reads a message's fields, in the order in which they were added. The bytes must outlive it.
class Fields {
 public:
  explicit Fields(std::string_view bytes) noexcept : rest_{bytes} {}

  [[nodiscard]] bool has_more() const noexcept { return !rest_.empty(); }

  std::uint64_t number() { return tensors::little_endian_at(take(8), 0, 8); }
  std::string_view text() { return take(number()); }

  Shape shape() {
    Shape lengths;
    for (std::uint64_t left = number(); left > 0; --left) lengths.push_back(number());
    return lengths;
  }

 private:
  std::string_view take(std::uint64_t size);

  std::string_view rest_;
};

/// Collectives for one call, which also make all ranks agree on whether that call has failed.
///
/// A rank that threw by itself would leave the others waiting in their next collective. So work
/// that can fail on one rank runs in `try_local`, and the next collective throws on all ranks.
class Agreement {
 public:
  /// `operation` is a verb for error messages. It must outlive the agreement.
  Agreement(Ranks& ranks, std::string_view operation) noexcept
      : ranks_{&ranks}, operation_{operation} {}

  [[nodiscard]] Ranks& ranks() const noexcept { return *ranks_; }
  [[nodiscard]] bool is_leader() const { return ranks_->rank() == 0; }

  /// Runs `work` and keeps its error for the next collective. Skips it if an error is already kept.
  void try_local(const std::function<void()>& work) noexcept;

  /// Waits for all ranks. Throws this rank's error, or else that of the first rank that has one.
  void barrier();

  /// `try_local`, then `barrier`.
  void barrier_after(const std::function<void()>& work);

  /// The same, with work that writes this rank's message. Returns the messages of all ranks.
  [[nodiscard]] std::vector<std::string> all_gather(const std::function<void(Message&)>& write);

 private:
  Ranks* ranks_;
  std::string_view operation_;
  std::exception_ptr error_;
};

/// The error for ranks whose arguments do not go together.
[[nodiscard]] Error disagreement(std::string_view operation, std::string_view path,
                                 std::string cause, std::string hint);

}  // namespace headrace::cluster
