#include "cluster/world.hpp"

namespace headrace {
namespace {

class LostSaveOnRanks : public RanksTest {};

INSTANTIATE_TEST_SUITE_P(, LostSaveOnRanks, TargetTest::targets(), TargetTest::name);

TEST_P(LostSaveOnRanks, IsThrownOnAllRanksByTheNextSaveWhichStillWorks) {
  const Buffer memory = upload(random_bytes(100), target());
  const std::vector<TensorWrite> writes{{"w", DType::uint8, {100}, memory}};
  if (is_last()) {
    EXPECT_TRUE(save_async(folder() / "missing/m.npz", writes, {}, engine()).wait_for(60s));
    free_snapshot_memory();
  }
  const auto save_all = [&] { save(world(), shared("model"), writes, {}, {}, engine()); };
  EXPECT_EQ(common_outcome(save_all), ErrorCode::not_found);
  EXPECT_EQ(Model(shared("model"), engine()).at("w").bytes, 100);
  EXPECT_EQ(common_outcome(save_all), std::nullopt);
}

}  // namespace
}  // namespace headrace
