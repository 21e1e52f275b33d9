#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <headrace/counters.hpp>

#include "transfer/gds/gate.hpp"
#include "transfer/plan/piece.hpp"
#include "transfer/request/request.hpp"
#include "transfer/run/lane.hpp"

namespace headrace::transfer {

/// Moves the whole blocks of a chunk through cuFile, and gives the edges that are left. cuFile
/// would send those through host memory unannounced, and its writes of partial blocks can race. The
/// lane's stream and the mailbox are free again when it returns.
[[nodiscard]] std::vector<Piece> move_by_cufile(const CuFilePath& path, const Request& request,
                                                std::span<const Piece> pieces,
                                                std::span<std::byte> mailbox, Lane& lane);

}  // namespace headrace::transfer
