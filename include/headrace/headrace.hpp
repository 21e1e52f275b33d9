#pragma once

// The whole public interface.

#include <headrace/buffer.hpp>
#include <headrace/counters.hpp>
#include <headrace/device.hpp>
#include <headrace/engine.hpp>
#include <headrace/error.hpp>
#include <headrace/extent.hpp>
#include <headrace/file.hpp>
#include <headrace/memory.hpp>
#include <headrace/options.hpp>
#include <headrace/report.hpp>
#include <headrace/stream.hpp>
#include <headrace/transfer.hpp>
