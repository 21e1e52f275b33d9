#include <unordered_map>
#include <utility>

#include <fmt/core.h>

#include <headrace/engine.hpp>
#include <headrace/error.hpp>

#include "base/per_process.hpp"
#include "platform/limits.hpp"
#include "transfer/access.hpp"

namespace headrace {
namespace {

using detail::Access;
using transfer::Caller;

template <typename Memory>
Transfer start(const Engine& engine, std::span<const BasicExtent<Memory>> extents,
               const TransferOptions& options, Caller caller) {
  constexpr Direction direction = std::is_const_v<Memory> ? Direction::write : Direction::read;
  const auto asked_at = base::Clock::now();
  std::vector<std::shared_ptr<storage::Source>> sources;
  std::unordered_map<const File*, std::uint32_t> numbers;
  std::vector<transfer::Piece> pieces;
  pieces.reserve(extents.size());
  for (const auto& extent : extents) {
    if (extent.length == 0 || extent.count == 0) continue;
    if (extent.file == nullptr) {
      throw Error{{.code = ErrorCode::invalid_argument,
                   .operation = transfer::verb(direction),
                   .cause = fmt::format("extent {} names no file", &extent - extents.data())}};
    }
    const auto [entry, is_new] = numbers.try_emplace(extent.file, sources.size());
    if (is_new) sources.push_back(Access::source(*extent.file));
    pieces.push_back(
        {.offset = extent.offset,
         .memory = const_cast<std::byte*>(static_cast<const std::byte*>(extent.memory)),
         .length = extent.length,
         .count = extent.count,
         .file_stride = extent.file_stride,
         .memory_stride = extent.memory_stride,
         .source = entry->second});
  }
  transfer::Request request{direction, sources, Access::runtime(engine).ledger, asked_at};
  request.set_extents(std::move(pieces));
  return Access::start(engine, std::move(request), options, caller);
}

}  // namespace

Engine Access::make_engine(EngineOptions options, const platform::SystemFiles& system) {
  const transfer::Budget budget = transfer::divide_budget(options, platform::usable_cpus(system));
  options.threads = budget.threads;
  return Engine{std::make_shared<Engine::State>(
      transfer::EngineSettings{.options = std::move(options), .system = system, .budget = budget})};
}

Engine::Engine(EngineOptions options)
    : Engine{Access::make_engine(std::move(options), platform::SystemFiles{})} {}

Engine::Engine(std::shared_ptr<State> state) noexcept : state_{std::move(state)} {}

Report Engine::read(std::span<const Extent> extents, const TransferOptions& options) const {
  return start(*this, extents, options, Caller::waits).wait();
}

Report Engine::write(std::span<const ConstExtent> extents, const TransferOptions& options) const {
  return start(*this, extents, options, Caller::waits).wait();
}

Transfer Engine::read_async(std::span<const Extent> extents, const TransferOptions& options) const {
  return start(*this, extents, options, Caller::goes_on);
}

Transfer Engine::write_async(std::span<const ConstExtent> extents,
                             const TransferOptions& options) const {
  return start(*this, extents, options, Caller::goes_on);
}

const EngineOptions& Engine::options() const noexcept { return state_->settings.options; }

std::vector<Counters> Engine::counters() const {
  return Access::runtime(*this).counters.snapshot();
}

const Engine& default_engine() {
  // Never destroyed, since a static destructor must not call CUDA.
  static const auto* const engine = new base::Lazy<Engine>;
  return engine->get([] { return Engine{EngineOptions::from_environment()}; });
}

}  // namespace headrace
