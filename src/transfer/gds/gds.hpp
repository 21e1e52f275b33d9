#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <headrace/counters.hpp>

#include "transfer/gds/gate.hpp"
#include "transfer/plan/extents.hpp"
#include "transfer/request/request.hpp"
#include "transfer/run/worker_stream.hpp"

namespace headrace::transfer {

/// Moves the whole blocks of a task through cuFile, and gives the edges that are left. cuFile
/// would send those through host memory unannounced, and its writes of partial blocks can race. The
/// worker's stream and the arguments are free again when it returns.
[[nodiscard]] std::vector<Piece> move_by_cufile(const CuFilePath& path, const Request& request,
                                                std::span<const Piece> pieces,
                                                std::span<std::byte> arguments,
                                                WorkerStream& worker);

}  // namespace headrace::transfer
