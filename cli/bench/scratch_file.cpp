#include "bench/scratch_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "base/system_error.hpp"

namespace headrace::bench {
namespace {

std::array<std::atomic<const char*>, ScratchFile::max_named> names_to_remove{};

void remove_names_and_die(int signal) {
  for (const auto& entry : names_to_remove) {
    if (const char* const name = entry.load()) ::unlink(name);
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void handle_deadly_signals() {
  // cuFile is known to abort.
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGXFSZ, SIGABRT, SIGSEGV}) {
    struct sigaction action{};
    if (::sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = remove_names_and_die;
    ::sigaction(signal, &action, nullptr);
  }
}

}  // namespace

ScratchFile::ScratchFile(const std::filesystem::path& folder, Naming naming) {
  if (naming == Naming::nameless) {
    descriptor_ = base::Descriptor{
        ::open(storage::ScratchName{folder}.path().c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW)};
    if (!descriptor_) throw base::system_error(errno, "open a scratch file in", folder.native());
    return;
  }
  handle_deadly_signals();
  const char* const name = name_.emplace(folder).path().c_str();
  for (auto& entry : names_to_remove) {
    if (const char* unused = nullptr; entry.compare_exchange_strong(unused, name)) {
      entry_ = &entry;
      return;
    }
  }
  throw base::system_error(EMFILE, "make a scratch file in", folder.native());
}

ScratchFile::~ScratchFile() {
  if (entry_ != nullptr) entry_->store(nullptr);
}

}  // namespace headrace::bench
