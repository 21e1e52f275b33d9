#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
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
  std::string text{};  ///< For a container, any further field of its JSON.
  std::vector<pickle::Id> items{};
  pickle::Id modules = pickle::none;  ///< A state dict's `_metadata`.
  View view{};
  std::optional<std::string> key{};  ///< For a scalar of NumPy, what it adds to a name as a key.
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

  [[nodiscard]] std::uint64_t spent() const noexcept { return spent_; }

  /// How much of that may go to the values that are met more than once.
  [[nodiscard]] std::uint64_t limit_for_repeats() const noexcept;

 private:
  using Ids = std::span<const pickle::Id>;

  /// The bytes are in C order of the `shape`, and the array is their transposition by `axes`.
  struct NumpyFields {
    pickle::Id type = pickle::none;
    pickle::Id bytes = pickle::none;
    Shape shape{};
    Shape axes{};
    bool is_scalar = false;
  };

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
  std::optional<Node> as_default_dict(const pickle::Value& call, Ids arguments);
  std::optional<Node> as_deque(const pickle::Value& call, Ids arguments);
  std::optional<Node> as_numpy(const pickle::Value& call, Ids arguments);
  std::optional<Node> numpy_node(const NumpyFields& fields);
  std::optional<std::string> numpy_type_at(pickle::Id id);
  std::optional<Node> as_scalar(std::string_view name, Ids arguments);
  std::optional<Node> as_path(std::string_view name, Ids arguments);
  std::optional<std::string> bytes_at(pickle::Id id);

  const pickle::Pickle* pickle_;
  std::string_view path_;
  std::uint64_t limit_;
  std::uint64_t spent_ = 0;
  std::vector<bool> is_searched_;  // Between searches, true only where there is no storage.
};

[[nodiscard]] bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names);

[[nodiscard]] std::string to_base64(std::string_view bytes);

/// The first reference to each storage, by its key. They point into the pickle.
[[nodiscard]] std::map<std::string_view, StorageReference> storage_references(
    const pickle::Pickle& pickle, std::string_view path);

}  // namespace headrace::tensors::pytorch
