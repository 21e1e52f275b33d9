#include <utility>

#include <headrace/array.hpp>

#include "arrays/array_reader.hpp"
#include "arrays/file_pattern.hpp"

namespace headrace {
namespace {

Transfer start_array_read(const arrays::SharedFiles& array, const arrays::Selection& selection,
                          const ArrayRead& into, const TransferOptions& options,
                          transfer::Caller caller) {
  const arrays::ArrayReader reader{array, {}, options.verify};
  return reader.start(selection, into, options, array->engine(), caller);
}

}  // namespace

const TensorInfo& StoredArray::info() const noexcept { return state_->info(); }

Report StoredArray::read(const Slice& slice, const ArrayRead& into,
                         const TransferOptions& options) const {
  const arrays::Selection selection = arrays::select(info(), slice);
  return start_array_read(state_, selection, into, options, transfer::Caller::waits).wait();
}

Transfer StoredArray::read_async(const Slice& slice, const ArrayRead& into,
                                 const TransferOptions& options) const {
  const arrays::Selection selection = arrays::select(info(), slice);
  return start_array_read(state_, selection, into, options, transfer::Caller::goes_on);
}

Report StoredArray::gather(std::span<const std::int64_t> rows, const ArrayRead& into,
                           const TransferOptions& options) const {
  const arrays::Selection selection = arrays::select(info(), rows);
  return start_array_read(state_, selection, into, options, transfer::Caller::waits).wait();
}

Transfer StoredArray::gather_async(std::span<const std::int64_t> rows, const ArrayRead& into,
                                   const TransferOptions& options) const {
  const arrays::Selection selection = arrays::select(info(), rows);
  return start_array_read(state_, selection, into, options, transfer::Caller::goes_on);
}

StoredArray open_array(std::span<const std::filesystem::path> paths, const ArrayOptions& options,
                       const Engine& engine) {
  return StoredArray{arrays::open_array_files(arrays::expand_patterns(paths), options, engine)};
}

StoredArray open_array(const std::filesystem::path& path, const ArrayOptions& options,
                       const Engine& engine) {
  return open_array(std::span{&path, 1}, options, engine);
}

}  // namespace headrace
