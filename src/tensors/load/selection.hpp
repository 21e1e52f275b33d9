#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/model.hpp>

namespace headrace::tensors {

struct SelectedTensor {
  TensorInfo result;  ///< How it will arrive, under the name that was asked for.
  TensorRead read;    ///< It has no memory until the caller gives it some.
  int place = 0;      ///< What `Selection::place` has assigned to it.
  std::optional<std::size_t> alias_of{};  ///< An earlier one, whose memory serves this name too.
};

/// Decides what a load takes of a model, and in which shape, type and place. The steps are declared
/// in the order in which they apply. It does no I/O.
class Selection {
 public:
  template <typename Value>
  using ByName = std::map<std::string, Value, std::less<>>;

  explicit Selection(Model model) : model_{std::move(model)} {}

  /// Keeps the names below a key, and strips it from them. "model" and "model." are the same key,
  /// and "" keeps all. Throws `no_tensor` if no name is below it, unless `may_keep_none`.
  void strip_prefix(std::string_view prefix, bool may_keep_none = false);

  /// Throws `invalid_argument` if two names become one. The keys of a map must all be names.
  /// The later steps take and give the new names, and only the reads keep the model's.
  void rename(const std::function<std::string(std::string_view)>& new_name);
  void rename(const ByName<std::string>& new_names);

  /// A name may be added many times. Throws as `at` and `bytes_of` do.
  const SelectedTensor& add(std::string_view name, Slice slice = {},
                            std::optional<DType> dtype = {});

  /// Adds the stored names, in the order of the model or of its files, and then the tied ones.
  /// With `accepts`, only those for which it holds.
  void add_all(bool in_file_order, const std::function<bool(std::string_view)>& accepts = {});

  /// These must be among the `names`, though they need not have been added.
  void slice(const ByName<Slice>& slices);
  void cast(const ByName<DType>& dtypes);

  /// Casts the tensors of the type's family: the floats, the integers or the complex ones.
  void cast_family(DType dtype);

  /// Applies a device map. Its keys are names, prefixes of names before a dot, or "", and the
  /// longest wins. `place_for` is called once for each key that is used.
  void place(const std::set<std::string, std::less<>>& keys,
             const std::function<int(std::string_view key)>& place_for);

  /// Reads a tied name that is stored too from the tensor that it is tied to, so that the two share
  /// one read of storage.
  void follow_ties();

  /// Follows the ties, and makes each tied name an alias of the first that would arrive alike and
  /// in the same place.
  void find_aliases();

  /// Parts that each take at most `limit` bytes of memory, or have one tensor. An alias comes
  /// directly after its tensor.
  [[nodiscard]] std::vector<Selection> split(std::uint64_t limit) const;

  /// The names that can be added: those of the stored tensors, and then the tied ones.
  [[nodiscard]] std::vector<std::string_view> names() const;

  /// As those of `Model`, for the new names. The tensor has the name that it is stored under.
  [[nodiscard]] const TensorInfo* find(std::string_view name) const noexcept;
  [[nodiscard]] const TensorInfo& at(std::string_view name) const;

  /// What the model calls the tensor. Throws as `at` does.
  [[nodiscard]] std::string_view model_name(std::string_view name) const;

  [[nodiscard]] const Model& model() const noexcept { return model_; }
  [[nodiscard]] std::span<SelectedTensor> tensors() noexcept { return tensors_; }
  [[nodiscard]] std::span<const SelectedTensor> tensors() const noexcept { return tensors_; }

 private:
  struct Renaming;
  using NewName = std::function<std::optional<std::string>(std::string_view)>;

  /// Leaves out the names for which `new_name` gives nothing.
  void map_names(const NewName& new_name);
  /// For one of the model's own names. Nothing if it was left out.
  [[nodiscard]] std::optional<std::string_view> new_name_of(std::string_view own) const;
  void update(SelectedTensor& tensor) const;

  Model model_;
  std::shared_ptr<const Renaming> renaming_;  ///< Null while the names are the model's own.
  std::vector<SelectedTensor> tensors_;
};

/// The memory that a tensor counts for in a budget. Allocators round small ones up.
[[nodiscard]] std::uint64_t memory_cost(const TensorInfo& tensor) noexcept;

}  // namespace headrace::tensors
