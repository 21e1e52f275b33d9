#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include <headrace/error.hpp>

#include "storage/remote/endpoint.hpp"
#include "storage/remote/reply.hpp"

namespace headrace::storage::remote {

/// Gets one range of an object, through redirects and transient failures. What is done with the
/// bytes is left to a subclass.
class Download {
 public:
  using Pause = std::chrono::duration<double>;

  virtual ~Download() = default;

  [[nodiscard]] Call next_call();

  /// Takes the headers of a reply that has content. Its body then goes to `take`, part by part.
  virtual void begin(const Reply& reply) = 0;
  virtual void take(std::span<const std::byte> bytes) = 0;

  /// After each call: the pause before the next, or nothing if all is done.
  [[nodiscard]] virtual std::optional<Pause> conclude(const Reply& reply);

  /// Where redirects have led.
  [[nodiscard]] const std::string& address() const noexcept { return address_; }

  /// Why a call had to be repeated, if one had to.
  [[nodiscard]] const std::string& retry_reason() const noexcept { return retry_reason_; }

 protected:
  /// It starts at `address`. If that is where an earlier redirect led and has since expired or
  /// keeps failing, it starts over at the endpoint.
  Download(const Endpoint& endpoint, std::string address, const char* operation);

  /// What has yet to arrive. Empty when all has.
  [[nodiscard]] virtual Range missing() const noexcept = 0;

  /// The error for a status that asking again will not change.
  [[nodiscard]] virtual Error refusal(const Reply& reply) const;

  [[nodiscard]] Error error(ErrorCode code, std::string cause, std::string hint,
                            int system_error = 0) const;
  [[nodiscard]] Error ranges_ignored() const;
  [[nodiscard]] Error wrong_length() const;
  [[nodiscard]] Error recoded() const;

  /// The range of a 206 reply. Throws unless that begins what is missing, and stays within it.
  [[nodiscard]] ContentRange checked_range(const Reply& reply) const;

  void start_over();

  /// Whether the next call, or the one in flight, only asks the Hub where the object is. The Hub
  /// may sign its answer to a call with a range for that range alone.
  [[nodiscard]] bool is_resolving() const {
    return may_resolve_ && endpoint_->is_resolver(address_);
  }

 private:
  /// For messages: where redirects have led, if that is another server.
  [[nodiscard]] std::string redirect_note() const;
  void follow(const std::string& redirect);
  [[nodiscard]] bool has_new_key_after(const Reply& reply);
  [[nodiscard]] bool is_worth_retrying(const Reply& reply) const;
  [[nodiscard]] Pause retry_refusal(const Reply& reply);
  [[nodiscard]] Pause retry(const TransportError& transport_error, Pause asked_for = {});

  const Endpoint* endpoint_;
  const char* operation_;
  std::string address_;
  bool may_have_expired_;
  bool may_resolve_ = false;
  AwsKey key_;  // Of the last call.
  unsigned keys_refused_ = 0;
  unsigned redirects_ = 0;
  unsigned failures_ = 0;
  unsigned calls_failed_ = 0;
  std::uint64_t asked_from_ = 0;
  std::string retry_reason_;
};

/// Runs them side by side on the calling thread, up to the first that throws, on connections that
/// are kept for later ones. No call is in flight afterwards. Gives false if `is_cancelled` ended it
/// early. Without that function, the thread's `Interruption` applies.
bool run(std::span<Download* const> downloads, const std::function<bool()>& is_cancelled = {});

}  // namespace headrace::storage::remote
