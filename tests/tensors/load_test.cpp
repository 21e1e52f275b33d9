#include <bit>
#include <fstream>
#include <numeric>

#include <fmt/core.h>

#include "support/models.hpp"

namespace headrace::load_test {
namespace {

using Reads = std::vector<TensorRead>;
using Writes = std::vector<TensorWrite>;

std::vector<float> ramp(std::size_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

class Load : public TargetTest {
 protected:
  Model saved(const Writes& tensors, const char* name = "m.safetensors") {
    save(folder() / name, tensors, {}, engine());
    return Model{folder() / name, engine()};
  }

  void flip_byte(const Model& model, std::string_view name, std::uint64_t at) {
    std::fstream file{model.files()[0], std::ios::in | std::ios::out | std::ios::binary};
    const auto offset = static_cast<std::streamoff>(model.at(name).offset + at);
    const int byte = file.seekg(offset).get();
    file.seekp(offset).put(static_cast<char>(byte ^ 0x10));
  }

  /// Loads into an odd address between poisoned bytes, which must survive.
  static std::string fenced(const Model& model, TensorRead read, Report* report = nullptr) {
    const std::uint64_t size = bytes_of(model.at(read.name), read.slice, read.dtype);
    Buffer memory = poisoned(size + 2, target());
    read.memory = memory.span().subspan(1, size);
    const Report result = model.load({&read, 1});
    if (report != nullptr) *report = result;
    const Bytes bytes = download(memory);
    EXPECT_TRUE(bytes.front() == std::byte{poison} && bytes.back() == std::byte{poison});
    return as_text(part(bytes, 1, size));
  }
};

INSTANTIATE_TEST_SUITE_P(, Load, TargetTest::targets(), TargetTest::name);

TEST_P(Load, StridesTransposeALargeTensorIntoEverySecondColumn) {
  constexpr std::size_t rows = 1200;
  constexpr std::size_t columns = 700;
  const std::vector<float> values = ramp(rows * columns);
  const Model model =
      saved({{"w", DType::float32, {rows, columns}, std::as_bytes(std::span{values})}});
  Buffer memory = poisoned(2 * values.size() * sizeof(double), target());
  TensorRead read{.name = "w", .memory = memory, .dtype = DType::float64, .strides = {2, 2 * rows}};
  EXPECT_EQ(model.load({&read, 1}).verified_bytes, values.size() * sizeof(float));

  std::vector<double> expected(2 * values.size(), std::bit_cast<double>(0xeeeeeeeeeeeeeeeeULL));
  for (std::size_t i = 0; i < values.size(); ++i) {
    expected[2 * ((i % columns * rows) + (i / columns))] = values[i];
  }
  EXPECT_TRUE(as_text(download(memory)) == as_text(expected));

  const auto refuses = [&](ErrorCode code, const char* words, const Strides& strides) {
    read.strides = strides;
    return fails_with(code, words, [&] { model.load({&read, 1}); });
  };
  EXPECT_TRUE(refuses(ErrorCode::out_of_range, "too small", {2, 3 * rows}));
  EXPECT_TRUE(refuses(ErrorCode::invalid_argument, "overlap", {2, rows}));
  EXPECT_TRUE(refuses(ErrorCode::invalid_argument, "overlap", {0, 1}));
  EXPECT_TRUE(refuses(ErrorCode::invalid_argument, "1 strides for 2 axes", {1}));
  EXPECT_TRUE(refuses(ErrorCode::invalid_argument, "larger than any memory", {1, INT64_MIN}));
}

TEST_P(Load, ATiedNameGivesItsTensorUnlessTheTiesCannotBeRead) {
  const auto with_checkpoint = [&](const std::string& json) {
    const Writes writes{{"w", DType::uint8, {2}, std::as_bytes(std::span{"ab", 2})}};
    save(folder() / "m", writes, {.metadata = {{"headrace.checkpoint", json}}}, engine());
    return Model{folder() / "m", engine()};
  };
  const Model model = with_checkpoint(R"({"version":1,"ties":{"head":"w","w":"w","x":"lost"}})");
  ASSERT_EQ(model.ties().size(), 1U);
  EXPECT_EQ(&model.at("head"), &model.at("w"));
  EXPECT_EQ(loaded(model, "head", target()), "ab");
  EXPECT_FALSE(model.warning());
  for (const char* json : {R"({"version":4,"ties":{"head":"w"}})", R"({"ties":{"head":"w"})"}) {
    const Model later = with_checkpoint(json);
    EXPECT_EQ(later.find("head"), nullptr);
    EXPECT_NE(later.warning().value_or("").find("without any tied names"), std::string::npos);
  }
}

TEST_P(Load, AShardedModelOfEverySizeOfTensorIsOneCheckedTransfer) {
  const Bytes data = random_bytes(3 * mib);
  std::vector<std::string> names(6000);
  Writes writes;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::size_t size = i % 2000 == 0 ? (2 * mib) + i : i % 90;
    names[i] = std::to_string(i);
    writes.push_back({names[i], DType::uint8, {size}, part(data, i, size)});
  }
  save(folder() / "m", writes, {.max_shard_size = 3 * mib}, engine());
  int transfers = 0;
  const Model model{folder() / "m", Engine{{.threads = 3, .log = [&](auto) { ++transfers; }}}};
  ASSERT_EQ(model.files().size(), 3U);

  Buffer memory = poisoned(7 * mib, target());
  Bytes expected(memory.size(), std::byte{poison});
  Reads reads;
  std::size_t at = 0;
  for (const TensorWrite& write : writes) {
    reads.push_back({write.name, memory.span().subspan(at, write.memory.size())});
    put(write.memory, &expected[at]);
    at += write.memory.size() + (reads.size() % 3);
  }
  const Report report = model.load(reads);
  EXPECT_TRUE(same_bytes(download(memory), expected));
  EXPECT_GT(report.bytes, 6 * mib);
  EXPECT_EQ(report.verified_bytes, report.bytes);
  EXPECT_EQ(transfers, 1);
}

TEST_P(Load, NamesADamagedTensorWhereverTheDamageIsAndWhateverTheCast) {
  const Bytes data = random_bytes(mib + 12);
  const Writes writes{{"good", DType::float32, {3}, part(data, 0, 12)},
                      {"bad", DType::float32, {data.size() / 4}, data}};
  for (const char* name : {"m.safetensors", "m.npz"}) {
    for (const std::uint64_t at : {std::size_t{0}, 300 * kib, data.size() - 1}) {
      flip_byte(saved(writes, name), "bad", at);
      const Model model{folder() / name, engine()};
      for (const DType dtype : {DType::float32, DType::bfloat16}) {
        EXPECT_TRUE(fails_with(ErrorCode::bad_checksum, "the tensor 'bad' is damaged",
                               [&] { fenced(model, {.name = "bad", .dtype = dtype}); }));
      }
      EXPECT_EQ(loaded(model, "good", target()), as_text(part(data, 0, 12)));
      Buffer memory{data.size(), target()};
      EXPECT_EQ(model.load(Reads{{"bad", memory}}, {.verify = false}).verified_bytes, 0U);
    }
  }
}

TEST_P(Load, CastsNumbersThatStraddleChunks) {
  constexpr std::size_t count = 300'000;
  const auto values = ramp(count);
  std::string json = fmt::format(R"({{"w":{{"dtype":"F32","shape":[{}],"data_offsets":[0,{}]}}}})",
                                 count, 4 * count);
  for (std::size_t padding = 0; padding < 4; ++padding, json += ' ') {
    const Model model{folder().write("odd", safetensors_file(json, as_text(values))), engine()};
    EXPECT_TRUE(fenced(model, {.name = "w", .dtype = DType::float64}) ==
                as_text(std::vector<double>{values.begin(), values.end()}));
  }
}

TEST_P(Load, AnUnalignedPlainTensorIsRightBesideOneThatIsCast) {
  const auto values = ramp(300'001);
  std::string json = R"({"plain":{"dtype":"F32","shape":[300000],"data_offsets":[0,1200000]},)"
                     R"("cast":{"dtype":"F32","shape":[],"data_offsets":[1200000,1200004]}})";
  for (std::size_t padding = 0; padding < 4; ++padding, json += ' ') {
    const Model model{folder().write("odd", safetensors_file(json, as_text(values))), engine()};
    Buffer memory = poisoned(1'200'004, target());
    model.load(Reads{{"plain", memory}, {"cast", memory.span().last(4), {}, DType::int32}});
    EXPECT_TRUE(as_text(download(memory)) ==
                as_text(ramp(300'000)) + as_text(std::vector{300'000}));
  }
}

TEST_P(Load, CastsRoundOnceToTheNearestEven) {
  // The first lies just above a tie of float16, which a stop at float32 would turn into the tie.
  const std::vector<double> values{
      1 + 0x1p-11 + 0x1p-40, 1 + 0x1p-11, 1 + 0x3p-11, 32767.5, -0x1p-24, 0x1p-25};
  const Model model = saved({{"w", DType::float64, {6}, std::as_bytes(std::span{values})}});
  EXPECT_EQ(fenced(model, {.name = "w", .dtype = DType::float16}),
            as_text(std::vector<std::uint16_t>{0x3c01, 0x3c00, 0x3c02, 0x7800, 0x8001, 0}));
  EXPECT_EQ(fenced(model, {.name = "w", .dtype = DType::int16}),
            as_text(std::vector<std::int16_t>{1, 1, 1, 32767, 0, 0}));
}

TEST_P(Load, AValueThatOverflowsIsAnErrorUnlessTheCastIsUnsafe) {
  const std::vector<float> values{65519, 65520};
  const Model model = saved({{"w", DType::float32, {2}, std::as_bytes(std::span{values})}});
  Buffer memory{4, target()};
  const Reads reads{{"w", memory, {}, DType::float16}};
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, "'w' has a value that float16 cannot hold",
                         [&] { model.load(reads); }));
  model.load(reads, {.casting = Casting::unsafe});
  EXPECT_EQ(as_text(download(memory)), as_text(std::vector<std::uint16_t>{0x7bff, 0x7c00}));
}

TEST_P(Load, ThousandsOfTinyCastsFitTheSmallestStaging) {
  use_engine(Engine{{.threads = 1, .staging_limit = 14 * 128 * kib}});
  const auto values = ramp(3000);
  std::vector<std::string> names(values.size());
  Writes writes;
  Reads reads;
  Buffer memory = poisoned(8 * values.size(), target());
  for (std::size_t i = 0; i < values.size(); ++i) {
    names[i] = std::to_string(i);
    writes.push_back({names[i], DType::float32, {}, std::as_bytes(std::span{&values[i], 1})});
    reads.push_back({names[i], memory.span().subspan(8 * i, 8), {}, DType::float64});
  }
  EXPECT_EQ(saved(writes).load(reads).verified_bytes, 4 * values.size());
  EXPECT_TRUE(as_text(download(memory)) ==
              as_text(std::vector<double>{values.begin(), values.end()}));
}

TEST_P(Load, ASliceMovesOnlyItsBytesAndIsReportedAsUnchecked) {
  const auto values = ramp(std::size_t{4} * 300 * 200);
  const Model model =
      saved({{"w", DType::float32, {4, 300, 200}, std::as_bytes(std::span{values})}});
  const Slice slice{-2, NewAxis{}, Range{250, 9, -3}, Range{50, -100}};
  std::vector<float> expected;
  for (std::size_t row = 250; row > 9; row -= 3) {
    for (std::size_t column = 50; column < 100; ++column)
      expected.push_back(values[((600 + row) * 200) + column]);
  }
  Report report;
  EXPECT_EQ(shape_of(model.at("w"), slice), (Shape{1, 81, 50}));
  EXPECT_TRUE(fenced(model, {.name = "w", .slice = slice}, &report) == as_text(expected));
  EXPECT_EQ(report.bytes, 4 * expected.size());
  EXPECT_EQ(report.verified_bytes, 0U);
}

TEST_P(Load, FortranOrderAndBigEndianArriveAsCOrder) {
  constexpr std::uint32_t rows = 301;
  constexpr std::uint32_t columns = 499;
  std::vector<std::uint32_t> stored;
  for (std::uint32_t n = 0; n < rows * columns; ++n)
    stored.push_back(__builtin_bswap32((n % rows * columns) + (n / rows)));
  std::vector<std::uint32_t> expected(stored.size());
  std::iota(expected.begin(), expected.end(), 0);
  const auto file =
      npy_file("{'descr':'>u4','fortran_order':True,'shape':(301,499)}", as_text(stored));
  EXPECT_TRUE(fenced(Model{folder().write("x.npy", file), engine()}, {"x"}) == as_text(expected));
}

TEST_P(Load, PackedTypesAreSlicedOnlyAtWholeBytes) {
  const std::string data = "abcdef";
  const Model model = saved({{"w", DType::float4_e2m1fn, {2, 6}, std::as_bytes(std::span{data})}});
  EXPECT_EQ(fenced(model, {.name = "w", .slice = {Range{.step = -1}, Range{2}}}), "efbc");
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, "splits bytes",
                         [&] { fenced(model, {.name = "w", .slice = {0, Range{1, 3}}}); }));
}

TEST_P(Load, RefusesBeforeAnyByteMoves) {
  const Bytes data = random_bytes(16);
  const Model model = saved({{"model.w", DType::float32, {4}, data}});
  Buffer memory = poisoned(32, target());
  const auto refuses = [&](ErrorCode code, std::string_view words, const TensorRead& second) {
    return fails_with(code, words, [&] { model.load(Reads{{"model.w", memory}, second}); });
  };
  const auto rest = memory.span().subspan(16);
  EXPECT_TRUE(refuses(ErrorCode::no_tensor, "no tensor 'w'. It does have 'model.w'", {"w", rest}));
  EXPECT_TRUE(refuses(ErrorCode::out_of_range, "too small", {"model.w", rest, {}, DType::float64}));
  EXPECT_TRUE(refuses(ErrorCode::out_of_range, "index -5 is outside", {"model.w", rest, {-5}}));
  EXPECT_TRUE(refuses(ErrorCode::out_of_range, "too many indices", {"model.w", rest, {0, 0}}));
  EXPECT_TRUE(
      refuses(ErrorCode::invalid_argument, "step is 0", {"model.w", rest, {Range{.step = 0}}}));
  EXPECT_TRUE(refuses(ErrorCode::unsupported, "no cast", {"model.w", rest, {}, DType::complex64}));
  EXPECT_TRUE(
      refuses(ErrorCode::invalid_argument, "both fill", {"model.w", memory.span().subspan(8)}));
  EXPECT_TRUE(same_bytes(download(memory), Bytes(32, std::byte{poison})));
}

TEST_P(Load, AModelOutlivesASaveOverItButNoticesAnOverwrite) {
  const Bytes first = random_bytes(100, 1);
  const Bytes second = random_bytes(100, 2);
  const Model old = saved({{"w", DType::uint8, {100}, first}});
  const Model model = saved({{"w", DType::uint8, {100}, second}});
  EXPECT_EQ(loaded(old, "w", target()), as_text(first));
  std::ofstream{folder() / "m.safetensors"} << std::string(1000, 'x');
  EXPECT_TRUE(fails_with(ErrorCode::file_changed, "since its header was read",
                         [&] { loaded(model, "w", target()); }));
}

class LoadOnGpu : public GpuTest {
 protected:
  Model model() {
    save(folder() / "m", Writes{{"w", DType::int16, {data.size() / 2}, data}}, {}, engine());
    return Model{folder() / "m", engine()};
  }

  const Bytes data = random_bytes(5 * mib);
};

TEST_F(LoadOnGpu, FollowsTheStreamAndIsQueuedOnItUnlessThereIsWorkOnTheWay) {
  const Model stored = model();
  const Stream stream{gpu};
  Buffer memory{data.size(), gpu};
  const Reads reads{{"w", memory}};
  EXPECT_TRUE(has_note(stored.load(reads, {.stream = stream, .enqueue = true}), "checksums"));

  for (const bool enqueue : {false, true}) {
    Gate gate{stream};
    fill(memory, 0, stream);
    const Transfer transfer =
        stored.load_async(reads, {.stream = stream, .enqueue = enqueue, .verify = !enqueue});
    EXPECT_FALSE(transfer.done());
    gate.open();
    EXPECT_FALSE(has_note(transfer.wait(), "waited"));
    EXPECT_TRUE(same_bytes(download(memory), data));
  }
}

TEST_F(LoadOnGpu, AForcedRouteChecksTooOrSaysWhyItCannotCast) {
  const Model stored = model();
  Buffer memory{data.size(), gpu};
  for (const Route route : {Route::staged, Route::packed, Route::pinned}) {
    const Report report = stored.load(Reads{{"w", memory}}, {.route = route});
    EXPECT_TRUE(went_by(report, to_string(route)));
    EXPECT_EQ(report.verified_bytes, data.size());
  }
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, "converted on the way", [&] {
    stored.load(Reads{{"w", memory, {}, DType::int8}}, {.route = Route::pinned});
  }));
}

}  // namespace
}  // namespace headrace::load_test
