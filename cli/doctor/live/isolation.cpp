#include "doctor/live/isolation.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <array>
#include <thread>

#include <fmt/core.h>

#include "base/clock.hpp"
#include "base/system_error.hpp"

namespace headrace::diagnose {
namespace {

using base::Clock;

constexpr std::string_view last_line = "end\n";

[[noreturn]] void be_child(const std::function<void(const Tell&)>& work, int pipe) {
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core_file{};
  ::setrlimit(RLIMIT_CORE, &no_core_file);
  const int output = ::fcntl(pipe, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  const int nowhere = ::open("/dev/null", O_RDWR);
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) ::dup2(nowhere, standard);

  // A pipe keeps short writes whole, so threads need no lock.
  const auto send = [output](std::string_view text) {
    if (::write(output, text.data(), text.size()) < 0) ::_exit(1);
  };
  const Tell tell = [&](auto key, auto value) { send(Observations::line(key, value)); };
  try {
    work(tell);
  } catch (const std::exception& error) {
    tell("child.failure", fmt::format("failed: {}", error.what()));
  }
  send(last_line);
  ::_exit(0);
}

/// False if the time ran out, or a signal came, before the child was done.
bool listen(int pipe, const SignalHold& hold, Clock::time_point deadline, std::string& text) {
  std::array<char, 4096> part{};
  while (text != last_line && !text.ends_with(fmt::format("\n{}", last_line))) {
    std::array sources{pollfd{pipe, POLLIN, 0}, pollfd{hold.pending().get(), POLLIN, 0}};
    const int ready = base::uninterrupted([&] {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
      return left.count() > 0 ? ::poll(sources.data(), 2, static_cast<int>(left.count())) : 0;
    });
    if (ready <= 0 || sources[1].revents != 0) return false;
    const ssize_t count = ::read(pipe, part.data(), part.size());
    if (count <= 0) break;
    text.append(part.data(), static_cast<std::size_t>(count));
  }
  return true;
}

/// A process that is stuck in a driver outlives SIGKILL, so this does not wait for long.
int kill_and_reap(pid_t child) {
  ::kill(-child, SIGKILL);
  int status = 0;
  const auto start = Clock::now();
  while (::waitpid(child, &status, WNOHANG) == 0 && base::seconds_since(start) < 0.5) {
    std::this_thread::sleep_for(base::polling_pause(start));
  }
  return status;
}

}  // namespace

void run_isolated(const std::function<void(const Tell&)>& work, std::chrono::seconds time_limit,
                  const SignalHold& hold, Observations& observed) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw base::system_error(errno, "make a pipe");
  const base::Descriptor from_child{ends[0]};
  base::Descriptor to_parent{ends[1]};
  const pid_t child = ::fork();
  if (child < 0) throw base::system_error(errno, "start a child process");
  if (child == 0) be_child(work, to_parent.get());
  ::setpgid(child, child);  // On both sides, since either may run first.
  to_parent = base::Descriptor{};

  std::string text;
  const bool is_in_time = listen(from_child.get(), hold, Clock::now() + time_limit, text);
  const int status = kill_and_reap(child);
  observed.add_lines(text);
  if (!is_in_time) {
    observed.values["child.failure"] = fmt::format("hung for {} s", time_limit.count());
  } else if (!text.ends_with(last_line)) {
    observed.values["child.failure"] =
        WIFSIGNALED(status) ? fmt::format("crashed with signal {}", WTERMSIG(status)) : "crashed";
  }
}

}  // namespace headrace::diagnose
