#include <fcntl.h>

#include <exception>
#include <utility>

#include <headrace/file.hpp>

#include "storage/local/path.hpp"
#include "transfer/access.hpp"

namespace headrace {
namespace {

using detail::Access;
using transfer::Caller;
using Offsets = std::span<const std::uint64_t>;

std::shared_ptr<storage::Source> open_source(const std::filesystem::path& path, Mode mode) {
  if (mode == Mode::read) return storage::open_for_reading(path);
  if (mode == Mode::replace) {
    return std::make_shared<storage::LocalFile>(path, std::make_unique<storage::Replacement>(path));
  }
  const int flags = mode == Mode::write ? O_RDWR | O_CREAT | O_TRUNC : O_RDWR;
  return std::make_shared<storage::LocalFile>(path, flags);
}

/// Starts a transfer of `where`: one offset, or offsets and their lengths. Const memory is written.
template <typename Byte, typename... Where>
Transfer start(const File& file, std::span<Byte> memory, const TransferOptions& options,
               Caller caller, const Where&... where) {
  const Engine& engine = Access::engine(file);
  transfer::Request request{std::is_const_v<Byte> ? Direction::write : Direction::read,
                            {&Access::source(file), 1},
                            Access::runtime(engine).ledger};
  const std::span bytes{const_cast<std::byte*>(memory.data()), memory.size()};
  if constexpr (sizeof...(where) == 1) {
    request.set_range(bytes, where...);
  } else {
    request.set_ranges(bytes, where...);
  }
  return Access::start(engine, std::move(request), options, caller);
}

}  // namespace

File::File(const std::filesystem::path& path, Mode mode, const Engine& engine) {
  const std::filesystem::path resolved =
      mode == Mode::read ? storage::without_file_scheme(path) : storage::local_path(path);
  state_ = std::make_unique<State>(State{resolved, engine, open_source(resolved, mode)});
}

File::File(File&& other) noexcept = default;
File& File::operator=(File&& other) noexcept = default;
File::~File() = default;

const std::filesystem::path& File::path() const noexcept { return state_->path; }

std::uint64_t File::size() const { return state_->source->version().size; }

std::optional<std::string> File::warning() const { return state_->source->warning(); }

Report File::read(std::span<std::byte> memory, std::uint64_t offset,
                  const TransferOptions& options) const {
  return start(*this, memory, options, Caller::waits, offset).wait();
}

Transfer File::read_async(std::span<std::byte> memory, std::uint64_t offset,
                          const TransferOptions& options) const {
  return start(*this, memory, options, Caller::goes_on, offset);
}

Report File::write(std::span<const std::byte> memory, std::uint64_t offset,
                   const TransferOptions& options) const {
  return start(*this, memory, options, Caller::waits, offset).wait();
}

Transfer File::write_async(std::span<const std::byte> memory, std::uint64_t offset,
                           const TransferOptions& options) const {
  return start(*this, memory, options, Caller::goes_on, offset);
}

Report File::gather(std::span<std::byte> memory, Offsets offsets, Lengths lengths,
                    const TransferOptions& options) const {
  return start(*this, memory, options, Caller::waits, offsets, lengths).wait();
}

Transfer File::gather_async(std::span<std::byte> memory, Offsets offsets, Lengths lengths,
                            const TransferOptions& options) const {
  return start(*this, memory, options, Caller::goes_on, offsets, lengths);
}

Report File::scatter(std::span<const std::byte> memory, Offsets offsets, Lengths lengths,
                     const TransferOptions& options) const {
  return start(*this, memory, options, Caller::waits, offsets, lengths).wait();
}

Transfer File::scatter_async(std::span<const std::byte> memory, Offsets offsets, Lengths lengths,
                             const TransferOptions& options) const {
  return start(*this, memory, options, Caller::goes_on, offsets, lengths);
}

void File::commit() const {
  if (state_->source->local() == nullptr) std::ignore = storage::local_path(path());  // Throws.
  state_->source->local()->commit();
}

void File::close() {
  const storage::LocalFile* const local = state_ ? state_->source->local() : nullptr;
  // Another exception is on its way, and a second one would end the program.
  if (local == nullptr || std::uncaught_exceptions() > 0) return discard();
  const std::unique_ptr<State> closing = local->awaits_commit() ? nullptr : std::move(state_);
  local->prepare_to_close();
}

void File::discard() noexcept { state_.reset(); }

}  // namespace headrace
