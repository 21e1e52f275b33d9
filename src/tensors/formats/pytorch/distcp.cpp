#include "tensors/formats/pytorch/distcp.hpp"

#include <algorithm>
#include <functional>
#include <unordered_map>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/formats/pytorch/values.hpp"

namespace headrace::tensors::pytorch {
namespace {

/// Takes the fields of the metadata's data classes from the inert values of its pickle.
class DistcpMetadata {
 public:
  DistcpMetadata(const pickle::Pickle& pickle, std::string_view path)
      : pickle_{&pickle}, interpreter_{pickle, path}, path_{path} {}

  std::vector<DistcpItem> run() && {
    const pickle::Id root = pickle_->root;
    for_each_pair(field(root, "state_dict_metadata"), [&](pickle::Id name, pickle::Id entry) {
      if (!numbers_.emplace(text(name), items_.size()).second) throw malformed();
      DistcpItem& item = items_.emplace_back(DistcpItem{.name = text(name)});
      if (const pickle::Id size = field(entry, "size"); size != pickle::none) {
        item.shape = naturals(size);
      }
    });
    for_each_pair(field(root, "storage_data"),
                  [&](pickle::Id index, pickle::Id place) { add_archive(index, place); });
    // Other planners than the default one keep other data there, or none.
    if (const pickle::Id keys = field(root, "planner_data"); at(keys).kind == pickle::Kind::dict) {
      for_each_pair(keys, [&](pickle::Id name, pickle::Id path) { add_keys(name, path); });
    }
    return std::move(items_);
  }

 private:
  using Kind = pickle::Kind;

  void add_archive(pickle::Id index, pickle::Id place) {
    const auto number = numbers_.find(text(field(index, "fqn")));
    if (number == numbers_.end()) throw malformed();
    DistcpItem& item = items_[number->second];
    if (!at(field(place, "transform_descriptors")).items.empty()) {
      throw format_error(
          path_, fmt::format("an extension of PyTorch has encoded {}", quote_name(item.name)),
          "If you trust it, load it with PyTorch's own reader, and save it again");
    }
    const std::string& file = text(field(place, "relative_path"));
    if (file.empty() || file.find_first_of(std::string_view{"/\0", 2}) != std::string::npos) {
      throw format_error(path_, fmt::format("it puts {} in {}, which is no file in its folder",
                                            quote_name(item.name), quote_name(file)));
    }
    item.archives.push_back({file, natural(field(place, "offset")), natural(field(place, "length")),
                             item.shape ? naturals(field(index, "offset")) : Shape{}});
  }

  void add_keys(pickle::Id name, pickle::Id path) {
    const auto number = numbers_.find(at(name).text);
    if (number == numbers_.end()) return;
    parts::Keys& keys = items_[number->second].keys;
    for (const pickle::Id key : at(path).items) {
      if (at(key).kind == Kind::integer) keys.emplace_back(natural(key));
      if (at(key).kind == Kind::string) keys.emplace_back(text(key));
    }
  }

  const pickle::Value& at(pickle::Id id) {
    const pickle::Value& value = pickle_->values[id];
    interpreter_.spend(1 + value.text.size() + value.items.size());
    return value;
  }

  /// None if the object lacks it.
  pickle::Id field(pickle::Id object, std::string_view name) {
    const std::vector<pickle::Id>& pairs = at(at(object).state).items;
    for (std::size_t i = 0; i + 1 < pairs.size(); i += 2) {
      if (pickle_->values[pairs[i]].text == name) return pairs[i + 1];
    }
    return pickle::none;
  }

  void for_each_pair(pickle::Id id, const std::function<void(pickle::Id, pickle::Id)>& visit) {
    const pickle::Value& dict = at(id);
    if (dict.kind != Kind::dict) throw malformed();
    for (std::size_t i = 0; i + 1 < dict.items.size(); i += 2) {
      visit(dict.items[i], dict.items[i + 1]);
    }
  }

  const std::string& text(pickle::Id id) {
    const pickle::Value& value = at(id);
    if (value.kind != Kind::string || !base::is_utf8(value.text)) throw malformed();
    return value.text;
  }

  std::uint64_t natural(pickle::Id id) {
    const pickle::Value& value = at(id);
    if (value.kind != Kind::integer || value.number < 0) throw malformed();
    return static_cast<std::uint64_t>(value.number);
  }

  Shape naturals(pickle::Id id) {
    const Node size = interpreter_.interpret(id);
    if (size.form != Node::Form::sequence || size.items.size() > max_rank) throw malformed();
    Shape shape;
    for (const pickle::Id item : size.items) shape.push_back(natural(item));
    return shape;
  }

  [[nodiscard]] Error malformed() const {
    return format_error(path_, "it is not the metadata that torch.distributed.checkpoint writes");
  }

  const pickle::Pickle* pickle_;
  Interpreter interpreter_;
  std::string_view path_;
  std::vector<DistcpItem> items_;
  std::unordered_map<std::string_view, std::size_t> numbers_;
};

}  // namespace

std::vector<DistcpItem> parse_distcp_metadata(std::string_view bytes, std::string_view path) {
  const std::optional<pickle::Pickle> pickle = pickle::read(bytes, path);
  if (!pickle) throw format_error(path, "its pickle is damaged: it has no end");
  return DistcpMetadata{*pickle, path}.run();
}

Contents parse_item(const Fetch& fetch, std::uint64_t size, const std::string& name,
                    std::string_view path) {
  const auto not_an_archive = [&] {
    return format_error(path,
                        fmt::format("{} is not stored as torch.save writes it", quote_name(name)),
                        "Use PyTorch's default way to serialise it");
  };
  if (!recognises(fetch_one(fetch, 0, std::min<std::uint64_t>(size, 256)))) throw not_an_archive();
  const auto fetch_member = [&](const zip::Member& member) {
    return fetch_one(fetch, member.offset, member.size);
  };
  const std::vector<zip::Member> members = zip::list(fetch, size, path);
  if (std::ranges::any_of(members, &zip::Member::is_deflated)) throw not_an_archive();
  return parse_archive(members, fetch_member, path, name);
}

}  // namespace headrace::tensors::pytorch
