#include "verify/checksums.hpp"

#include <algorithm>
#include <span>
#include <tuple>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>

#include "base/text.hpp"
#include "bench/destination.hpp"

namespace headrace::verify {
namespace {

struct Subject {
  const TensorInfo* tensor;
  Result* result;
};

/// Loads the tensors back to back. If any is damaged, halves the batch until it is known which.
void check_batch(const Model& model, std::span<const Subject> batch, std::span<std::byte> memory) {
  std::vector<TensorRead> reads;
  std::span rest = memory;
  for (const Subject& subject : batch) {
    reads.push_back({subject.tensor->name, rest.first(subject.tensor->bytes)});
    rest = rest.subspan(subject.tensor->bytes);
  }
  try {
    model.load(reads);
  } catch (const Error& error) {
    // A compressed member that is damaged may fail before its checksum is reached.
    if (error.code() != ErrorCode::bad_checksum && error.code() != ErrorCode::bad_format) throw;
    if (batch.size() > 1) {
      check_batch(model, batch.first(batch.size() / 2), memory);
      return check_batch(model, batch.subspan(batch.size() / 2), memory);
    }
    const auto& [tensor, result] = batch.front();
    result->status = Status::failed;
    result->detail = fmt::format("{} (at offset {} of {})", error.details().cause, tensor->offset,
                                 base::quote(model.files()[tensor->file].native()));
  }
}

Result result_of_omission(const Model& model, const std::string& name) try {
  return {model.at(name).name};
} catch (const Error& error) {
  const bool is_lost = error.code() == ErrorCode::no_tensor;
  return {name, is_lost ? Status::failed : Status::skipped, error.details().cause};
}

}  // namespace

std::vector<Result> check_checksums(const Model& model, const ChecksumChecks& checks) {
  std::vector<Result> results;
  results.reserve(model.tensors().size());  // The subjects point into it.
  std::vector<Subject> subjects;
  std::uint64_t total = 0;
  std::uint64_t largest = 0;
  for (const TensorInfo& tensor : model.tensors()) {
    if (!tensor.has_checksum) {
      results.push_back({tensor.name, Status::skipped, "it has no stored checksum"});
      continue;
    }
    results.push_back({tensor.name, Status::passed, "it agrees with its stored checksum"});
    subjects.push_back({&tensor, &results.back()});
    total += tensor.bytes;
    largest = std::max(largest, tensor.bytes);
  }
  std::ranges::sort(subjects, {}, [](const Subject& subject) {
    return std::tie(subject.tensor->file, subject.tensor->offset);
  });

  Buffer memory = bench::allocate_within_means(
      std::max(largest, std::min(total, checks.batch_size)), checks.device);
  std::uint64_t done = 0;
  for (std::span rest{subjects}; !rest.empty();) {
    if (checks.announce) {
      checks.announce(fmt::format("{} of {}", base::format_size(done), base::format_size(total)));
    }
    std::size_t count = 0;
    std::uint64_t bytes = 0;
    while (count < rest.size() && bytes + rest[count].tensor->bytes <= memory.size()) {
      bytes += rest[count++].tensor->bytes;
    }
    check_batch(model, rest.first(count), memory);
    rest = rest.subspan(count);
    done += bytes;
  }
  for (const std::string& name : model.omitted())
    results.push_back(result_of_omission(model, name));
  return results;
}

Result check_model(const std::filesystem::path& path, const Engine& engine,
                   const ChecksumChecks& checks) try {
  const Model model{path, engine};
  const std::vector<Result> results = check_checksums(model, checks);
  std::string failures;
  for (const Result& result : results) {
    if (result.status != Status::failed) continue;
    failures.append(failures.empty() ? "" : "; ").append(result.detail);
  }
  if (!failures.empty()) return {path, Status::failed, failures};
  const auto passed = std::ranges::count(results, Status::passed, &Result::status);
  if (passed == 0) return {path, Status::skipped, "it has no stored checksums"};
  std::string detail =
      fmt::format("{} of {} tensors agree with stored checksums", passed, results.size());
  if (const auto warning = model.warning()) detail += ", but " + *warning;
  return {path, Status::passed, detail};
} catch (const Error& error) {
  // An error that names no file, such as a GPU's, says nothing of this model.
  if (error.details().path.empty()) throw;
  return {path, Status::failed, error.what()};
}

}  // namespace headrace::verify
