#include "base/child_process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "base/clock.hpp"
#include "base/size.hpp"
#include "base/system_error.hpp"
#include "base/thread.hpp"

namespace headrace::base {
namespace {

void require_started(bool is_fine) {
  if (!is_fine) throw system_error(errno, "start a child process");
}

/// A copy that setting up the child's fixed descriptors cannot overwrite.
Descriptor above_child_descriptors(const Descriptor& descriptor) {
  Descriptor copy{::fcntl(descriptor.get(), F_DUPFD_CLOEXEC, child_output + 1)};
  require_started(static_cast<bool>(copy));
  return copy;
}

Descriptor executable_in_memory(std::span<const std::byte> image) {
  const Descriptor file{::memfd_create("headrace", MFD_CLOEXEC)};
  require_started(static_cast<bool>(file));
  while (!image.empty()) {
    const ssize_t written =
        uninterrupted([&] { return ::write(file.get(), image.data(), image.size()); });
    require_started(written > 0);
    image = image.subspan(static_cast<std::size_t>(written));
  }
  return above_child_descriptors(file);
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

pid_t spawn(const Descriptor& program, std::vector<std::string>& arguments, const Descriptor& input,
            const Descriptor& output) {
  const std::vector<char*> pointers = pointers_to(arguments);
  const std::string path = program.proc_path();

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, input.get(), child_input);
  ::posix_spawn_file_actions_adddup2(&actions, output.get(), child_output);
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    ::posix_spawn_file_actions_addopen(&actions, standard, "/dev/null", O_RDWR, 0);
  }
  pid_t child = 0;
  const int error =
      ::posix_spawn(&child, path.c_str(), &actions, nullptr, pointers.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  errno = error;
  require_started(error == 0);
  return child;
}

/// Returns false if the deadline or the limit of bytes came first.
bool read_until_end(const Descriptor& pipe, Clock::time_point deadline, std::size_t most_bytes,
                    std::string& text) {
  std::array<char, 512> part{};
  for (;;) {
    pollfd readable{.fd = pipe.get(), .events = POLLIN, .revents = 0};
    const int ready = uninterrupted([&] {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
      return left.count() > 0 ? ::poll(&readable, 1, static_cast<int>(left.count())) : 0;
    });
    if (ready <= 0) return false;
    const ssize_t count =
        uninterrupted([&] { return ::read(pipe.get(), part.data(), part.size()); });
    if (count <= 0) return true;
    text.append(part.data(), static_cast<std::size_t>(count));
    if (text.size() > most_bytes) return false;
  }
}

/// A child that is stuck in a driver outlives even SIGKILL, so a thread takes over a long wait.
int kill_and_reap(pid_t child) {
  int status = 0;
  const auto deadline = Clock::now() + std::chrono::seconds{1};
  // `waitpid` fails in a program that reaps all children itself, and then there is none to kill.
  while (::waitpid(child, &status, WNOHANG) == 0) {
    ::kill(child, SIGKILL);
    if (Clock::now() > deadline) {
      start_thread("headrace-reaper", [child] { ::waitpid(child, nullptr, 0); }).detach();
      break;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds{2});
  }
  return status;
}

}  // namespace

ChildResult supervise_child(const std::function<pid_t(const Descriptor&)>& start,
                            std::chrono::milliseconds time_limit, std::size_t most_bytes) {
  std::array<int, 2> ends{};
  require_started(::pipe2(ends.data(), O_CLOEXEC) == 0);
  const Descriptor from_child{ends[0]};
  const pid_t child = start(Descriptor{ends[1]});
  require_started(child > 0);
  ChildResult result;
  result.is_in_time =
      read_until_end(from_child, Clock::now() + time_limit, most_bytes, result.output);
  result.status = kill_and_reap(child);
  return result;
}

ChildResult run_program(std::vector<std::string> arguments, std::vector<std::string> variables,
                        std::chrono::milliseconds time_limit) {
  const std::vector<char*> argv = pointers_to(arguments);
  const std::vector<char*> envp = pointers_to(variables);
  const auto start = [&](const Descriptor& output) {
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
    for (const int standard : {STDIN_FILENO, STDERR_FILENO}) {
      ::posix_spawn_file_actions_addopen(&actions, standard, "/dev/null", O_RDWR, 0);
    }
    // The library's threads block signals, and the program must still end at Ctrl-C.
    sigset_t none;
    ::sigemptyset(&none);
    posix_spawnattr_t attributes;
    ::posix_spawnattr_init(&attributes);
    ::posix_spawnattr_setsigmask(&attributes, &none);
    ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    pid_t child = 0;
    const int error =
        ::posix_spawn(&child, argv[0], &actions, &attributes, argv.data(), envp.data());
    ::posix_spawnattr_destroy(&attributes);
    ::posix_spawn_file_actions_destroy(&actions);
    errno = error;
    return error == 0 ? child : -1;
  };
  return supervise_child(start, time_limit, mib);
}

std::optional<std::string> run_child(std::span<const std::byte> image,
                                     std::vector<std::string> arguments, const Descriptor& input,
                                     std::chrono::milliseconds time_limit) {
  const auto start = [&](const Descriptor& output) {
    return spawn(executable_in_memory(image), arguments, above_child_descriptors(input),
                 above_child_descriptors(output));
  };
  ChildResult result = supervise_child(start, time_limit);
  return result.is_in_time ? std::optional{std::move(result.output)} : std::nullopt;
}

}  // namespace headrace::base
