#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <headrace/ranks.hpp>

#include "base/size.hpp"
#include "models.hpp"

namespace headrace::python {
namespace {

/// Talks through the package's `Ranks`. While it lives the GIL is released, but for that talk.
class PythonRanks final : public Ranks {
 public:
  explicit PythonRanks(nb::handle ranks)
      : ranks_{ranks},
        rank_{nb::cast<std::size_t>(ranks.attr("rank"))},
        size_{nb::cast<std::size_t>(ranks.attr("size"))},
        device_{device_of(nb::cast<int>(ranks.attr("device")))} {}

  [[nodiscard]] std::size_t rank() const override { return rank_; }
  [[nodiscard]] std::size_t size() const override { return size_; }
  [[nodiscard]] Device device() const override { return device_; }
  [[nodiscard]] GilReleased& released() noexcept { return released_; }

  std::vector<std::string> all_gather(std::string_view message) override {
    std::vector<std::string> messages;
    released_.holding([&] {
      const nb::object all = ranks_.attr("all_gather")(nb::bytes{message.data(), message.size()});
      for (const nb::handle each : all) {
        const auto bytes = nb::cast<nb::bytes>(each);
        messages.emplace_back(bytes.c_str(), bytes.size());
      }
    });
    return messages;
  }

  void share(std::span<std::byte> memory, std::span<const std::uint64_t> sizes) override {
    released_.holding([&] {
      ranks_.attr("share")(base::address_of(memory.data()),
                           std::vector(sizes.begin(), sizes.end()));
    });
  }

 private:
  nb::handle ranks_;
  std::size_t rank_;
  std::size_t size_;
  Device device_;
  GilReleased released_;  // Last, since the others are read with the GIL.
};

template <typename Work>
auto with_ranks(nb::handle given, const Work& work) {
  PythonRanks ranks{given};
  return work(ranks);
}

Model open_on_ranks(nb::handle given, const nb::bytes& path, const Engine& engine) {
  const std::filesystem::path name = path_of(path);
  return with_ranks(given, [&](Ranks& ranks) { return open_model(ranks, name, engine); });
}

nb::list own_slice(nb::handle given, const Model& model, std::string_view name, int axis) {
  const TensorInfo& tensor = model.at(name);
  const Slice slice =
      with_ranks(given, [&](Ranks& ranks) { return slice_for(ranks, tensor, axis); });
  nb::list index;
  for (const auto& item : slice) {
    const auto& range = std::get<Range>(item);
    index.append(nb::handle{&PySlice_Type}(range.start, range.stop));
  }
  return index;
}

nb::dict load_on_ranks(nb::handle given, const Model& model,
                       const std::vector<const tensors::Selection*>& selections,
                       const TransferOptions& how) {
  const std::vector<TensorRead> reads = reads_of(selections);
  const RankLoadOptions options{how.stream, how.route, how.cache, how.verify, how.casting};
  return to_fields(
      with_ranks(given, [&](Ranks& ranks) { return load(ranks, model, reads, options); }));
}

nb::dict save_on_ranks(nb::handle given, const SplitAxes& split, const nb::bytes& path,
                       const std::vector<WriteFields>& fields, SaveOptions options,
                       const Engine& engine) {
  const std::filesystem::path folder = path_of(path);
  const std::vector<TensorWrite> writes = writes_of(fields);
  return to_fields(with_ranks(given, [&](PythonRanks& ranks) {
    options.on_progress = checking_signals(ranks.released());
    return save(ranks, folder, writes, split, options, engine);
  }));
}

}  // namespace

void bind_ranks(nb::module_& module) {
  module.def("open_on_ranks", open_on_ranks);
  module.def("slice_for", own_slice);
  module.def("load_on_ranks", load_on_ranks);
  module.def("save_on_ranks", save_on_ranks);
}

}  // namespace headrace::python
