#include <curl/curl.h>
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <new>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/clock.hpp"
#include "base/per_process.hpp"
#include "base/shared_library.hpp"
#include "base/text.hpp"
#include "base/url.hpp"
#include "storage/remote/download.hpp"
#include "storage/remote/interruption.hpp"

namespace headrace::storage::remote {
namespace {

using Kind = TransportError::Kind;

/// A reply that brings less than this within the timeout has stalled. So a server cannot avoid the
/// timeout by sending a few bytes now and then.
constexpr std::size_t least_progress = 16 * base::kib;

constexpr std::size_t most_header_bytes = 256 * base::kib;
constexpr std::size_t most_error_body_bytes = 8 * base::kib;

/// Large enough to make system calls rare, and small enough to stay in the CPU's cache.
constexpr long receive_size = 256 * base::kib;

bool has_dot_segment(std::string_view address) {
  const std::string path = base::parse_url(address).value().path + '/';
  return path.find("/./") != std::string::npos || path.find("/../") != std::string::npos;
}

int close_on_exec(void* /*data*/, curl_socket_t socket, curlsocktype /*purpose*/) noexcept {
  ::fcntl(socket, F_SETFD, FD_CLOEXEC);
  return 0;
}

/// The functions of libcurl, which is loaded at run time since only URLs need it.
struct Curl {
  base::SharedLibrary library;

  decltype(&curl_global_init) global_init = library.required("curl_global_init");
  decltype(&curl_easy_init) easy_init = library.required("curl_easy_init");
  decltype(&curl_easy_cleanup) easy_cleanup = library.required("curl_easy_cleanup");
  decltype(&curl_easy_setopt) easy_setopt = library.required("curl_easy_setopt");
  decltype(&curl_easy_getinfo) easy_getinfo = library.required("curl_easy_getinfo");
  decltype(&curl_easy_strerror) easy_strerror = library.required("curl_easy_strerror");
  decltype(&curl_slist_append) slist_append = library.required("curl_slist_append");
  decltype(&curl_slist_free_all) slist_free_all = library.required("curl_slist_free_all");
  decltype(&curl_multi_init) multi_init = library.required("curl_multi_init");
  decltype(&curl_multi_cleanup) multi_cleanup = library.required("curl_multi_cleanup");
  decltype(&curl_multi_setopt) multi_setopt = library.required("curl_multi_setopt");
  decltype(&curl_multi_add_handle) multi_add_handle = library.required("curl_multi_add_handle");
  decltype(&curl_multi_remove_handle) multi_remove_handle =
      library.required("curl_multi_remove_handle");
  decltype(&curl_multi_perform) multi_perform = library.required("curl_multi_perform");
  decltype(&curl_multi_wait) multi_wait = library.required("curl_multi_wait");
  decltype(&curl_multi_info_read) multi_info_read = library.required("curl_multi_info_read");
};

/// Loads the library on first use. Throws `unsupported` if it is missing.
const Curl& libcurl() {
  struct Loaded {
    Curl functions;
    std::string problem;
  };
  // The static's lock matters, since old releases cannot start on two threads at a time. It is
  // never destroyed, since workers may outlive static objects.
  static const auto* const loaded = [] {
    const base::SharedLibrary usual{"libcurl.so.4"};
    const auto found = usual.is_loaded() ? usual : base::SharedLibrary{"libcurl-gnutls.so.4"};
    const Curl curl{found.is_loaded() ? found : usual};
    if (!curl.library.problem().empty()) return new Loaded{curl, curl.library.problem()};
    const CURLcode result = curl.global_init(CURL_GLOBAL_ALL);
    return new Loaded{curl, result == CURLE_OK ? "" : curl.easy_strerror(result)};
  }();
  if (loaded->problem.empty()) return loaded->functions;
  throw Error{{.code = ErrorCode::unsupported,
               .operation = "load libcurl, which URLs need",
               .cause = loaded->problem,
               .hint = "Install 7.61 or later, with `sudo apt-get install libcurl4` on Debian or "
                       "Ubuntu, or `sudo dnf install libcurl` on Fedora or RHEL"}};
}

/// Makes the calls of one download at a time, each with an easy handle of libcurl's.
class RequestRunner {
 public:
  explicit RequestRunner(CURLM* multi) : multi_{multi} {}
  RequestRunner(const RequestRunner&) = delete;
  RequestRunner& operator=(const RequestRunner&) = delete;
  ~RequestRunner() { abort(); }

  [[nodiscard]] bool is_free() const noexcept { return download_ == nullptr; }
  [[nodiscard]] bool owns(const CURL* easy) const noexcept { return easy == easy_.get(); }

  /// When `poll` has something to do next.
  [[nodiscard]] base::Clock::time_point due() const noexcept { return due_; }

  void assign(Download& download) noexcept {
    download_ = &download;
    due_ = {};
  }

  /// Starts the next call if that is due, or ends one that has stalled.
  void poll() {
    if (is_free() || base::Clock::now() < due_) return;
    if (!is_in_flight_) return start();
    reply_.transport_error = {
        .kind = Kind::stall,
        .cause = fmt::format("the server stalled for {:g} s", timeout_.count()),
        .hint = "HEADRACE_HTTP_TIMEOUT sets the seconds to wait",
        .system_error = ETIMEDOUT};
    conclude();
  }

  /// Concludes a call that libcurl has ended.
  void finish(CURLcode result) {
    if (error_) std::rethrow_exception(std::exchange(error_, {}));
    if (result == CURLE_OK || has_enough()) {
      begin_body();
      const char* redirect = nullptr;
      curl_.easy_getinfo(easy_.get(), CURLINFO_REDIRECT_URL, &redirect);
      if (redirect != nullptr) reply_.redirect = redirect;
    } else {
      reply_.transport_error = transport_error_for(result);
    }
    conclude();
  }

  /// Drops the download, and any call in flight.
  void release() noexcept {
    abort();
    download_ = nullptr;
    error_ = nullptr;
  }

 private:
  template <typename Value>
  void set(CURLoption option, Value value) {
    const CURLcode result = curl_.easy_setopt(easy_.get(), option, value);
    if (result == CURLE_OK) return;
    throw Error{{.code = ErrorCode::unsupported,
                 .operation = fmt::format("set libcurl's option {}", static_cast<int>(option)),
                 .cause = curl_.easy_strerror(result)}};
  }

  // Redirects are left to the download: libcurl would carry S3's session token to any host.
  void start() {
    const Call call = download_->next_call();
    // A handle that has met a malformed URL fails for good in 7.88, even after a reset. A new one
    // loses no connection, since those belong to the multi handle.
    easy_.reset(curl_.easy_init());
    if (!easy_) throw std::bad_alloc{};
    headers_.reset();
    for (const std::string& header : call.headers) {
      curl_slist* const list = curl_.slist_append(headers_.get(), header.c_str());
      if (list == nullptr) throw std::bad_alloc{};
      if (!headers_) headers_.reset(list);
    }
    set(CURLOPT_URL, call.address.c_str());
    set(CURLOPT_HTTPHEADER, headers_.get());
    set(CURLOPT_USERAGENT, "headrace");
    // HTTP/2 would put all calls on one connection.
    set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    // An S3 key may hold "..". The option is not always set, since it also holds for redirects.
    if (has_dot_segment(call.address)) set(CURLOPT_PATH_AS_IS, 1L);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    set(CURLOPT_BUFFERSIZE, receive_size);
    set(CURLOPT_ERRORBUFFER, error_text_.data());
    set(CURLOPT_SOCKOPTFUNCTION, &close_on_exec);
    set(CURLOPT_HEADERFUNCTION, &receive<&RequestRunner::add_header>);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_WRITEFUNCTION, &receive<&RequestRunner::add_body>);
    set(CURLOPT_WRITEDATA, this);
    if (!call.ca_file.empty()) set(CURLOPT_CAINFO, call.ca_file.c_str());
    reply_ = {};
    error_text_ = {};
    wants_content_ = call.wants_content;
    has_begun_ = false;
    header_bytes_ = progress_ = 0;
    wait(timeout_ = call.timeout);
    if (curl_.multi_add_handle(multi_, easy_.get()) != 0) throw std::bad_alloc{};
    is_in_flight_ = true;
  }

  /// libcurl's callback, which ends the call by giving 0 if `Add` gives false or throws.
  template <bool (RequestRunner::*Add)(std::string_view)>
  static std::size_t receive(const char* text, std::size_t /*unit*/, std::size_t size,
                             void* runner) noexcept {
    RequestRunner& self = *static_cast<RequestRunner*>(runner);
    try {
      return (self.*Add)({text, size}) ? size : 0;
    } catch (...) {
      self.error_ = std::current_exception();
      return 0;
    }
  }

  bool add_header(std::string_view text) {
    header_bytes_ += text.size();
    if (text.starts_with("HTTP/")) {
      reply_.headers.clear();  // Those of an interim reply.
    } else if (const std::size_t colon = text.find(':'); colon != std::string_view::npos) {
      reply_.headers[base::lower_case(text.substr(0, colon))] = base::trim(text.substr(colon + 1));
    }
    return header_bytes_ <= most_header_bytes;
  }

  void begin_body() {
    if (std::exchange(has_begun_, true)) return;
    curl_.easy_getinfo(easy_.get(), CURLINFO_RESPONSE_CODE, &reply_.status);
    if (reply_.has_content() && wants_content_) download_->begin(reply_);
  }

  /// Whether the rest of the reply is of no use, so that the call is ended on purpose.
  [[nodiscard]] bool has_enough() const noexcept {
    return reply_.has_content() ? !wants_content_
                                : reply_.error_body.size() > most_error_body_bytes;
  }

  bool add_body(std::string_view text) {
    begin_body();
    if (!reply_.has_content()) {
      // libcurl resolves a redirect's address only for a reply that is read to its end. The timeout
      // bounds that, since these bytes are no progress.
      const bool may_redirect = reply_.status / 100 == 3;
      reply_.error_body +=
          may_redirect ? text.substr(0, most_error_body_bytes - reply_.error_body.size()) : text;
      return !has_enough();
    }
    if (!wants_content_) return false;
    download_->take(std::as_bytes(std::span{text}));
    if ((progress_ += text.size()) < least_progress) return true;
    progress_ = 0;
    wait(timeout_);
    return true;
  }

  /// libcurl's own message may quote a URL, so it is taken only where it is about a certificate.
  [[nodiscard]] TransportError transport_error_for(CURLcode result) const {
    switch (result) {
      case CURLE_PEER_FAILED_VERIFICATION:
      case CURLE_SSL_CACERT_BADFILE:
        return {
            .kind = Kind::permanent,
            .cause = fmt::format("the server's certificate could not be verified ({})",
                                 base::printable(base::trim(error_text_.data()))),
            .hint =
                "To trust a private authority, name its file in REQUESTS_CA_BUNDLE, or for S3 in "
                "AWS_CA_BUNDLE"};
      case CURLE_URL_MALFORMAT: return {.kind = Kind::permanent, .cause = "the URL is malformed"};
      case CURLE_COULDNT_RESOLVE_HOST: return {.cause = "the host's name could not be resolved"};
      case CURLE_PARTIAL_FILE: return {.cause = "the reply was cut short"};
      default: break;
    }
    long number = 0;
    curl_.easy_getinfo(easy_.get(), CURLINFO_OS_ERRNO, &number);
    const int error = static_cast<int>(number);
    return {.cause = fmt::format(
                "the connection failed ({})",
                error == 0 ? curl_.easy_strerror(result) : std::generic_category().message(error)),
            .system_error = error};
  }

  void conclude() {
    abort();
    if (const auto pause = download_->conclude(reply_)) return wait(*pause);
    download_ = nullptr;
  }

  void abort() noexcept {
    if (std::exchange(is_in_flight_, false)) curl_.multi_remove_handle(multi_, easy_.get());
  }

  void wait(Download::Pause pause) noexcept {
    due_ = base::Clock::now() + std::chrono::duration_cast<base::Clock::duration>(pause);
  }

  const Curl& curl_ = libcurl();
  CURLM* multi_;
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers_{nullptr, curl_.slist_free_all};
  std::array<char, CURL_ERROR_SIZE> error_text_{};
  std::unique_ptr<CURL, void (*)(CURL*)> easy_{nullptr, curl_.easy_cleanup};
  Download* download_ = nullptr;
  base::Clock::time_point due_{};

  // Of the call in flight.
  bool is_in_flight_ = false;
  bool wants_content_ = true;
  bool has_begun_ = false;
  Download::Pause timeout_{};
  std::size_t header_bytes_ = 0;
  std::size_t progress_ = 0;  // Since the timeout last started.
  Reply reply_;
  std::exception_ptr error_;  // An exception must not unwind through libcurl.
};

/// The calls that a session may have in flight. A lone gather of a few rows needs many, and the
/// sessions of a large one must not use up the process's descriptors.
std::size_t width_among(std::size_t sessions) {
  return std::clamp<std::size_t>(64 / sessions, 4, 32);
}

/// How soon a session sees that its work was cancelled.
constexpr std::chrono::milliseconds longest_sleep{50};

/// Some runners and their connections, for one thread at a time.
class Session {
 public:
  Session() {
    if (!multi_) throw std::bad_alloc{};
  }

  /// `sessions` counts those that are running, this one included.
  bool run(std::span<Download* const> waiting, const std::function<bool()>& is_cancelled,
           const std::atomic<std::size_t>& sessions) {
    curl_.multi_setopt(multi_.get(), CURLMOPT_MAXCONNECTS,
                       static_cast<long>(width_among(sessions)));
    while (!is_cancelled || !is_cancelled()) {
      if (!is_cancelled) Interruption::poll();
      waiting = assign(waiting, width_among(sessions));
      for (RequestRunner& runner : runners_) runner.poll();
      if (waiting.empty() && std::ranges::all_of(runners_, &RequestRunner::is_free)) return true;
      if (!advance()) sleep();
    }
    return false;
  }

  void release() noexcept {
    for (RequestRunner& runner : runners_) runner.release();
  }

 private:
  /// Fills those of the first `width` runners that are free. Gives the downloads that are left.
  std::span<Download* const> assign(std::span<Download* const> waiting, std::size_t width) {
    for (auto runner = runners_.begin(); width > 0 && !waiting.empty(); --width, ++runner) {
      if (runner == runners_.end()) runner = runners_.emplace(runner, multi_.get());
      if (!runner->is_free()) continue;
      runner->assign(*waiting.front());
      waiting = waiting.subspan(1);
    }
    return waiting;
  }

  /// Moves what has arrived. Gives whether a call has ended.
  bool advance() {
    int count = 0;
    if (curl_.multi_perform(multi_.get(), &count) != 0) throw std::bad_alloc{};
    bool has_ended = false;
    while (const CURLMsg* const message = curl_.multi_info_read(multi_.get(), &count)) {
      std::ranges::find_if(runners_, [&](const RequestRunner& runner) {
        return runner.owns(message->easy_handle);
      })->finish(message->data.result);
      has_ended = true;
    }
    return has_ended;
  }

  void sleep() {
    using std::chrono::milliseconds;
    const auto now = base::Clock::now();
    milliseconds pause = longest_sleep;
    for (const RequestRunner& runner : runners_) {
      if (runner.is_free()) continue;
      pause = std::clamp(std::chrono::ceil<milliseconds>(runner.due() - now), {}, pause);
    }
    // With no socket at all, as between retries, this would return at once. RHEL 8's libcurl lacks
    // curl_multi_poll, which would not.
    curl_waitfd ignored{.fd = CURL_SOCKET_BAD, .events = 0, .revents = 0};
    curl_.multi_wait(multi_.get(), &ignored, 1, static_cast<int>(pause.count()), nullptr);
  }

  const Curl& curl_ = libcurl();
  std::unique_ptr<CURLM, decltype(Curl::multi_cleanup)> multi_{curl_.multi_init(),
                                                               curl_.multi_cleanup};
  std::list<RequestRunner> runners_;
};

struct SessionPool {
  std::atomic<std::size_t> lent{0};
  std::mutex mutex;
  std::list<Session> idle;  // The latest first, since its connections are likeliest to be open.
};

/// A session that goes back to the pool. A forked child has a pool of its own, and never touches
/// its parent's connections: even closing them would end their TLS sessions.
class SessionLease {
 public:
  SessionLease() : pool_{&pool()} {
    {
      const std::scoped_lock lock{pool_->mutex};
      if (!pool_->idle.empty()) lent_.splice(lent_.end(), pool_->idle, pool_->idle.begin());
    }
    if (lent_.empty()) lent_.emplace_back();
    ++pool_->lent;
  }
  SessionLease(const SessionLease&) = delete;
  SessionLease& operator=(const SessionLease&) = delete;
  ~SessionLease() {
    constexpr std::size_t most_idle = 64;
    lent_.front().release();
    --pool_->lent;
    const std::scoped_lock lock{pool_->mutex};
    if (pool_->idle.size() < most_idle) pool_->idle.splice(pool_->idle.begin(), lent_);
  }

  bool run(std::span<Download* const> downloads, const std::function<bool()>& is_cancelled) {
    return lent_.front().run(downloads, is_cancelled, pool_->lent);
  }

 private:
  static SessionPool& pool() {
    static auto* const pools =
        new base::PerProcess<SessionPool>;  // Workers may outlive static objects.
    return pools->get();
  }

  SessionPool* pool_;
  std::list<Session> lent_;
};

}  // namespace

bool run(std::span<Download* const> downloads, const std::function<bool()>& is_cancelled) {
  return downloads.empty() || SessionLease{}.run(downloads, is_cancelled);
}

}  // namespace headrace::storage::remote
