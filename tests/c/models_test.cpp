#include "c/fixtures.hpp"

namespace headrace {
namespace {

TEST_P(CApiOn, ALoadSlicesAndCasts) {
  const std::array slice{headrace_range{INT64_MAX, INT64_MIN, -2}, headrace_range{1, INT64_MAX, 0}};
  Buffer bias = poisoned(4, GetParam());
  Buffer column = poisoned(16, GetParam());
  const std::array<headrace_tensor_read, 2> reads{
      {{sizeof reads[0], "bias", bias.data(), 4, nullptr, nullptr, 0},
       {sizeof reads[0], "w", column.data(), 16, "float64", slice.data(), 2}}};
  std::uint64_t bytes = 0;
  ASSERT_TRUE(is_ok(headrace_model_bytes_of(model, &reads[1], &bytes)));
  EXPECT_EQ(bytes, 16);
  ASSERT_TRUE(is_ok(headrace_model_load(model, reads.data(), 1, nullptr, report.out())));
  ASSERT_TRUE(is_ok(headrace_model_load_async(model, &reads[1], 1, nullptr, transfer.out())));
  model.reset();
  ASSERT_TRUE(is_ok(headrace_transfer_wait(transfer, nullptr)));
  EXPECT_EQ(as_text(download(bias)), as_text(std::vector{7}));
  EXPECT_EQ(as_text(download(column)), as_text(std::vector<double>{6, 2}));
}

TEST_F(CApi, ACastOverflowsOnlyWithItsFlag) {
  const std::string file_of_300 = safetensors_file(
      R"({"n":{"dtype":"I32","shape":[],"data_offsets":[0,4]}})", as_text(std::vector{300}));
  model.reset();
  ASSERT_TRUE(is_ok(headrace_model_open(folder.write("n", file_of_300).c_str(), model.out())));
  std::uint8_t value = 0;
  const headrace_tensor_read read{sizeof read, "n", &value, 1, "uint8", nullptr, 0};
  auto options = defaults<headrace_transfer_options>();
  EXPECT_TRUE(is_error(headrace_model_load(model, &read, 1, &options, nullptr),
                       HEADRACE_ERROR_UNSUPPORTED, "'n'"));
  options.flags = HEADRACE_TRANSFER_UNSAFE_CASTING;
  ASSERT_TRUE(is_ok(headrace_model_load(model, &read, 1, &options, nullptr)));
  EXPECT_EQ(value, 300 % 256);
}

TEST_F(CApi, AModelListsItsTensors) {
  std::size_t count = 0;
  const headrace_tensor_info* second = nullptr;
  const headrace_tensor_info* named = nullptr;
  ASSERT_TRUE(is_ok(headrace_model_tensor_count(model, &count)));
  ASSERT_TRUE(is_ok(headrace_model_tensor(model, 1, &second)));
  ASSERT_TRUE(is_ok(headrace_model_find(model, "w", &named)));
  EXPECT_EQ(count, 2);
  EXPECT_EQ(named, second);
  EXPECT_STREQ(named->name, "w");
  EXPECT_STREQ(named->dtype, "float32");
  EXPECT_EQ(Shape(named->shape, named->shape + named->rank), (Shape{3, 2}));
  EXPECT_EQ(named->bytes, 24);
  EXPECT_EQ(named->compressed_bytes, nullptr);
  EXPECT_TRUE(
      is_error(headrace_model_tensor(model, 2, &second), HEADRACE_ERROR_OUT_OF_RANGE, "2 tensors"));
  EXPECT_TRUE(is_error(headrace_model_find(model, "v", &named), HEADRACE_ERROR_NO_TENSOR, "'v'"));
  EXPECT_EQ(named, nullptr);
}

TEST_F(CApi, ACompressedModelLoadsAndTellsItsSizes) {
  const std::vector<float> ones(100'000, 1);
  const TensorWrite write{"w", DType::float32, {ones.size()}, std::as_bytes(std::span{ones})};
  save(folder / "ones.hrz", {&write, 1}, {.compress = true});
  ASSERT_TRUE(is_ok(headrace_model_open((folder / "ones.hrz").c_str(), model.out())));
  const headrace_tensor_info* tensor = nullptr;
  ASSERT_TRUE(is_ok(headrace_model_find(model, "w", &tensor)));
  std::vector<float> values(ones.size());
  const headrace_tensor_read read{sizeof read, "w", values.data(), 400'000, nullptr, nullptr, 0};
  ASSERT_TRUE(is_ok(headrace_model_load(model, &read, 1, nullptr, report.out())));
  EXPECT_EQ(values, ones);
  EXPECT_EQ(report->bytes, 400'000);
  EXPECT_LT(report->stored_bytes, 40'000);
  ASSERT_NE(tensor->compressed_bytes, nullptr);
  EXPECT_EQ(*tensor->compressed_bytes, report->stored_bytes);
}

TEST_F(CApi, AModelTellsItsTiesAndWhatItOmits) {
  const char* warning = "";
  ASSERT_TRUE(is_ok(headrace_model_warning(model, &warning)));
  EXPECT_EQ(warning, nullptr);
  folder.write("shard", safetensors_file(R"({"__metadata__":{"headrace.checkpoint":)"
                                         R"("{\"version\":1,\"ties\":{\"head\":\"n\"}}"},)"
                                         R"("n":{"dtype":"U8","shape":[],"data_offsets":[0,1]}})",
                                         "x"));
  const auto index = folder.write("index", R"({"weight_map":{"n":"shard","lost":"shard"}})");
  model.reset();
  ASSERT_TRUE(is_ok(headrace_model_open(index.c_str(), model.out())));

  std::size_t count = 0;
  const headrace_tie* ties = nullptr;
  ASSERT_TRUE(is_ok(headrace_model_ties(model, &ties, &count)));
  ASSERT_EQ(count, 1);
  EXPECT_STREQ(ties->name, "head");
  EXPECT_STREQ(ties->to, "n");
  char value = 0;
  const headrace_tensor_read read{sizeof read, "head", &value, 1, nullptr, nullptr, 0};
  ASSERT_TRUE(is_ok(headrace_model_load(model, &read, 1, nullptr, nullptr)));
  EXPECT_EQ(value, 'x');

  const char* const* omitted = nullptr;
  ASSERT_TRUE(is_ok(headrace_model_omitted(model, &omitted, &count)));
  ASSERT_EQ(count, 1);
  EXPECT_STREQ(*omitted, "lost");
  ASSERT_TRUE(is_ok(headrace_model_warning(model, &warning)));
  EXPECT_NE(std::string_view{warning}.find("without 'lost'"), std::string_view::npos);
}

TEST_F(CApi, AModelOfSeveralFilesListsItsMetadata) {
  const auto other = folder.write(
      "other", safetensors_file(R"({"__metadata__":{"step":"7","author":"é"},)"
                                R"("n":{"dtype":"U8","shape":[],"data_offsets":[0,1]}})",
                                "x"));
  const auto first = folder / "m.safetensors";
  const std::array paths{other.c_str(), first.c_str(), first.c_str()};
  EXPECT_NE(headrace_model_open_files(paths.data(), 3, model.out()), HEADRACE_OK);
  EXPECT_NE(headrace_model_open_files(nullptr, 0, model.out()), HEADRACE_OK);
  ASSERT_TRUE(is_ok(headrace_model_open_files(paths.data(), 2, model.out())));
  std::size_t count = 0;
  ASSERT_TRUE(is_ok(headrace_model_tensor_count(model, &count)));
  EXPECT_EQ(count, 3);
  const headrace_metadata_entry* entries = nullptr;
  ASSERT_TRUE(is_ok(headrace_model_metadata(model, &entries, &count)));
  ASSERT_EQ(count, 2);
  EXPECT_STREQ(entries[0].key, "author");
  EXPECT_STREQ(entries[0].value, "é");
  EXPECT_STREQ(entries[1].key, "step");
}

TEST_F(CApi, TextWithAZeroByteIsRefusedRatherThanCutShort) {
  const auto open = [&](std::string_view header) {
    return headrace_model_open(folder.write("z", safetensors_file(header)).c_str(), model.out());
  };
  EXPECT_TRUE(is_error(open(R"({"a\u0000b":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}})"),
                       HEADRACE_ERROR_UNSUPPORTED, "zero byte"));
  ASSERT_TRUE(is_ok(open(R"({"__metadata__":{"k":"1\u00002"}})")));
  const headrace_metadata_entry* entries = nullptr;
  std::size_t count = 1;
  EXPECT_TRUE(is_error(headrace_model_metadata(model, &entries, &count), HEADRACE_ERROR_UNSUPPORTED,
                       "'k' has a zero byte"));
  EXPECT_EQ(count, 0);
}

std::string content_of(const headrace_tensor& tensor) {
  std::string text(tensor.bytes, '\0');
  EXPECT_TRUE(is_ok(headrace_copy(text.data(), tensor.memory, text.size(), nullptr)));
  return text;
}

constexpr std::string_view tied_header =
    R"({"__metadata__":{"headrace.checkpoint":"{\"version\":1,\"ties\":{\"head\":\"w\"}}"},)"
    R"("ids":{"dtype":"U8","shape":[3],"data_offsets":[0,3]},)"
    R"("none":{"dtype":"F32","shape":[0],"data_offsets":[3,3]},)"
    R"("scale":{"dtype":"F32","shape":[],"data_offsets":[3,7]},)"
    R"("w":{"dtype":"F32","shape":[1,2],"data_offsets":[7,15]}})";

TEST_P(CApiOn, AWholeModelLoadsIntoNewMemoryWithItsFloatsCastAndItsTiesShared) {
  const std::string data = "abc" + as_text(std::vector<float>{9, 1, 2});
  const auto tied = folder.write("tied", safetensors_file(tied_header, data));
  ASSERT_TRUE(is_ok(headrace_model_open(tied.c_str(), model.out())));
  auto selection = defaults<headrace_selection>();
  selection.dtype = "float64";
  CTensors loaded;
  ASSERT_TRUE(is_ok(
      headrace_tensors_load(model, &selection, device(), nullptr, loaded.out(), report.out())));
  model.reset();
  EXPECT_EQ(report->target, device());

  std::vector<std::array<std::string, 3>> found;
  const headrace_tensor* tensor = nullptr;
  std::size_t count = 0;
  ASSERT_TRUE(is_ok(headrace_tensors_count(loaded, &count)));
  for (std::size_t index = 0; index < count; ++index) {
    ASSERT_TRUE(is_ok(headrace_tensors_at(loaded, index, &tensor)));
    found.push_back({tensor->name, tensor->dtype, content_of(*tensor)});
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor->memory) % 256, 0);
  }
  const std::string doubles = as_text(std::vector<double>{1, 2});
  const decltype(found) expected{{"ids", "uint8", "abc"},
                                 {"none", "float64", ""},
                                 {"scale", "float32", data.substr(3, 4)},
                                 {"w", "float64", doubles},
                                 {"head", "float64", doubles}};
  ASSERT_EQ(found, expected);
  const headrace_tensor* w = nullptr;
  ASSERT_TRUE(is_ok(headrace_tensors_find(loaded, "w", &w)));
  EXPECT_EQ(Shape(w->shape, w->shape + w->rank), (Shape{1, 2}));
  EXPECT_EQ(w->tied_to, nullptr);
  EXPECT_STREQ(tensor->tied_to, "w");
  EXPECT_EQ(tensor->memory, w->memory);
  EXPECT_TRUE(is_error(headrace_tensors_at(loaded, 5, &w), HEADRACE_ERROR_OUT_OF_RANGE, "5 tens"));
  EXPECT_TRUE(is_error(headrace_tensors_find(loaded, "v", &w), HEADRACE_ERROR_NO_TENSOR, "'v'"));
}

TEST_F(CApi, ASelectionPicksNamesAndADryRunOnlyListsThem) {
  const std::array names{"w", "w", "v"};
  headrace_selection selection{sizeof selection, names.data(), 2, "float16",
                               HEADRACE_SELECTION_DRY_RUN};
  CTensors loaded;
  const auto load = [&](int device) {
    return headrace_tensors_load(model, &selection, device, nullptr, loaded.out(), report.out());
  };
  ASSERT_TRUE(is_ok(load(99)));
  std::size_t count = 0;
  const headrace_tensor* tensor = nullptr;
  ASSERT_TRUE(is_ok(headrace_tensors_count(loaded, &count)));
  ASSERT_TRUE(is_ok(headrace_tensors_at(loaded, 0, &tensor)));
  EXPECT_EQ(std::tuple(count, tensor->bytes, tensor->memory), std::tuple(1, 12, nullptr));
  EXPECT_EQ(report->bytes, 0);

  selection.flags = 0;
  EXPECT_TRUE(is_error(load(99), HEADRACE_ERROR_NO_DEVICE, ""));
  selection.name_count = 0;
  ASSERT_TRUE(is_ok(load(HEADRACE_HOST)));
  ASSERT_TRUE(is_ok(headrace_tensors_count(loaded, &count)));
  EXPECT_EQ(count, 0);
  selection.name_count = 3;
  EXPECT_TRUE(is_error(load(HEADRACE_HOST), HEADRACE_ERROR_NO_TENSOR, "'v'"));
  selection.flags = 2;
  EXPECT_TRUE(is_error(load(HEADRACE_HOST), HEADRACE_ERROR_UNSUPPORTED, "a flag"));

  const auto narrow = folder.write(
      "f8", safetensors_file(R"({"q":{"dtype":"F8_E5M2","shape":[1],"data_offsets":[0,1]}})", "x"));
  ASSERT_TRUE(is_ok(headrace_model_open(narrow.c_str(), model.out())));
  selection = {sizeof selection, nullptr, 0, "float32", 0};
  EXPECT_TRUE(is_error(load(HEADRACE_HOST), HEADRACE_ERROR_INVALID_ARGUMENT, "scales. Leave the"));
}

TEST_P(CApiOn, ASavedModelLoadsAgainUnlessItIsDamaged) {
  const Bytes values = weights(200'000);
  const Buffer memory = upload(values, GetParam());
  const std::uint64_t size = values.size() / 2;
  const std::array<headrace_tensor_write, 2> writes{
      {{sizeof writes[0], "a", "bfloat16", &size, 1, memory.data(), memory.size()},
       {sizeof writes[0], "b", "uint8", nullptr, 0, "x", 1}}};
  auto options = defaults<headrace_save_options>();
  options.max_shard_size = values.size();
  for (const bool compress : {false, true}) {
    options.flags = compress ? HEADRACE_SAVE_COMPRESS : 0;
    const auto saved = folder / "saved";
    ASSERT_TRUE(is_ok(headrace_save(saved.c_str(), writes.data(), 2, &options, report.out())));
    EXPECT_EQ(report->stored_bytes < report->bytes * 3 / 4, compress);

    CTensors loaded;
    const auto load = [&] {
      EXPECT_TRUE(is_ok(headrace_model_open(saved.c_str(), model.out())));
      return headrace_tensors_load(model, nullptr, device(), nullptr, loaded.out(), nullptr);
    };
    const headrace_tensor* tensor = nullptr;
    ASSERT_TRUE(is_ok(load()));
    ASSERT_TRUE(is_ok(headrace_tensors_find(loaded, "a", &tensor)));
    EXPECT_TRUE(content_of(*tensor) == as_text(values));

    const auto shard =
        std::string{"saved/model-00001-of-00002."} + (compress ? "hrz" : "safetensors");
    Bytes damaged = contents_of(folder / shard);
    damaged[damaged.size() / 2] ^= std::byte{1};
    folder.write(shard, damaged);
    EXPECT_TRUE(is_error(load(), HEADRACE_ERROR_BAD_CHECKSUM, "'a'"));
    EXPECT_EQ(loaded, nullptr);
  }
}

TEST_F(CApi, ARefusedSaveLeavesThePreviousFile) {
  const auto target = folder / "m.safetensors";
  const Bytes before = contents_of(target);
  const std::uint64_t two = 2;
  const headrace_tensor_write good{sizeof good, "t", "uint8", &two, 1, "xy", 2};
  auto options = defaults<headrace_save_options>();
  const auto refused = [&](const headrace_tensor_write& second, std::string_view words) {
    const std::array writes{good, second};
    return is_error(headrace_save(target.c_str(), writes.data(), 2, &options, nullptr),
                    HEADRACE_ERROR_INVALID_ARGUMENT, words);
  };
  EXPECT_TRUE(refused(good, "'t'"));
  EXPECT_TRUE(refused({sizeof good, "u", "float32", &two, 1, "xy", 2}, "'u'"));
  EXPECT_TRUE(refused({sizeof good, "u", "real", &two, 1, "xy", 2}, "float32"));
  EXPECT_TRUE(refused({sizeof good, nullptr, "uint8", &two, 1, "xy", 2}, "`name` is null"));
  EXPECT_TRUE(refused({sizeof good, "u", nullptr, &two, 1, "xy", 2}, "`dtype` is null"));
  EXPECT_TRUE(refused({sizeof good, "u", "uint8", nullptr, 1, "xy", 2}, "`shape` is null"));
  EXPECT_TRUE(refused({sizeof good, "u", "uint8", &two, 1, nullptr, 2}, "`memory` is null"));
  const headrace_tensor_write other{sizeof good, "u", "uint8", &two, 1, "xy", 2};
  options.flags = HEADRACE_SAVE_COMPRESS;
  EXPECT_TRUE(refused(other, "hrz"));
  const std::array<headrace_metadata_entry, 2> twice{{{"k", "1"}, {"k", "2"}}};
  options = {sizeof options, nullptr, nullptr, nullptr, 0, 0, twice.data(), twice.size()};
  EXPECT_TRUE(refused(other, "'k' twice"));
  EXPECT_TRUE(same_bytes(contents_of(target), before));
}

}  // namespace
}  // namespace headrace
