// The containers of Python's library and of PyTorch, which a pickle makes by a call.

#include <algorithm>
#include <array>
#include <utility>

#include <fmt/core.h>

#include "tensors/formats/pytorch/values.hpp"

namespace headrace::tensors::pytorch {
namespace {

using pickle::Id;
using pickle::Kind;
using pickle::Value;
using Form = Node::Form;

/// The factories of a `defaultdict` that need no code of the file. Protocol 2 has Python 2's names.
constexpr auto default_factories = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"builtins.bool", "bool"},
    {"builtins.int", "int"},
    {"builtins.long", "int"},
    {"builtins.float", "float"},
    {"builtins.str", "str"},
    {"builtins.unicode", "str"},
    {"builtins.tuple", "tuple"},
    {"builtins.list", "list"},
    {"builtins.set", "set"},
    {"builtins.dict", "dict"},
    {"collections.OrderedDict", "ordered_dict"},
    {"collections.Counter", "counter"},
    {"collections.deque", "deque"},
});

}  // namespace

std::optional<Node> Interpreter::as_container(std::string_view name, const Value& call,
                                              Ids arguments) {
  if (name == "collections.OrderedDict") return as_ordered_dict(call, arguments);
  if (name == "collections.defaultdict") return as_default_dict(call, arguments);
  if (name == "collections.deque") return as_deque(call, arguments);
  if (!call.items.empty()) return std::nullopt;
  if (is_one_of(name, {"argparse.Namespace", "types.SimpleNamespace"})) {
    const Value& attributes = at(call.state);
    if (attributes.kind != Kind::dict && attributes.kind != Kind::null) return std::nullopt;
    for (std::size_t i = 0; i < attributes.items.size(); i += 2) {
      if (!string_at(attributes.items[i])) return std::nullopt;
    }
    return Node{.form = Form::mapping,
                .tag = name.starts_with("argparse") ? "namespace" : "simple_namespace",
                .items = attributes.items};
  }
  if (call.state != pickle::none || arguments.size() != 1) return std::nullopt;
  const Value& content = at(arguments[0]);
  if (name == "collections.Counter" && content.kind == Kind::dict) {
    return Node{.form = Form::mapping, .tag = "counter", .items = content.items};
  }
  if (is_one_of(name, {"builtins.set", "builtins.frozenset"}) && content.kind == Kind::list) {
    return Node{.form = Form::sequence,
                .tag = name == "builtins.set" ? "set" : "frozenset",
                .items = content.items};
  }
  const auto is_integer = [&](Id item) { return at(item).kind == Kind::integer; };
  if (name == "torch.Size" && content.kind == Kind::tuple &&
      std::ranges::all_of(content.items, is_integer)) {
    return Node{.form = Form::sequence, .tag = "torch_size", .items = content.items};
  }
  return std::nullopt;
}

std::optional<Node> Interpreter::as_ordered_dict(const Value& call, Ids arguments) {
  if (arguments.size() > 1 || call.items.size() % 2 != 0) return std::nullopt;
  Node node{.form = Form::mapping, .tag = "ordered_dict"};
  // Python 2 passes the items as a list of pairs.
  for (const Id argument : arguments) {
    const Value& pairs = at(argument);
    if (pairs.kind != Kind::list) return std::nullopt;
    for (const Id id : pairs.items) {
      const Ids pair = at(id).items;
      if (pair.size() != 2) return std::nullopt;
      node.items.insert(node.items.end(), pair.begin(), pair.end());
    }
  }
  node.items.insert(node.items.end(), call.items.begin(), call.items.end());
  const Ids attributes = at(call.state).items;
  for (std::size_t i = 0; i + 1 < attributes.size(); i += 2) {
    if (string_at(attributes[i]) == "_metadata") node.modules = attributes[i + 1];
  }
  return node;
}

std::optional<Node> Interpreter::as_default_dict(const Value& call, Ids arguments) {
  if (arguments.size() > 1 || call.state != pickle::none || call.items.size() % 2 != 0) return {};
  Node node{.form = Form::mapping, .tag = "default_dict", .items = call.items};
  if (arguments.empty() || arguments[0] == pickle::none) return node;
  const std::string_view factory = global_at(arguments[0]);
  for (const auto& [name, tag] : default_factories) {
    if (name != factory) continue;
    node.text = fmt::format(R"("factory":"{}")", tag);
    return node;
  }
  const std::string_view shown = factory.empty() ? "an object" : factory;
  return Node{.form = Form::object,
              .text = fmt::format("collections.defaultdict (with the factory {})", shown)};
}

// The arguments are the first items and the greatest length, and both may be absent.
std::optional<Node> Interpreter::as_deque(const Value& call, Ids arguments) {
  if (arguments.size() > 2 || call.state != pickle::none) return std::nullopt;
  Node node{.form = Form::sequence, .tag = "deque"};
  if (!arguments.empty()) {
    const Value& first = at(arguments[0]);
    if (first.kind != Kind::list && first.kind != Kind::tuple) return std::nullopt;
    node.items = first.items;
  }
  node.items.insert(node.items.end(), call.items.begin(), call.items.end());
  if (arguments.size() < 2 || arguments[1] == pickle::none) return node;
  const auto longest = natural_at(arguments[1]);
  if (!longest || *longest < node.items.size()) return std::nullopt;
  node.text = fmt::format(R"("maxlen":{})", *longest);
  return node;
}

}  // namespace headrace::tensors::pytorch
