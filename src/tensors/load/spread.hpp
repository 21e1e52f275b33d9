#pragma once

#include <memory>
#include <span>

#include <headrace/model.hpp>

#include "tensors/catalog/catalog.hpp"
#include "transfer/runtime.hpp"

namespace headrace::tensors {

/// Shares the reads out to one job for each device that is read to, and starts them as one
/// transfer.
[[nodiscard]] Transfer start_load(const std::shared_ptr<const Catalog>& catalog,
                                  std::span<const TensorRead> reads, const Engine& engine,
                                  const TransferOptions& options, transfer::Caller caller);

}  // namespace headrace::tensors
