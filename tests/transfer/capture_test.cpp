#include "cuda/context.hpp"
#include "cuda/ordering.hpp"
#include "support/test.hpp"

namespace headrace::capture_test {
namespace {

/// Captures a graph on a stream of its own, in the global mode that PyTorch uses.
class Capture {
 public:
  Capture() {
    const cuda::ContextScope scope{gpu};
    const decltype(&cuStreamBeginCapture) begin =
        scope->library.optional("cuStreamBeginCapture_v2");
    EXPECT_EQ(begin(cuda::handle(stream_), CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
  }

  [[nodiscard]] StreamView stream() const { return stream_; }

  [[nodiscard]] CUresult end() const {
    const cuda::ContextScope scope{gpu};
    const decltype(&cuStreamEndCapture) finish = scope->library.optional("cuStreamEndCapture");
    CUgraph graph = nullptr;
    return finish(cuda::handle(stream_), &graph);
  }

 private:
  Stream stream_{gpu};
};

using GraphCapture = GpuTest;

TEST_F(GraphCapture, AndTransfersOnOtherStreamsBothSucceed) {
  const Bytes bytes = random_bytes((20 * mib) + 3);
  const File file = file_with(bytes, Mode::update);
  const Stream other{gpu};
  Buffer early = poisoned(bytes.size(), gpu);
  Gate gate{other};
  const Transfer in_flight = file.read_async(early, 0, {.stream = other});

  const Capture capture;
  gate.open();
  in_flight.wait();
  for (const Route route : {Route::staged, Route::pinned}) {
    Buffer memory = poisoned(bytes.size(), gpu);
    EXPECT_EQ(file.read(memory, 0, {.route = route, .checksum = true}).crc32c,
              reference_crc(bytes));
    EXPECT_EQ(file.write(memory).bytes, bytes.size());
  }
  EXPECT_EQ(capture.end(), CUDA_SUCCESS);
  EXPECT_TRUE(same_bytes(download(early), bytes));
  EXPECT_TRUE(same_bytes(contents_of(file.path()), bytes));
}

TEST_F(GraphCapture, SurvivesTheRefusalOfATransferOnItsStream) {
  const File file = file_with(random_bytes(100));
  Buffer memory{100, gpu};
  const Capture capture;
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "capturing a graph",
                         [&] { file.read(memory, 0, {.stream = capture.stream()}); }));
  EXPECT_EQ(capture.end(), CUDA_SUCCESS);
}

TEST_F(GraphCapture, FindsTheThreadInItsOwnModeAfterACall) {
  const Buffer memory{1, gpu};
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  ASSERT_EQ(cuda::driver().exchange_capture_mode(&mode), CUDA_SUCCESS);
  EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

}  // namespace
}  // namespace headrace::capture_test
