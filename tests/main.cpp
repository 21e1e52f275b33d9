#include <cstdlib>

#include <gtest/gtest.h>

int main(int argc, char** argv) {
  // Streams share the GPU's hardware queues, eight by default. Tests that hold one stream while
  // others run need more.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
