#include "scratch.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "base/system_error.hpp"
#include "base/thread.hpp"

namespace headrace::cli {
namespace {

/// Like `remove_all`, but with system calls alone, so that a signal handler may call it.
void remove_tree(int parent, const char* name) {
  if (::unlinkat(parent, name, 0) == 0) return;
  // Other threads or a child process may still be adding files.
  for (int attempt = 0; attempt < 5; ++attempt) {
    if (::unlinkat(parent, name, AT_REMOVEDIR) == 0) return;
    const base::Descriptor folder{::openat(parent, name, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)};
    alignas(dirent64) std::array<char, 1024> entries{};
    // glibc wraps this call only from 2.30.
    for (ssize_t size = 0;
         (size = ::syscall(SYS_getdents64, folder.get(), entries.data(), entries.size())) > 0;) {
      for (const char* at = entries.data(); at < entries.data() + size;) {
        const auto* const entry = reinterpret_cast<const dirent64*>(at);
        const std::string_view inside = entry->d_name;
        if (inside != "." && inside != "..") remove_tree(folder.get(), entry->d_name);
        at += entry->d_reclen;
      }
    }
  }
}

}  // namespace

Cleanup::Cleanup(std::function<void()> action)
    : action_{std::move(action)}, older_{newest_cleanup.load()} {
  newest_cleanup = this;
  // SIGABRT and SIGSEGV are among these because cuFile is known to crash.
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGXFSZ, SIGABRT, SIGSEGV}) {
    struct sigaction handling{};
    if (::sigaction(signal, nullptr, &handling) != 0 || handling.sa_handler != SIG_DFL) continue;
    handling.sa_handler = run_all_and_die;
    ::sigaction(signal, &handling, nullptr);
  }
}

Cleanup::~Cleanup() {
  action_();
  std::atomic<Cleanup*>* link = &newest_cleanup;
  while (*link != this) link = &link->load()->older_;
  *link = older_.load();
}

void Cleanup::run_all_and_die(int signal) {
  for (const Cleanup* each = newest_cleanup; each != nullptr; each = each->older_) each->action_();
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

Scratch::Scratch(const std::filesystem::path& parent, Kind kind)
    : path_{parent / ".headrace-XXXXXX"} {
  const base::SignalsBlocked until_removal_is_arranged;
  base::Descriptor file{kind == Kind::folder ? -1 : ::mkostemp(path_.data(), O_CLOEXEC)};
  if (kind == Kind::folder ? ::mkdtemp(path_.data()) == nullptr : !file) {
    throw base::system_error(errno, "make a scratch file in", parent.native());
  }
  if (kind == Kind::nameless_file) {
    ::unlink(path_.c_str());
    nameless_ = std::move(file);
    path_ = nameless_.proc_path();
  } else {
    removal_.emplace([this] { remove_tree(AT_FDCWD, path_.c_str()); });
  }
}

}  // namespace headrace::cli
