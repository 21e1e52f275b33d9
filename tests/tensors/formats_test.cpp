#include <sys/stat.h>

#include "support/models.hpp"
#include "tensors/formats/zip.hpp"

namespace headrace::formats_test {
namespace {

class Formats : public EngineTest {
 protected:
  Model open(const std::string& content) {
    return Model{folder().write("file", content), engine()};
  }

  testing::AssertionResult is_refused(const std::string& content, std::string_view words) {
    return fails_with(ErrorCode::bad_format, words, [&] { open(content); });
  }

  /// A file whose tensor "w" has these fields, and four bytes of data.
  static std::string with_fields(const std::string& fields) {
    return safetensors_file(R"({"w":{)" + fields + "}}", "abcd");
  }

  std::string saved_npz() {
    const Bytes data = random_bytes(40);
    save(folder() / "saved.npz",
         std::vector<TensorWrite>{{"a", DType::uint8, {40}, data}, {"b", DType::int16, {20}, data}},
         {}, engine());
    return as_text(contents_of(folder() / "saved.npz"));
  }
};

TEST_F(Formats, AcceptsWhatTheReferenceReaderAccepts) {
  EXPECT_TRUE(open(safetensors_file("{}")).tensors().empty());
  const Model model = open(safetensors_file(
      R"( {"b":{"later":[{"shape":1}],"data_offsets":[1,5],"shape":[],"dtype":"F32"},"__metadata__":null,
           "\u00e9":{"dtype":"F4","shape":[2],"data_offsets":[0,1]},
           "none":{"dtype":"I64","shape":[7,0],"data_offsets":[1,1]}}  )",
      "xabcd"));
  ASSERT_EQ(model.tensors().size(), 3U);
  EXPECT_EQ(model.tensors()[0].name, "b");
  EXPECT_EQ(model.at("none").shape, (Shape{7, 0}));
  EXPECT_EQ(loaded(model, "b"), "abcd");
  EXPECT_EQ(loaded(model, "é"), "x");
}

TEST_F(Formats, AHeaderWhoseLengthLooksLikeAnotherFormatIsStillSafetensors) {
  for (const std::size_t length : {std::size_t{'{'}, std::size_t{'<'}, std::size_t{0x0280}}) {
    EXPECT_TRUE(open(safetensors_file("{}" + std::string(length - 2, ' '))).tensors().empty());
  }
}

TEST_F(Formats, RefusesADamagedEntryByItsName) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"("shape":[4],"data_offsets":[0,4])", "'w' has no dtype"},
      {R"("dtype":"U8","data_offsets":[0,4])", "'w' has no shape"},
      {R"("dtype":"U8","shape":[4],"data_offsets":[4])", "'w' does not have two"},
      {R"("dtype":"U7","shape":[4],"data_offsets":[0,4])", "'w' has the unknown dtype 'U7'"},
      {R"("dtype":"U8","dtype":"I8","shape":[4],"data_offsets":[0,4])", "'w' has its dtype twice"},
      {R"("dtype":"U8","shape":[-4],"data_offsets":[0,4])", "'w' has something other"},
      {R"("dtype":"U8","shape":[4.0],"data_offsets":[0,4])", "'w' has something other"},
      {R"("dtype":"U8","shape":[[4]],"data_offsets":[0,4])", "'w' has something other"},
      {R"("dtype":"U8","shape":[5],"data_offsets":[0,4])", "'w' spans 4 bytes"},
      {R"("dtype":"U8","shape":[4],"data_offsets":[4,0])", "'w' ends before it begins"},
      {R"("dtype":"F4","shape":[7],"data_offsets":[0,4])", "'w' does not fill a whole"},
      {R"("dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0])", "overflows"},
      {R"("dtype":"U8","shape":[0,18446744073709551615],"data_offsets":[0,0])", "overflows"},
      {R"("dtype":"U8","shape":[8],"data_offsets":[0,8])", "but the tensor 'w' ends at"},
      {R"("dtype":"U8","shape":[2],"data_offsets":[2,4])", "hole of 2 bytes before the tensor 'w'"},
      {R"("dtype":"U8","shape":[2],"data_offsets":[0,2])", "2 trailing bytes"},
      {R"("dtype":"U8","shape":[4],,)", "not valid JSON at byte 32, at or after the tensor 'w'"},
  };
  for (const auto& [fields, words] : cases) EXPECT_TRUE(is_refused(with_fields(fields), words));
}

TEST_F(Formats, RefusesADamagedHeader) {
  const std::string entry = R"({"dtype":"U8","shape":[4],"data_offsets":[0,4]})";
  const std::string empty = R"({"dtype":"U8","shape":[0],"data_offsets":[0,0]})";
  EXPECT_TRUE(is_refused(safetensors_file(R"({"a":)" + entry + R"(,"b":)" + entry + "}", "abcd"),
                         "overlap"));
  EXPECT_TRUE(is_refused(safetensors_file(R"({"a":)" + empty + R"(,"a":)" + empty + "}"),
                         "duplicate of the tensor 'a'"));
  EXPECT_TRUE(is_refused(safetensors_file(R"({"__metadata__":{"a":1}})"), "strings to strings"));
  EXPECT_TRUE(is_refused(safetensors_file("[]"), "not a JSON object"));
  EXPECT_TRUE(is_refused(safetensors_file(std::string{"{}\0x", 4}), "not valid JSON"));
  EXPECT_TRUE(is_refused(safetensors_file("{\"\xff\":1}"), "not valid JSON"));
  EXPECT_TRUE(is_refused(with_fields(R"("x":)" + std::string(100000, '[')), "nests deeper"));
  EXPECT_TRUE(
      is_refused(as_text(std::vector<std::uint64_t>{1ULL << 40}) + "{}", "header is too large"));
}

TEST_F(Formats, SaysWhatLiesInAModelsPlace) {
  EXPECT_TRUE(is_refused("version https://git-lfs.github.com/spec/v1\noid sha256:4d", "Git LFS"));
  EXPECT_TRUE(is_refused("\xef\xbb\xbf\r\n<!DOCTYPE html><title>404</title>", "HTML"));
  EXPECT_TRUE(is_refused(safetensors_file("{          }").substr(0, 15), "incomplete download"));
  EXPECT_TRUE(is_refused("```json\n{}", "starts with '```json"));
  EXPECT_TRUE(is_refused("", "empty"));
  EXPECT_TRUE(is_refused(std::string(5000, '\0'), "zeros"));
  EXPECT_TRUE(is_refused("\x80\x04\x95 and so on", "pickle"));
  EXPECT_TRUE(is_refused(R"({"error": "Invalid token"})", "no weight_map"));
  EXPECT_TRUE(is_refused("Entry not found\x1b", "starts with 'Entry not found\\x1b'"));
}

TEST_F(Formats, ReadsOldAndOddNpyHeaders) {
  const Model old =
      open(npy_file("{'descr': '>i2', 'fortran_order': False, 'shape': (2L,), }  \n", "abcd"));
  EXPECT_EQ(loaded(old, "file"), "badc");
  const Model records = open(npy_file(
      "{\"shape\":(),'fortran_order':True,'descr':[(u'\xe9','<U1'),('t',[('d','<M8[ns]')],(2L,))]}",
      std::string(20, 'x')));
  EXPECT_EQ(records.tensors()[0].bytes, 20U);
  EXPECT_EQ(records.tensors()[0].numpy_type, "[('é', '<U1'), ('t', [('d', '<M8[ns]')], (2,))]");
}

TEST_F(Formats, RefusesADamagedNpy) {
  const auto with = [](const std::string& type, const std::string& shape) {
    return npy_file("{'descr': " + type + ", 'fortran_order': False, 'shape': " + shape + "}",
                    "abcd");
  };
  EXPECT_TRUE(is_refused(with("'|O'", "(1,)"), "pickle"));
  EXPECT_TRUE(is_refused(with("[('a', '<i4'), ('b', '|O')]", "(1,)"), "pickle"));
  EXPECT_TRUE(is_refused(with("'<q4'", "(1,)"), "unknown type"));
  EXPECT_TRUE(is_refused(with("'<i4'", "(2,)"), "incomplete download"));
  EXPECT_TRUE(is_refused(with("'<i4'", "(1)"), "not a tuple"));
  EXPECT_TRUE(is_refused(with("'<i4'", "(-1,)"), "no Python dict"));
  EXPECT_TRUE(is_refused(with("'<i4'", "(4611686018427387904,)"), "overflows"));
  EXPECT_TRUE(is_refused(with("'<i4'", std::string(30000, '(')), "no Python dict"));
  EXPECT_TRUE(is_refused(std::string{"\x93NUMPY\2\0\0\0\0\1", 12}, "too large a header"));
}

TEST_F(Formats, EveryCutOfAnArchiveIsRefused) {
  const std::string archive = saved_npz();
  for (std::size_t size = 0; size < archive.size(); size += 7) {
    EXPECT_TRUE(is_refused(archive.substr(0, size), "incomplete download")) << size;
  }
}

TEST_F(Formats, NoChangedByteOfAnArchiveChangesATensorInSilence) {
  const std::string archive = saved_npz();
  const std::string expected = loaded(open(archive), "a");
  int refusals = 0;
  for (std::size_t at = 0; at < archive.size(); ++at) {
    std::string changed = archive;
    changed[at] ^= 1;
    try {
      const Model model = open(changed);
      EXPECT_EQ(loaded(model, "a") + loaded(model, "b"), expected + expected) << at;
      EXPECT_EQ(model.at("b").dtype, DType::int16) << at;
    } catch (const Error& error) {
      EXPECT_NE(error.code(), ErrorCode::no_tensor) << at;
      ++refusals;
    }
  }
  EXPECT_GT(refusals, 2 * (128 + 40));
}

TEST_F(Formats, AnArchiveBeyondFourGibibytesListsAsItWasLaidOut) {
  const tensors::Layout layout = tensors::zip::lay_out({{"a", "xy", 5 * gib}, {"b", "", 3}}, "");
  const auto frames = layout.frames(std::vector<std::uint32_t>{1, 2});
  const auto fetch = [&](std::span<tensors::Frame> wanted) {
    for (auto& [offset, bytes] : wanted) {
      for (const auto& frame : frames) {
        for (std::size_t i = 0; i < frame.bytes.size(); ++i) {
          const std::uint64_t place = frame.offset + i - offset;
          if (place < bytes.size()) bytes[place] = frame.bytes[i];
        }
      }
    }
  };
  const auto members =
      tensors::zip::list(fetch, frames.back().offset + frames.back().bytes.size(), "");
  ASSERT_EQ(members.size(), 2U);
  EXPECT_EQ(members[0].size, (5 * gib) + 2);
  EXPECT_EQ(members[1].offset, layout.offsets[1]);
  EXPECT_EQ(members[1].checksum, 2U);
}

class Folders : public EngineTest {
 protected:
  void put_model(std::string_view name, const std::string& data) {
    std::filesystem::create_directories((folder() / name).parent_path());
    folder().write(name, safetensors_file(R"({"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},
                                              "b":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}})",
                                          data));
  }
  void put_index(std::string_view name, const std::string& a, const std::string& b) {
    folder().write(name,
                   "\xef\xbb\xbf{\r\n\"weight_map\": {\"a\": \"" + a + R"(", "b": ")" + b + "\"}}");
  }
  std::string both() {
    const Model model{folder().path(), engine()};
    return loaded(model, "a") + loaded(model, "b");
  }
  testing::AssertionResult fails(ErrorCode code, std::string_view words) {
    return fails_with(code, words, [&] { both(); });
  }
};

TEST_F(Folders, TheIndexDecidesUnlessASingleFileLiesBesideIt) {
  put_model("one.safetensors", "Ax");
  put_model("two.safetensors", "xB");
  put_index("model.safetensors.index.json", "one.safetensors", "two.safetensors");
  EXPECT_EQ(both(), "AB");
  put_model("model.safetensors", "ab");
  EXPECT_EQ(both(), "ab");
}

TEST_F(Folders, AnotherStemIsFoundBesideItsVariants) {
  put_model("unet.safetensors", "ab");
  put_model("unet.fp16.safetensors", "xx");
  put_model("._unet.safetensors", "xx");
  EXPECT_EQ(both(), "ab");
  put_model("vae.safetensors", "xx");
  EXPECT_TRUE(fails(ErrorCode::invalid_argument, "2 models, such as 'unet.safetensors' and 'vae"));
}

TEST_F(Folders, ARepositoryInTheHuggingFaceCacheOpensThroughItsLinks) {
  put_model("blobs/1f", "ab");
  std::filesystem::create_directories(folder() / "snapshots/9c");
  std::filesystem::create_directories(folder() / "refs");
  std::filesystem::create_symlink("../../blobs/1f", folder() / "snapshots/9c/model.safetensors");
  folder().write("refs/main", "9c");
  EXPECT_EQ(both(), "ab");
}

TEST_F(Folders, SaysWhatIsMissing) {
  EXPECT_TRUE(fails(ErrorCode::not_found, "no safetensors model"));
  folder().write("pytorch_model.bin", "");
  EXPECT_TRUE(fails(ErrorCode::bad_format, "pytorch_model.bin': it is empty"));
  put_model("model-00001-of-00002.safetensors", "ab");
  EXPECT_TRUE(fails(ErrorCode::bad_format, "but no model.safetensors.index.json"));
  put_index("model.safetensors.index.json", "model-00001-of-00002.safetensors", "lost");
  EXPECT_TRUE(fails(ErrorCode::bad_format, "lost': this shard is missing"));
  folder().write("lost", safetensors_file("{}"));
  folder().write("model-00001-of-00002.safetensors",
                 safetensors_file(R"({"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}})", "a"));
  EXPECT_TRUE(fails(ErrorCode::no_tensor, "the tensor 'b' in 'lost', but no shard holds it"));
  EXPECT_EQ(Model{folder().path()}.omitted(), std::vector<std::string>{"b"});
}

TEST_F(Folders, AnIndexMayNotLeaveItsFolderOrBlockOnAPipe) {
  put_model("one", "ab");
  for (const std::string& name : {(folder() / "one").native(), std::string{"x/../one"}}) {
    put_index("model.safetensors.index.json", "one", name);
    EXPECT_TRUE(fails(ErrorCode::bad_format, "no file in its folder"));
  }
  ASSERT_EQ(::mkfifo((folder() / "pipe").c_str(), 0600), 0);
  put_index("model.safetensors.index.json", "one", "pipe");
  EXPECT_TRUE(fails(ErrorCode::invalid_argument, "a pipe"));
}

}  // namespace
}  // namespace headrace::formats_test
