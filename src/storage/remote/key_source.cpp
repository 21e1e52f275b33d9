#include "storage/remote/key_source.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <ctime>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/child_process.hpp"
#include "base/per_process.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "storage/remote/interruption.hpp"

namespace headrace::storage::remote {
namespace {

using Strings = std::vector<std::string>;
using WallClock = std::chrono::system_clock;

constexpr std::chrono::minutes refresh_margin{5};
constexpr std::chrono::seconds pause_after_failure{2};
constexpr std::chrono::minutes pause_after_no_key{5};

/// Long enough for a person to type a one-time password.
constexpr std::chrono::seconds command_time_limit{120};

/// A setting of the process. It has no lock for a fork to inherit, so old values are never freed.
template <typename Value>
class Registered {
 public:
  void set(Value value) {
    auto* const node = new Node{std::move(value), nullptr};
    node->previous = latest_.exchange(node);
  }

  /// Null if it was never set.
  [[nodiscard]] const Value* get() const noexcept {
    const Node* const node = latest_.load();
    return node == nullptr ? nullptr : &node->value;
  }

 private:
  struct Node {
    Value value;
    const Node* previous;  // Kept reachable, so that leak checkers stay quiet.
  };

  std::atomic<const Node*> latest_{nullptr};
};

template <typename Value>
Registered<Value>& registered() {
  static constinit Registered<Value> instance;
  return instance;
}

/// An RFC 3339 time. With no zone it is taken for UTC.
std::optional<WallClock::time_point> parse_expiry(const std::string& text) {
  std::tm parts{};
  const char* const end = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts);
  if (end == nullptr) return std::nullopt;
  std::string zone = end;
  if (zone.starts_with('.')) zone.erase(0, zone.find_first_not_of("0123456789", 1));
  std::tm offset{};
  const char* const rest = zone.empty() ? "" : ::strptime(zone.c_str(), "%z", &offset);
  if (rest == nullptr || *rest != '\0') return std::nullopt;
  // The clock cannot hold the year 9999, which some programs give for a key that never expires.
  constexpr std::time_t latest = std::time_t{1} << 32;
  return WallClock::from_time_t(
      std::clamp<std::time_t>(::timegm(&parts) - offset.tm_gmtoff, 0, latest));
}

/// The messages never quote the output, which may hold a secret.
std::optional<AwsCredentials> parse_key(const std::string& output, const std::string& program) {
  const auto json = nlohmann::json::parse(output, nullptr, false);
  const auto field = [&](const char* name) {
    const auto found = json.find(name);
    return found != json.end() && found->is_string() ? found->get<std::string>() : "";
  };
  if (program == "botocore") {
    if (json.is_null()) return std::nullopt;
    if (const std::string error = field("Error"); !error.empty()) {
      throw std::runtime_error{"botocore raised " + error};
    }
  }
  AwsCredentials key{field("AccessKeyId"), field("SecretAccessKey"), field("SessionToken")};
  if (key.key_id.empty() || key.secret.empty() || !json.contains("Version") ||
      json.at("Version") != 1) {
    throw std::runtime_error{program +
                             " printed no JSON with Version 1, AccessKeyId and SecretAccessKey"};
  }
  if (json.contains("Expiration") && !json.at("Expiration").is_null()) {
    key.expiry = parse_expiry(field("Expiration"));
    if (!key.expiry) throw std::runtime_error{program + " printed an Expiration that is no time"};
  }
  return key;
}

AwsCredentialProvider provider_running(std::string program, Strings arguments, Strings variables) {
  return [program = std::move(program), arguments = std::move(arguments),
          variables = std::move(variables)] {
    const base::ChildResult result = base::run_program(arguments, variables, command_time_limit);
    if (!result.is_in_time) {
      throw std::runtime_error{fmt::format("{} ran for over {} s, or printed without end", program,
                                           command_time_limit.count())};
    }
    if (WIFEXITED(result.status) && WEXITSTATUS(result.status) != 0) {
      throw std::runtime_error{
          fmt::format("{} exited with the status {}", program, WEXITSTATUS(result.status))};
    }
    return parse_key(result.output, program);
  };
}

AwsKey checked_key(std::optional<AwsCredentials> key) {
  if (!key) return nullptr;
  const std::string sent = key->key_id + key->session_token;
  if (key->key_id.empty() || key->secret.empty() || base::printable(sent) != sent) {
    throw std::runtime_error{"the key is incomplete, or holds a control character"};
  }
  return std::make_shared<const AwsCredentials>(std::move(*key));
}

bool is_same_key(const AwsKey& one, const AwsKey& other) {
  return one && other && one->key_id == other->key_id && one->secret == other->secret &&
         one->session_token == other->session_token;
}

}  // namespace

struct KeySource::Shared {
  std::mutex mutex;
  std::condition_variable has_ended;
  AwsKey key;
  std::string failure;
  bool is_searching = false;
  bool has_searched = false;
  WallClock::time_point refresh_at = WallClock::time_point::max();
  WallClock::time_point paused_until;  ///< After a search that brought no new key.

  /// The search has its own thread, so that requests go on and a wait for it can be interrupted.
  /// The mutex must be held.
  void start(const AwsCredentialProvider& provider) {
    if (is_searching || WallClock::now() < paused_until) return;
    base::start_thread("headrace-keys", [this, provider] {
      try {
        finish(checked_key(provider()), "");
      } catch (const std::exception& error) {
        finish(nullptr, error.what());
      } catch (...) {
        finish(nullptr, "the provider threw an exception");
      }
    }).detach();
    is_searching = true;
  }

  void finish(AwsKey found, std::string reason) {
    const std::scoped_lock lock{mutex};
    const auto now = WallClock::now();
    if (!found && !key && reason.empty()) {
      paused_until = now + pause_after_no_key;
    } else if (!found || is_same_key(found, key) || (found->expiry && *found->expiry <= now)) {
      paused_until = now + pause_after_failure;
    }
    if (found && found->expiry) {
      const auto left = std::max(*found->expiry, now) - now;
      refresh_at = now + left - std::min<WallClock::duration>(refresh_margin, left / 2);
    } else if (found) {
      refresh_at = WallClock::time_point::max();
    }
    if (found) key = std::move(found);
    failure = std::move(reason);
    is_searching = false;
    has_searched = true;
    has_ended.notify_all();
  }

  void wait(std::unique_lock<std::mutex>& lock) {
    while (!has_ended.wait_for(lock, Interruption::period, [this] { return !is_searching; })) {
      lock.unlock();  // The check may wait for the GIL.
      Interruption::poll();
      lock.lock();
    }
  }
};

void set_botocore_command(std::vector<std::string> arguments) {
  registered<Strings>().set(std::move(arguments));
}

KeySource::KeySource(std::string id, AwsCredentialProvider provider, bool is_last_resort)
    : id_{std::move(id)}, provider_{std::move(provider)}, is_last_resort_{is_last_resort} {}

std::optional<KeySource> KeySource::for_settings(const AwsSettings& settings) {
  if (settings.has_key_in_variables) return std::nullopt;
  if (const auto* own = registered<AwsCredentialProvider>().get(); own != nullptr && *own) {
    return KeySource{fmt::format("{}", static_cast<const void*>(own)), [own] { return (*own)(); },
                     false};
  }
  // A refresh gets the variables of this moment, so that an open file never changes its identity.
  Strings variables;
  std::string id = settings.profile;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string& text = variables.emplace_back(*entry);
    if (text.starts_with("AWS_") || text.starts_with("HOME=")) id += '\0' + text;
  }
  const Strings* const botocore = registered<Strings>().get();
  if (botocore == nullptr || !settings.names_role) {
    if (!settings.key_id.empty()) return std::nullopt;
    if (!settings.credential_process.empty()) {
      Strings shell{"/bin/sh", "-c", "exec " + settings.credential_process};
      return KeySource{
          std::move(id),
          provider_running("credential_process", std::move(shell), std::move(variables)), false};
    }
  }
  if (botocore == nullptr) return std::nullopt;
  return KeySource{std::move(id), provider_running("botocore", *botocore, std::move(variables)),
                   !settings.names_role && !settings.is_in_container};
}

KeySource::Shared& KeySource::shared() const {
  struct Table {
    std::mutex mutex;
    std::map<std::string, Shared> by_id;
  };
  static auto* const tables = new base::PerProcess<Table>;  // A search may outlive static objects.
  Table& table = tables->get();
  const std::scoped_lock lock{table.mutex};
  return table.by_id[id_];
}

AwsKey KeySource::current() const {
  Shared& state = shared();
  std::unique_lock lock{state.mutex};
  const auto now = WallClock::now();
  const bool is_first = !state.has_searched && !is_last_resort_;
  if (is_first || now >= state.refresh_at) state.start(provider_);
  if (is_first || (state.key && state.key->expiry && *state.key->expiry <= now)) state.wait(lock);
  return state.key;
}

bool KeySource::replace(const AwsKey& refused) const {
  Shared& state = shared();
  std::unique_lock lock{state.mutex};
  const auto has_another = [&] { return state.key && !is_same_key(state.key, refused); };
  if (has_another()) return true;
  state.start(provider_);
  state.wait(lock);
  return has_another();
}

std::string KeySource::failure() const {
  Shared& state = shared();
  const std::scoped_lock lock{state.mutex};
  return state.failure;
}

}  // namespace headrace::storage::remote

void headrace::set_aws_credential_provider(AwsCredentialProvider provider) {
  storage::remote::registered<AwsCredentialProvider>().set(std::move(provider));
}
