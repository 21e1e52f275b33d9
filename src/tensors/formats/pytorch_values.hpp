#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/tensor.hpp>

#include "tensors/formats/pickle.hpp"

// What the values of PyTorch's pickles stand for. A few names mean tensors, types and containers,
// and each is known by its spelling alone.
namespace headrace::tensors::pytorch {

struct StorageReference {
  std::string_view key{};
  std::string_view dtype{};  ///< PyTorch's name. Empty for a quantised type.
  std::uint64_t item_size = 1;
  std::uint64_t count = 0;
  std::uint64_t first = 0;    ///< Before PyTorch 0.4, a storage could be a part of another.
  std::string_view device{};  ///< Where it was saved from.
};

/// A tensor as the pickle states it, unchecked.
struct View {
  StorageReference storage{};
  std::string_view dtype{};  ///< PyTorch's name.
  std::uint64_t first = 0;   ///< In elements, like the strides.
  Shape shape{};
  std::vector<std::uint64_t> strides{};
};

/// One value, as a node of docs/reference/stored-formats.md. Its items are not interpreted yet.
struct Node {
  enum class Form {
    literal,   ///< `text` is its JSON.
    text,      ///< A string, or with a tag what that string encodes.
    sequence,  ///< A list has no tag.
    mapping,
    tensor,
    object,  ///< Only code could rebuild it. `text` names its class.
  };

  Form form = Form::object;
  std::string_view tag{};
  std::string text{};
  std::vector<pickle::Id> items{};
  pickle::Id modules = pickle::none;  ///< A state dict's `_metadata`.
  View view{};
};

/// Shared values let a small pickle expand without end, so this counts all that is done with one.
class Interpreter {
 public:
  Interpreter(const pickle::Pickle& pickle, std::string_view path);

  [[nodiscard]] Node interpret(pickle::Id id);

  /// Nothing unless it is a well-formed reference to a storage.
  [[nodiscard]] std::optional<StorageReference> storage_of(pickle::Id id);

  /// Whether a storage can be reached from the value.
  [[nodiscard]] bool holds_storage(pickle::Id id);

  /// Counts bytes of output or of memory. Throws `bad_format` past the limit.
  void spend(std::uint64_t bytes);

 private:
  using Ids = std::span<const pickle::Id>;

  const pickle::Value& at(pickle::Id id);
  std::string_view global_at(pickle::Id id);
  std::optional<std::string_view> string_at(pickle::Id id);
  std::optional<std::uint64_t> natural_at(pickle::Id id);
  std::optional<Shape> naturals_at(pickle::Id id);
  std::string class_of(const pickle::Value& call);

  std::optional<Node> as_tensor(const pickle::Value& call);
  std::optional<Node> as_view(std::string_view function, Ids arguments);
  std::optional<Node> as_container(std::string_view name, const pickle::Value& call, Ids arguments);
  std::optional<Node> as_ordered_dict(const pickle::Value& call, Ids arguments);
  std::optional<Node> as_scalar(std::string_view name, Ids arguments);
  std::optional<Node> as_path(std::string_view name, Ids arguments);
  std::optional<std::string> bytes_at(pickle::Id id);

  const pickle::Pickle* pickle_;
  std::string_view path_;
  std::uint64_t limit_;
  std::uint64_t spent_ = 0;
  std::vector<bool> is_searched_;  // Between searches, true only where there is no storage.
};

/// The first reference to each storage, by its key. They point into the pickle.
[[nodiscard]] std::map<std::string_view, StorageReference> storage_references(
    const pickle::Pickle& pickle, std::string_view path);

}  // namespace headrace::tensors::pytorch
