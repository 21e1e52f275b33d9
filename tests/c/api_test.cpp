#include <memory>
#include <thread>

#include "c/fixtures.hpp"

namespace headrace {
namespace {

class CApiOn : public CApi, public testing::WithParamInterface<Device> {
 protected:
  void SetUp() override {
    if (!GetParam().is_host() && gpu_count() == 0) return skip_for_hardware("there is no GPU");
    CApi::SetUp();
  }
  static int device() { return GetParam().is_host() ? HEADRACE_HOST : 0; }
};
INSTANTIATE_TEST_SUITE_P(, CApiOn, TargetTest::targets(), TargetTest::name);

TEST_P(CApiOn, AReadFillsABufferAndReportsAllThatItDid) {
  CBuffer buffer;
  void* memory = nullptr;
  ASSERT_TRUE(is_ok(headrace_buffer_create(content.size(), device(), nullptr, buffer.out())));
  ASSERT_TRUE(is_ok(headrace_buffer_data(buffer, &memory)));
  auto options = defaults<headrace_transfer_options>();
  options.flags = HEADRACE_TRANSFER_CHECKSUM;
  options.route = GetParam().is_host() ? "host" : "staged";
  ASSERT_TRUE(is_ok(headrace_file_read(file, memory, content.size(), 5, &options, report.out())));

  const auto expected = part(content, 5, content.size() - 5);
  Bytes back(expected.size());
  ASSERT_TRUE(is_ok(headrace_copy(back.data(), memory, back.size(), nullptr)));
  EXPECT_TRUE(same_bytes(back, expected));
  EXPECT_EQ(report->bytes, expected.size());
  EXPECT_EQ(report->target, device());
  EXPECT_GT(report->seconds, 0);
  ASSERT_EQ(report->route_count, 1);
  EXPECT_STREQ(report->routes[0].route, options.route);
  EXPECT_EQ(report->routes[0].bytes, expected.size());
  EXPECT_EQ(*report->crc32c, reference_crc(expected));

  std::uint32_t crc = 0;
  int where = 9;
  ASSERT_TRUE(is_ok(headrace_crc32c(memory, expected.size(), nullptr, &crc)));
  ASSERT_TRUE(is_ok(headrace_device_of(memory, &where)));
  EXPECT_EQ(crc, *report->crc32c);
  EXPECT_EQ(where, device());
}

TEST_P(CApiOn, AWriteFollowsItsStreamAndAppearsAtTheCommit) {
  CStream stream;
  ASSERT_TRUE(is_ok(headrace_stream_create(device(), stream.out())));
  Buffer memory = poisoned(3000, GetParam());
  ASSERT_TRUE(is_ok(headrace_fill(memory.data(), memory.size(), 'x', stream)));
  auto options = defaults<headrace_transfer_options>();
  options.stream = stream;
  options.flags = HEADRACE_TRANSFER_DURABLE;
  ASSERT_TRUE(is_ok(headrace_file_open(path.c_str(), HEADRACE_MODE_REPLACE, file.out())));
  ASSERT_TRUE(
      is_ok(headrace_file_write_async(file, memory.data(), 1000, 0, &options, transfer.out())));
  ASSERT_TRUE(is_ok(headrace_file_write(file, memory.data(), 3000, 1000, &options, nullptr)));
  ASSERT_TRUE(is_ok(headrace_transfer_wait(transfer, report.out())));
  transfer.reset();
  EXPECT_EQ(report->crc32c, nullptr);
  EXPECT_TRUE(same_bytes(contents_of(path), content));

  std::uint64_t size = 0;
  ASSERT_TRUE(is_ok(headrace_file_commit(file)));
  ASSERT_TRUE(is_ok(headrace_file_size(file, &size)));
  EXPECT_EQ(size, 4000);
  EXPECT_EQ(as_text(contents_of(path)), std::string(4000, 'x'));
}

TEST_P(CApiOn, AGatherTakesOneLengthOrOneForEachAndOutlivesItsFile) {
  const std::array<std::uint64_t, 3> offsets{900, 3, 900};
  const std::array<std::uint64_t, 3> lengths{10, 0, 20};
  const auto at = [&](std::size_t offset, std::size_t size) {
    return as_text(part(content, offset, size));
  };
  Buffer memory = poisoned(30, GetParam());
  const auto gather = [&](std::size_t length_count) {
    return headrace_file_gather(file, memory.data(), 30, offsets.data(), 3, lengths.data(),
                                length_count, nullptr, nullptr);
  };
  EXPECT_TRUE(is_error(gather(2), HEADRACE_ERROR_INVALID_ARGUMENT, "3 offsets and 2 lengths"));
  ASSERT_TRUE(is_ok(gather(1)));
  EXPECT_EQ(as_text(download(memory)), at(900, 10) + at(3, 10) + at(900, 10));

  ASSERT_TRUE(is_ok(headrace_file_gather_async(file, memory.data(), 30, offsets.data(), 3,
                                               lengths.data(), 3, nullptr, transfer.out())));
  file.reset();
  transfer.reset();
  EXPECT_EQ(as_text(download(memory)), at(900, 10) + at(900, 20));
}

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

TEST_F(CApiOnGpu, ATransferWaitsForANativeStreamAndCanBeCancelled) {
  const Stream native{gpu};
  CStream stream;
  void* handle = nullptr;
  ASSERT_TRUE(is_ok(headrace_stream_from_native_handle(native.native_handle(), 0, stream.out())));
  ASSERT_TRUE(is_ok(headrace_stream_native_handle(stream, &handle)));
  EXPECT_EQ(handle, native.native_handle());
  Buffer memory{content.size(), gpu};
  auto options = defaults<headrace_transfer_options>();
  options.stream = stream;
  ASSERT_TRUE(is_ok(headrace_file_read(file, memory.data(), memory.size(), 0, &options, nullptr)));

  Gate gate{native};
  bool done = true;
  ASSERT_TRUE(is_ok(
      headrace_file_read_async(file, memory.data(), memory.size(), 0, &options, transfer.out())));
  EXPECT_TRUE(is_ok(headrace_transfer_done(transfer, &done)));
  EXPECT_FALSE(done);
  EXPECT_TRUE(is_ok(headrace_transfer_cancel(transfer)));
  gate.open();
  EXPECT_TRUE(
      is_error(headrace_transfer_wait(transfer, report.out()), HEADRACE_ERROR_CANCELLED, "cancel"));
  EXPECT_TRUE(is_ok(headrace_transfer_done(transfer, &done)));
  EXPECT_TRUE(done);
  transfer.reset();
  stream.reset();
  native.synchronize();  // It is still its owner's.
}

TEST_F(CApiOnGpu, EachKindOfMemoryIsWhatWasAskedFor) {
  for (const auto& [kind, expected] : {std::pair{HEADRACE_MEMORY_PAGEABLE, MemoryKind::pageable},
                                       {HEADRACE_MEMORY_MAPPED, MemoryKind::mapped},
                                       {HEADRACE_MEMORY_DEVICE, MemoryKind::device},
                                       {HEADRACE_MEMORY_STREAM_ORDERED, MemoryKind::stream_ordered},
                                       {HEADRACE_MEMORY_MANAGED, MemoryKind::managed}}) {
    auto options = defaults<headrace_buffer_options>();
    options.kind = kind;
    CBuffer buffer;
    void* memory = nullptr;
    ASSERT_TRUE(is_ok(headrace_buffer_create(100, 0, &options, buffer.out())));
    ASSERT_TRUE(is_ok(headrace_buffer_data(buffer, &memory)));
    EXPECT_EQ(locate(memory).kind, expected);
  }
}

TEST_F(CApiOnGpu, ALaunchConvertsAndChecksItsArguments) {
  CKernel kernel;
  ASSERT_NO_FATAL_FAILURE(compile_scale(kernel));
  const std::vector<float> threes(1000, 3);
  Buffer x = upload(std::as_bytes(std::span{threes}), gpu);
  const double factor = 0.5;
  const std::size_t count = threes.size();
  auto options = defaults<headrace_launch_options>();
  options.threads = &count;
  const auto launch = [&](std::size_t index, headrace_argument changed) {
    std::array<headrace_argument, 4> all{
        {{HEADRACE_ARGUMENT_CONST_ARRAY, x.data(), 0, "float32"},
         {HEADRACE_ARGUMENT_ARRAY, x.data(), 0, nullptr},
         {HEADRACE_ARGUMENT_VALUE, &factor, sizeof factor, "float64"},
         {HEADRACE_ARGUMENT_VALUE, &count, sizeof count, nullptr}}};
    all.at(index) = changed;
    return headrace_kernel_launch(kernel, &options, all.data(), all.size());
  };
  const auto refused = [&](std::size_t index, headrace_argument changed, std::string_view words) {
    return is_error(launch(index, changed), HEADRACE_ERROR_INVALID_ARGUMENT, words);
  };
  const int negative = -1;
  EXPECT_TRUE(refused(0, {HEADRACE_ARGUMENT_ARRAY, x.data(), 0, "int32"}, "an array of int32"));
  EXPECT_TRUE(refused(1, {HEADRACE_ARGUMENT_CONST_ARRAY, x.data(), 0, nullptr}, "read-only"));
  EXPECT_TRUE(refused(2, {HEADRACE_ARGUMENT_VALUE, &factor, 8, nullptr}, "was given 8 bytes"));
  EXPECT_TRUE(
      refused(2, {HEADRACE_ARGUMENT_VALUE, &factor, 4, "float64"}, "float64 was given 4 bytes"));
  EXPECT_TRUE(refused(2, {HEADRACE_ARGUMENT_VALUE, nullptr, 4, "float32"}, "`data` is null"));
  EXPECT_TRUE(refused(2, {}, "`kind` is 0"));
  EXPECT_TRUE(is_error(launch(3, {HEADRACE_ARGUMENT_VALUE, &negative, 4, "int32"}),
                       HEADRACE_ERROR_OUT_OF_RANGE, "-1"));
  ASSERT_TRUE(is_ok(launch(1, {HEADRACE_ARGUMENT_ARRAY, x.data(), 0, "float32"})));
  EXPECT_EQ(as_text(download(x)), as_text(std::vector<float>(count, 1.5)));
}

}  // namespace
}  // namespace headrace
