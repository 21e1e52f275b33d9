#pragma once

#include <span>

#include "storage/io_context.hpp"
#include "storage/local/open_file.hpp"
#include "storage/source.hpp"

// The ways to read a local file. Each fast way leaves whatever it could not do to a plain buffered
// read, which either finishes the job or names the true cause.
namespace headrace::storage {

[[nodiscard]] bool is_cached(const OpenFile& file, std::span<const Segment> segments);

void read(const OpenFile& file, std::span<const Segment> segments, ReadMode mode, IoContext& io);

}  // namespace headrace::storage
