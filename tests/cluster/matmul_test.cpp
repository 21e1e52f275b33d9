#include <random>

#include <fmt/core.h>

#include "cluster/division.hpp"
#include "cluster/world.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

/// Small whole numbers, so that every order of summing gives the same.
struct Factor {
  Factor(std::uint64_t row_count, std::uint64_t column_count)
      : rows{row_count}, columns{column_count}, values(rows * columns) {
    std::minstd_rand random{rows + (7 * columns)};
    for (float& value : values) value = static_cast<float>(random() % 7) - 3;
  }

  [[nodiscard]] std::string as_npy(bool is_fortran_order = false, bool is_vector = false) const {
    std::vector<float> stored = values;
    for (std::size_t i = 0; is_fortran_order && i < values.size(); ++i) {
      stored[(i % columns * rows) + (i / columns)] = values[i];
    }
    return npy_file(fmt::format("{{'descr':'<f4','fortran_order':{},'shape':({})}}\n",
                                is_fortran_order ? "True" : "False",
                                is_vector ? fmt::format("{},", values.size())
                                          : fmt::format("{},{}", rows, columns)),
                    as_text(stored));
  }

  std::uint64_t rows;
  std::uint64_t columns;
  std::vector<float> values;
};

std::vector<float> product_of(const Factor& a, const Factor& b) {
  std::vector<float> sums(a.rows * b.columns);
  for (std::size_t i = 0; i < a.values.size(); ++i) {
    for (std::size_t j = 0; j < b.columns; ++j) {
      sums[(i / a.columns * b.columns) + j] +=
          a.values[i] * b.values[(i % a.columns * b.columns) + j];
    }
  }
  return sums;
}

class MatmulOnRanks : public RanksTest {
 protected:
  void write_inputs(std::string_view a, std::string_view b) const {
    barrier();
    std::ignore = write_shared("a.npy", a);
    std::ignore = write_shared("b.npy", b);
  }

  // NOLINTNEXTLINE(modernize-use-nodiscard)
  MatmulReport multiply(Ranks& ranks = world(),
                        MatmulOptions options = {.memory_limit = mib}) const {
    options.device = target();
    return matmul(ranks, shared("a.npy"), shared("b.npy"), shared("c.npy"), options, engine());
  }

  void expect_result(const std::vector<float>& expected, const Shape& shape) const {
    const Model model{shared("c.npy"), engine()};
    EXPECT_EQ(model.tensors().front().shape, shape);
    std::vector<float> found(model.tensors().front().bytes / sizeof(float));
    model.load(std::vector<TensorRead>{
        {model.tensors().front().name, std::as_writable_bytes(std::span{found})}});
    EXPECT_TRUE(found == expected);
  }
};

INSTANTIATE_TEST_SUITE_P(Targets, MatmulOnRanks, TargetTest::targets(), TargetTest::name);

TEST_P(MatmulOnRanks, GivesTheProductInBandsAndPanelsOfEitherOrder) {
  const Factor a{110, 40};
  const Factor b{40, 900};
  for (const int orders : {0, 1, 2, 3}) {
    write_inputs(a.as_npy(orders % 2 == 1), b.as_npy(orders / 2 == 1));
    const MatmulReport report = multiply();
    expect_result(product_of(a, b), {110, 900});
    EXPECT_EQ(sum_over_ranks(report.operations), 2U * 110 * 40 * 900);
    EXPECT_EQ(sum_over_ranks(report.written_bytes), 4U * 110 * 900);
    EXPECT_EQ(report.read_bytes + report.written_bytes, report.bytes);
    EXPECT_LE(report.memory_bytes, mib);
    EXPECT_EQ(report.target, target());
  }
}

TEST_P(MatmulOnRanks, TakesVectorsEmptyMatricesAndFewerRowsThanRanks) {
  for (const Shape& sizes : std::vector<Shape>{{2, 5, 3},
                                               {1, 1, 1},
                                               {7, 1, 4},
                                               {5, 9, 1},
                                               {1, 9, 5},
                                               {0, 3, 2},
                                               {3, 0, 2},
                                               {3, 2, 0}}) {
    const Factor a{sizes[0], sizes[1]};
    const Factor b{sizes[1], sizes[2]};
    write_inputs(a.as_npy(true), b.as_npy(true));
    multiply();
    expect_result(product_of(a, b), {a.rows, b.columns});
    if (a.rows != 1 && b.columns != 1) continue;
    write_inputs(a.as_npy(false, a.rows == 1), b.as_npy(false, b.columns == 1));
    multiply();
    expect_result(product_of(a, b), a.rows == b.columns ? Shape{} : Shape{a.rows * b.columns});
  }
}

TEST_P(MatmulOnRanks, ReadsEachInputOnceIfARanksRowsFit) {
  const Factor a{30, 40};
  const Factor b{40, 1100};
  write_inputs(a.as_npy(), b.as_npy());
  MatmulReport report = multiply(world(), {});
  expect_result(product_of(a, b), {30, 1100});
  EXPECT_EQ(sum_over_ranks(report.read_bytes - report.routes["ranks"]),
            4 * (a.values.size() + b.values.size()));
}

TEST_P(MatmulOnRanks, APanelIsSharedDuringTheArithmeticOnTheOneBefore) {
  if (target().is_host() || fake_driver() == nullptr || world().size() == 1) {
    GTEST_SKIP() << "it needs two ranks, and the fake GPU to watch";
  }
  write_inputs(Factor{30, 40}.as_npy(), Factor{40, 1100}.as_npy());
  const auto sent = [] { return fake_driver()->calls("byte to a GPU"); };
  const long before = sent();
  int panels = 0;
  // The first panel's 512 columns must reach the GPU while the sharing of the second is held up...
  Detour slow{Device::host(), [&] {
                if (++panels != 2) return;
                EXPECT_TRUE(eventually([&] { return sent() - before >= 4L * 40 * 512; }));
              }};
  // ...and only then may the caller's thread wait for that arithmetic.
  multiply(slow, {.on_progress = [&](double) { EXPECT_GE(panels, 2); }});
  EXPECT_EQ(panels, 3);
}

TEST_P(MatmulOnRanks, AFailureOnOneRankFailsAllAndLeavesThePreviousResult) {
  const Factor a{110, 40};
  const Factor b{40, 900};
  write_inputs(a.as_npy(), b.as_npy());
  const fs::path out = write_shared("c.npy", a.as_npy());
  for (const Call call : {Call::write, Call::sync}) {
    std::optional<IoFaults> faults;
    if (is_last()) faults.emplace(call, EIO);
    EXPECT_EQ(common_outcome([&] { multiply(); }), ErrorCode::io);
  }
  const auto stop = [](double share) {
    if (is_last() && share > 0) throw Error{{.code = ErrorCode::cancelled}};
  };
  EXPECT_EQ(common_outcome([&] { multiply(world(), {.on_progress = stop}); }),
            ErrorCode::cancelled);
  EXPECT_EQ(as_text(contents_of(out)), a.as_npy());
  EXPECT_EQ(folder().names().size(), is_first() ? 3U : 0U);
}

TEST_P(MatmulOnRanks, TheRanksCheckStoredChecksumsTogether) {
  const Factor a{110, 40};
  const Factor b{40, 900};
  const auto saved = [&](const Factor& factor) {
    const fs::path path = folder() / "saved.safetensors";
    save(path,
         std::vector<TensorWrite>{{"w",
                                   DType::float32,
                                   {factor.rows, factor.columns},
                                   std::as_bytes(std::span{factor.values})}},
         {}, engine());
    return as_text(contents_of(path));
  };
  const std::array files{saved(a), saved(b)};
  write_inputs(files[0], files[1]);
  EXPECT_EQ(multiply().verified_bytes, 4 * (a.values.size() + b.values.size()));
  for (std::size_t input = 0; input < files.size(); ++input) {
    std::array damaged = files;
    damaged[input].back() ^= 1;
    write_inputs(damaged[0], damaged[1]);
    EXPECT_EQ(common_outcome([&] { multiply(); }), ErrorCode::bad_checksum);
    expect_result(product_of(a, b), {a.rows, b.columns});
  }
}

TEST_P(MatmulOnRanks, AFileOfAnotherKindIsNotReplaced) {
  write_inputs(Factor{6, 4}.as_npy(), Factor{4, 4}.as_npy());
  const fs::path out = write_shared("c.npy", "notes");
  EXPECT_EQ(common_outcome([&] { multiply(); }), ErrorCode::invalid_argument);
  EXPECT_EQ(as_text(contents_of(out)), "notes");
}

TEST_P(MatmulOnRanks, WhatCannotWorkIsRefusedOnAll) {
  write_inputs(Factor{6, 4}.as_npy(), Factor{4, 4}.as_npy());
  const auto refused = [&](std::string_view words, const fs::path& a, const fs::path& out) {
    return fails_with(ErrorCode::invalid_argument, words,
                      [&] { matmul(world(), a, shared("b.npy"), out, {}, engine()); });
  };
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "Allow at least",
                         [&] { multiply(world(), {.memory_limit = is_last() ? kib : gib}); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "on one device",
                         [&] { multiply(world(), {.devices = {target()}}); }));
  EXPECT_TRUE(refused("also an input", shared("a.npy"), shared("a.npy")));
  EXPECT_TRUE(refused("no name for a .npy", shared("a.npy"), shared("c.npz")));
  if (world().size() == 1) return;
  EXPECT_TRUE(refused("other inputs", shared(is_last() ? "b.npy" : "a.npy"), shared("c.npy")));
  Factor other{6, 4};
  other.values.back() += 1;
  const fs::path alike = write_shared("alike.npy", other.as_npy());
  EXPECT_TRUE(refused("other inputs", is_last() ? alike : shared("a.npy"), shared("c.npy")));
  EXPECT_TRUE(refused("that rank 0 sees", shared("a.npy"), folder() / "c.npy"));
}

TEST(CutProduct, KeepsWithinTheLimitAndKeepsPanelsWide) {
  for (const Shape& shape : std::vector<Shape>{
           {1'000'000, 4096, 64}, {50'000, 50'000, 50'000}, {9, 1, 5'000'000}, {1, 1'000'000, 3}}) {
    const cluster::ProductSizes sizes{shape[0], shape[1], shape[2], 4, 4, 4};
    for (const std::uint64_t limit : {cluster::least_memory(sizes), 4 * gib}) {
      const auto [rows, columns] = cluster::cut_product(sizes, limit);
      EXPECT_GT(rows * columns, 0U);
      EXPECT_LE(4 * rows * sizes.depth, limit / 2);
      EXPECT_LE(4 * columns * std::max(rows, sizes.depth), limit / 16);
      EXPECT_TRUE(limit < 4 * gib || columns >= std::min<std::uint64_t>(512, sizes.columns));
    }
  }
}

}  // namespace
}  // namespace headrace
