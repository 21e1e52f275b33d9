#include "storage/remote/line.hpp"

#include <fcntl.h>

#include <cerrno>
#include <new>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/text.hpp"
#include "base/url.hpp"

namespace headrace::storage::remote {
namespace {

using curl::Option;
using Kind = Breakdown::Kind;

constexpr std::size_t most_header_bytes = 256 * base::kib;
constexpr std::size_t most_complaint_bytes = 8 * base::kib;

/// Large enough to make system calls rare, and small enough to stay in the CPU's cache.
constexpr long receive_size = 256 * base::kib;

bool has_dot_segment(std::string_view address) {
  const std::string path = base::parse_url(address).value().path + '/';
  return path.find("/./") != std::string::npos || path.find("/../") != std::string::npos;
}

int close_on_exec(void* /*data*/, int socket, int /*purpose*/) noexcept {
  ::fcntl(socket, F_SETFD, FD_CLOEXEC);
  return 0;
}

}  // namespace

void Line::assign(Exchange& exchange) noexcept {
  exchange_ = &exchange;
  due_ = {};
}

void Line::attend() {
  if (is_free() || base::Clock::now() < due_) return;
  if (!is_in_flight_) return dial();
  reply_.breakdown = {.kind = Kind::stall,
                      .cause = fmt::format("the server stalled for {:g} s", timeout_.count()),
                      .hint = "HEADRACE_HTTP_TIMEOUT sets the seconds to wait",
                      .system_error = ETIMEDOUT};
  conclude();
}

template <typename Value>
void Line::set(Option option, Value value) {
  const curl::Code result = curl_.easy_setopt(easy_.get(), option, value);
  if (result == curl::Code::ok) return;
  throw Error{{.code = ErrorCode::unsupported,
               .operation = fmt::format("set libcurl's option {}", static_cast<int>(option)),
               .cause = curl_.easy_strerror(result)}};
}

// Redirects are left to the exchange: libcurl would carry S3's session token to any host.
void Line::dial() {
  const Call call = exchange_->next_call();
  // A handle that has met a malformed URL fails for good in 7.88, even after a reset. A new one
  // loses no connection, since those belong to the multi handle.
  easy_.reset(curl_.easy_init());
  if (!easy_) throw std::bad_alloc{};
  headers_.reset();
  for (const std::string& header : call.headers) {
    curl::List* const list = curl_.slist_append(headers_.get(), header.c_str());
    if (list == nullptr) throw std::bad_alloc{};
    if (!headers_) headers_.reset(list);
  }
  set(Option::url, call.address.c_str());
  set(Option::headers, headers_.get());
  set(Option::user_agent, "headrace");
  set(Option::http_version, curl::http_1_1);  // HTTP/2 would put all calls on one connection.
  // An S3 key may hold "..". The option is not always set, since it also holds for redirects.
  if (has_dot_segment(call.address)) set(Option::path_as_is, 1L);
  set(Option::no_signal, 1L);
  set(Option::suppress_connect_headers, 1L);
  set(Option::buffer_size, receive_size);
  set(Option::error_buffer, error_text_.data());
  set(Option::socket_option_function, &close_on_exec);
  set(Option::header_function, &on_header);
  set(Option::header_data, this);
  set(Option::write_function, &on_body);
  set(Option::write_data, this);
  if (!call.ca_file.empty()) set(Option::ca_file, call.ca_file.c_str());
  reply_ = {};
  error_text_ = {};
  wants_content_ = call.wants_content;
  has_begun_ = false;
  header_bytes_ = progress_ = 0;
  wait(timeout_ = call.timeout);
  if (curl_.multi_add_handle(multi_, easy_.get()) != 0) throw std::bad_alloc{};
  is_in_flight_ = true;
}

std::size_t Line::on_header(const char* text, std::size_t /*unit*/, std::size_t size,
                            void* line) noexcept {
  Line& self = *static_cast<Line*>(line);
  try {
    self.add_header({text, size});
    return self.header_bytes_ > most_header_bytes ? 0 : size;
  } catch (...) {
    self.error_ = std::current_exception();
    return 0;
  }
}

std::size_t Line::on_body(const char* text, std::size_t /*unit*/, std::size_t size,
                          void* line) noexcept {
  Line& self = *static_cast<Line*>(line);
  try {
    self.add_body({text, size});
    return self.has_enough() ? 0 : size;
  } catch (...) {
    self.error_ = std::current_exception();
    return 0;
  }
}

void Line::add_header(std::string_view text) {
  header_bytes_ += text.size();
  if (text.starts_with("HTTP/")) {
    reply_.headers.clear();  // Those of an interim reply.
  } else if (const std::size_t colon = text.find(':'); colon != std::string_view::npos) {
    reply_.headers[base::lower_case(text.substr(0, colon))] = base::trim(text.substr(colon + 1));
  }
}

void Line::begin_body() {
  if (std::exchange(has_begun_, true)) return;
  curl_.easy_getinfo(easy_.get(), curl::Info::status, &reply_.status);
  if (reply_.has_content() && wants_content_) exchange_->begin(reply_);
}

bool Line::has_enough() const noexcept {
  return reply_.has_content() ? !wants_content_ : reply_.complaint.size() > most_complaint_bytes;
}

void Line::add_body(std::string_view text) {
  begin_body();
  if (!reply_.has_content()) {
    // libcurl resolves a redirect's address only for a reply that is read to its end. The timeout
    // bounds that, since these bytes are no progress.
    const bool may_redirect = reply_.status / 100 == 3;
    reply_.complaint +=
        may_redirect ? text.substr(0, most_complaint_bytes - reply_.complaint.size()) : text;
    return;
  }
  if (!wants_content_) return;
  exchange_->take(std::as_bytes(std::span{text}));
  if ((progress_ += text.size()) < least_progress) return;
  progress_ = 0;
  wait(timeout_);
}

void Line::finish(curl::Code result) {
  if (error_) std::rethrow_exception(std::exchange(error_, {}));
  if (result == curl::Code::ok || has_enough()) {
    begin_body();
    const char* redirect = nullptr;
    curl_.easy_getinfo(easy_.get(), curl::Info::redirect_url, &redirect);
    if (redirect != nullptr) reply_.redirect = redirect;
  } else {
    reply_.breakdown = breakdown_for(result);
  }
  conclude();
}

/// libcurl's own account may quote a URL, so it is taken only where it is about a certificate.
Breakdown Line::breakdown_for(curl::Code result) const {
  switch (result) {
    case curl::Code::bad_certificate:
    case curl::Code::bad_ca_file:
      return {.kind = Kind::lasting,
              .cause = fmt::format("the server's certificate could not be verified ({})",
                                   base::printable(base::trim(error_text_.data()))),
              .hint =
                  "To trust a private authority, name its file in REQUESTS_CA_BUNDLE, or for S3 in "
                  "AWS_CA_BUNDLE"};
    case curl::Code::bad_url: return {.kind = Kind::lasting, .cause = "the URL is malformed"};
    case curl::Code::no_such_host: return {.cause = "the host's name could not be resolved"};
    case curl::Code::cut_short: return {.cause = "the reply was cut short"};
    case curl::Code::ok: break;
  }
  long number = 0;
  curl_.easy_getinfo(easy_.get(), curl::Info::system_error, &number);
  const int error = static_cast<int>(number);
  return {.cause = fmt::format(
              "the connection failed ({})",
              error == 0 ? curl_.easy_strerror(result) : std::generic_category().message(error)),
          .system_error = error};
}

void Line::conclude() {
  hang_up();
  if (const auto pause = exchange_->conclude(reply_)) return wait(*pause);
  exchange_ = nullptr;
}

void Line::release() noexcept {
  hang_up();
  exchange_ = nullptr;
  error_ = nullptr;
}

void Line::hang_up() noexcept {
  if (std::exchange(is_in_flight_, false)) curl_.multi_remove_handle(multi_, easy_.get());
}

void Line::wait(Exchange::Pause pause) noexcept {
  due_ = base::Clock::now() + std::chrono::duration_cast<base::Clock::duration>(pause);
}

}  // namespace headrace::storage::remote
