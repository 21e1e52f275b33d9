#include "support/test.hpp"
#include "verify/models.hpp"
#include "verify/routes.hpp"

namespace headrace::cli {
namespace {

using verify::Result;
using verify::Status;

/// Three rows of 10 bytes: in the file at 5000, 5020 and 5040; in memory at 4100, 4130 and 4160.
verify::TransferPlan three_rows() {
  return {.cases = {{.length = 10, .count = 3, .file = {5000, 20}, .memory = {4100, 30}}},
          .file_size = 5050,
          .memory_size = 9000};
}

TEST(TransferPlan, AWrongByteIsLocatedOnBothSides) {
  const verify::Images images = make_images(three_rows(), Direction::read, 1);
  EXPECT_TRUE(same_bytes(part(images.after, 4160, 10), part(images.source, 5040, 10)));
  EXPECT_FALSE(find_mismatch(three_rows(), Direction::read, images, images.after));

  Bytes found = images.after;
  found[4134] ^= std::byte{4};
  found[4169] ^= std::byte{4};
  const auto [byte, description] =
      find_mismatch(three_rows(), Direction::read, images, found).value();
  EXPECT_EQ(byte.file_offset, 5024);
  EXPECT_EQ(byte.memory_offset, 4134);
  EXPECT_EQ(std::byte{byte.expected}, images.source[5024]);
  EXPECT_EQ(byte.found, byte.expected ^ 4);
  EXPECT_EQ(byte.count, 2);
}

TEST(TransferPlan, AByteBetweenRowsMustStay) {
  const verify::Images images = make_images(three_rows(), Direction::write, 1);
  Bytes found = images.after;
  found[5010] ^= std::byte{1};
  const auto [byte, description] =
      find_mismatch(three_rows(), Direction::write, images, found).value();
  EXPECT_EQ(byte.file_offset, 5010);
  EXPECT_EQ(byte.memory_offset, std::nullopt);
  EXPECT_NE(description.find("overwritten"), description.npos);
}

TEST(TransferPlan, NoByteIsRightWithoutBeingMoved) {
  const verify::TransferPlan plan = verify::edge_case_plan(100'000, true);
  std::uint64_t moved = 0;
  for (const verify::PlannedTransfer& each : plan.cases) moved += each.length * each.count;
  for (const Direction direction : {Direction::read, Direction::write}) {
    const verify::Images images = make_images(plan, direction, 1);
    EXPECT_EQ(find_mismatch(plan, direction, images, images.before).value().byte.count, moved);
  }
}

TEST(TransferPlan, TheBytesOfAnotherRunDoNotPass) {
  const auto draw = [] { return make_images(three_rows(), Direction::read, fresh_seed()); };
  const verify::Images ours = draw();
  Bytes found = ours.after;
  put(part(draw().source, 5000, 10), &found[4100]);
  EXPECT_TRUE(find_mismatch(three_rows(), Direction::read, ours, found));
}

TEST_F(FakeGpuTest, VerifyBlamesOnlyTheRouteThatFails) {
  fake_driver()->fail("cuMemHostRegister", 0, CUDA_ERROR_INVALID_VALUE);
  const auto results = verify::check_routes(folder().path(), gpu, 4096,
                                            Engine{{.threads = 2, .cache = Cache::keep}});
  ASSERT_EQ(results.size(), 11);
  for (const Result& result : results) {
    EXPECT_EQ(result.status, result.name.starts_with("pinned") ? Status::failed : Status::passed)
        << result.name << ": " << result.detail;
  }
  EXPECT_TRUE(folder().names().empty());
}

class StoredChecksums : public TargetTest {};
INSTANTIATE_TEST_SUITE_P(On, StoredChecksums, TargetTest::targets(), TargetTest::name);

TEST_P(StoredChecksums, NameEveryDamagedTensorOfEveryBatch) {
  const Bytes bytes = random_bytes(5000);
  std::vector<TensorWrite> tensors;
  for (const char* name : {"a", "b", "c", "d", "e", "f", "g"}) {
    const std::size_t size = tensors.size() == 3 ? 5000 : tensors.size() * 100;
    tensors.push_back({name, DType::uint8, {size}, part(bytes, 0, size)});
  }
  const auto path = folder() / "model.safetensors";
  save(path, tensors, {}, engine());
  for (const char* name : {"b", "c", "g"}) {
    const std::uint64_t offset = Model{path, engine()}.at(name).offset;
    File{path, Mode::update, engine()}.write(std::array{~bytes[50]}, offset + 50);
  }

  std::string passed;
  std::string failed;
  for (const Result& result :
       verify::check_checksums(Model{path, engine()}, target(), "model", 1000)) {
    (result.status == Status::passed ? passed : failed) += result.name;
  }
  EXPECT_EQ(passed, "adef");
  EXPECT_EQ(failed, "bcg");
}

}  // namespace
}  // namespace headrace::cli
