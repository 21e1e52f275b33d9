#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <headrace/error.hpp>

#include "storage/remote/session.hpp"

namespace headrace::storage::remote {

/// Gets one range of an object, through redirects and passing failures. What is done with the
/// bytes is left to a subclass.
class Download : public Exchange {
 public:
  [[nodiscard]] Call next_call() final;
  [[nodiscard]] std::optional<Pause> conclude(const Reply& reply) override;

  /// Where redirects have led.
  [[nodiscard]] const std::string& address() const noexcept { return address_; }

  /// Why a call had to be repeated, if one had to.
  [[nodiscard]] const std::string& setback() const noexcept { return setback_; }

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
  [[nodiscard]] std::string detour() const;
  void follow(const std::string& redirect);
  [[nodiscard]] bool is_worth_retrying(const Reply& reply) const;
  [[nodiscard]] Pause retry_refusal(const Reply& reply);
  [[nodiscard]] Pause retry(const Breakdown& breakdown, Pause asked_for = {});

  const Endpoint* endpoint_;
  const char* operation_;
  std::string address_;
  bool may_have_expired_;
  bool may_resolve_ = false;
  unsigned redirects_ = 0;
  unsigned failures_ = 0;
  unsigned calls_failed_ = 0;
  std::uint64_t asked_from_ = 0;
  std::string setback_;
};

}  // namespace headrace::storage::remote
