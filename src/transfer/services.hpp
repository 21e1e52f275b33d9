#pragma once

#include <utility>

#include <headrace/options.hpp>

#include "cuda/copier.hpp"
#include "platform/system_files.hpp"
#include "transfer/budget.hpp"
#include "transfer/counters/table.hpp"
#include "transfer/gds/gate.hpp"
#include "transfer/job/notifier.hpp"
#include "transfer/request/source_set.hpp"

namespace headrace::transfer {

/// An engine's settings, fixed when it is made.
struct Settings {
  EngineOptions options;
  platform::SystemFiles system;
  Budget budget;
};

/// What all the transfers of one engine share.
struct Services {
  explicit Services(Settings fixed)
      : settings{std::move(fixed)},
        gds{settings.system},
        copiers{settings.budget.chunk_size, settings.options.allocator} {}

  const Settings settings;
  CounterTable counters;
  WriteLedger ledger;
  GdsGate gds;
  cuda::CopierPool copiers;
  Notifier notifier;
};

}  // namespace headrace::transfer
