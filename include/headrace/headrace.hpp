#pragma once

// The whole public interface of one process. <headrace/ranks.hpp> has that of several.

#include <headrace/argument.hpp>
#include <headrace/array.hpp>
#include <headrace/batches.hpp>
#include <headrace/buffer.hpp>
#include <headrace/chunks.hpp>
#include <headrace/counters.hpp>
#include <headrace/credentials.hpp>
#include <headrace/device.hpp>
#include <headrace/dtype.hpp>
#include <headrace/engine.hpp>
#include <headrace/error.hpp>
#include <headrace/extent.hpp>
#include <headrace/file.hpp>
#include <headrace/kernel.hpp>
#include <headrace/matmul.hpp>
#include <headrace/memory.hpp>
#include <headrace/model.hpp>
#include <headrace/module.hpp>
#include <headrace/options.hpp>
#include <headrace/report.hpp>
#include <headrace/save.hpp>
#include <headrace/stream.hpp>
#include <headrace/tensor.hpp>
#include <headrace/timeit.hpp>
#include <headrace/transfer.hpp>
#include <headrace/writer.hpp>
