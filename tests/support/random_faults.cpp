#include "support/random_faults.hpp"

#include <cstdlib>
#include <string>

#include "base/text.hpp"

namespace support {
namespace {

std::optional<std::uint64_t> number_from(const char* variable) {
  const char* const text = std::getenv(variable);
  return text == nullptr ? std::nullopt : headrace::base::parse_integer<std::uint64_t>(text);
}

void fail_a_driver_call(Dice& dice) {
  const auto successes = static_cast<long>(dice.size(64) - 1);
  if (dice.one_in(3)) {
    const char* const function =
        dice.among({"cuMemAlloc", "cuMemAllocAsync", "cuMemHostAlloc", "cuMemHostRegister",
                    "cuEventCreate", "cuStreamCreate"});
    const auto fail = dice.one_in(2) ? fake_driver()->fail : fake_driver()->fail_once;
    return fail(function, successes % 8, CUDA_ERROR_OUT_OF_MEMORY);
  }
  fake_driver()->fail_once(dice.among({"cuMemcpyAsync", "cuEventRecord", "cuEventQuery",
                                       "cuLaunchKernel", "cuStreamWaitEvent", "cuStreamQuery"}),
                           successes, CUDA_ERROR_UNKNOWN);
}

}  // namespace

RandomFaults::RandomFaults(Dice& dice)
    : fails_storage_{dice.one_in(3)},
      fails_driver_{dice.one_in(2) && fake_driver() != nullptr},
      weather_{dice.below(UINT32_MAX), fails_storage_, 16} {
  if (fails_driver_) fail_a_driver_call(dice);
}

RandomFaults::~RandomFaults() {
  if (fails_driver_) fake_driver()->heal();
}

bool Tally::attempt(const RandomFaults& faults, bool is_cancelled,
                    const std::function<void()>& work) {
  using headrace::ErrorCode;
  try {
    work();
    ++successes;
    return true;
  } catch (const headrace::Error& error) {
    // No fault damages a file, so none may be reported as damage.
    const bool blames_file = error.code() == ErrorCode::bad_checksum ||
                             error.code() == ErrorCode::bad_format ||
                             error.code() == ErrorCode::file_changed;
    EXPECT_TRUE(error.code() == ErrorCode::cancelled ? is_cancelled
                                                     : faults.may_cause_errors() && !blames_file)
        << error.what();
    ++failures;
    return false;
  }
}

void for_each_seed(std::uint64_t usual_count,
                   const std::function<void(std::uint64_t, Tally&)>& trial) {
  const auto only = number_from("HEADRACE_SEED");
  const std::uint64_t factor = number_from("HEADRACE_STRESS") == 1U ? 25 : 1;
  const std::uint64_t count =
      only ? 1 : number_from("HEADRACE_SEEDS").value_or(factor * usual_count);
  Tally tally;
  for (std::uint64_t seed = only.value_or(0), end = seed + count;
       seed < end && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("HEADRACE_SEED=" + std::to_string(seed));
    if (fake_driver() != nullptr) fake_driver()->reseed(seed);
    trial(seed, tally);
  }
  EXPECT_GT(tally.successes, 0);
  EXPECT_TRUE(count < 5 || tally.failures > 0) << "the faults had no effect";
}

}  // namespace support
