#include "c/fixtures.hpp"

namespace headrace {
namespace {

TEST_F(CApi, ClosingGivesTheErrorOfAWriteThatWasNotWaitedFor) {
  headrace_file* written = nullptr;
  ASSERT_TRUE(is_ok(headrace_file_open(path.c_str(), HEADRACE_MODE_UPDATE, &written)));
  const IoFaults faults{Call::write, ENOSPC};
  ASSERT_TRUE(is_ok(headrace_file_write_async(written, "new", 3, 0, nullptr, transfer.out())));
  transfer.reset();
  EXPECT_TRUE(is_error(headrace_file_close(written), HEADRACE_ERROR_NO_SPACE, "write"));
}

TEST_F(CApi, AReplacementWithNoCommitMayBeDiscardedButNotClosed) {
  headrace_file* replacement = nullptr;
  ASSERT_TRUE(is_ok(headrace_file_open(path.c_str(), HEADRACE_MODE_REPLACE, &replacement)));
  EXPECT_TRUE(
      is_error(headrace_file_close(replacement), HEADRACE_ERROR_INVALID_ARGUMENT, "commit"));
  ASSERT_TRUE(is_ok(headrace_file_open(path.c_str(), HEADRACE_MODE_REPLACE, &replacement)));
  EXPECT_TRUE(is_ok(headrace_file_discard(replacement)));
  EXPECT_TRUE(same_bytes(contents_of(path), content));
}

}  // namespace
}  // namespace headrace
