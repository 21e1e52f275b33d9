#include "tensors/formats/parts.hpp"

#include <algorithm>
#include <bit>
#include <deque>
#include <map>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/formats/json.hpp"

namespace headrace::tensors::parts {
namespace {

constexpr std::uint64_t record_version = 1;
constexpr std::size_t max_cut_axes = 8;
constexpr std::size_t max_keys = 64;
constexpr std::uint64_t max_list_gaps = 1 << 20;

bool lies_within(const Shape& whole, const Box& part) {
  if (part.offset.size() != whole.size() || part.shape.size() != whole.size()) return false;
  for (std::size_t axis = 0; axis < whole.size(); ++axis) {
    if (part.shape[axis] > whole[axis] || part.offset[axis] > whole[axis] - part.shape[axis]) {
      return false;
    }
  }
  return true;
}

void append_json(std::string& list, std::string_view item) {
  list.append(list.empty() ? "" : ",").append(item);
}

std::string text_of(const Keys::value_type& key) {
  const auto* const index = std::get_if<std::uint64_t>(&key);
  return index != nullptr ? std::to_string(*index) : std::get<std::string>(key);
}

std::string json_of(const Keys::value_type& key) {
  return std::holds_alternative<std::string>(key) ? json_string(text_of(key)) : text_of(key);
}

Keys keys_of(const Item& item) {
  std::string joined;
  for (const auto& key : item.keys) joined.append(text_of(key)).append(".");
  const bool is_usable = joined == item.name + "." && item.keys.size() <= max_keys &&
                         std::holds_alternative<std::string>(item.keys.front());
  return is_usable ? item.keys : Keys{item.name};
}

/// Puts items back into the dicts and lists that their keys stand for.
class Nesting {
 public:
  explicit Nesting(std::string_view path) : path_{path} {}

  void add(const Item& item) {
    std::size_t place = 0;
    for (const auto& key : keys_of(item)) place = child_of(place, key, item);
    if (places_[place].node || !places_[place].children.empty()) throw clash(item);
    places_[place].node =
        item.value ? *item.value : fmt::format(R"({{"tensor":{}}})", json_string(item.name));
  }

  [[nodiscard]] std::string json(std::size_t number = 0) {
    const Place& place = places_[number];
    if (place.node) return *place.node;
    std::string nodes;
    if (!place.is_list()) {
      for (const auto child : place.in_order) {
        append_json(nodes, fmt::format("[{},{}]", json_of(child->first), json(child->second)));
      }
      return fmt::format(R"({{"dict":[{}]}})", nodes);
    }
    // An empty dict gives no item, and so leaves a gap in its list.
    std::uint64_t next = 0;
    for (const auto& [key, child] : place.children) {
      for (; next++ < std::get<std::uint64_t>(key); append_json(nodes, "null")) {
        if (++gaps_ > max_list_gaps) throw format_error(path_, "its lists have too many gaps");
      }
      append_json(nodes, json(child));
    }
    return fmt::format("[{}]", nodes);
  }

 private:
  struct Place {
    using Children = std::map<Keys::value_type, std::size_t>;

    std::optional<std::string> node{};
    Children children{};
    std::vector<Children::const_iterator> in_order{};

    [[nodiscard]] bool is_list() const {
      return !children.empty() && std::holds_alternative<std::uint64_t>(children.begin()->first);
    }
  };

  std::size_t child_of(std::size_t number, const Keys::value_type& key, const Item& item) {
    Place& place = places_[number];
    const bool is_index = std::holds_alternative<std::uint64_t>(key);
    if (place.node || (!place.children.empty() && place.is_list() != is_index)) throw clash(item);
    const auto [child, is_new] = place.children.try_emplace(key, places_.size());
    if (is_new) {
      place.in_order.emplace_back(child);
      places_.emplace_back();
    }
    return child->second;
  }

  [[nodiscard]] Error clash(const Item& item) const {
    return format_error(path_,
                        fmt::format("the ranks nest {} in different ways", quote_name(item.name)));
  }

  std::string_view path_;
  std::deque<Place> places_{1};
  std::uint64_t gaps_ = 0;
};

}  // namespace

std::string stored_name(std::string_view name, const Shape& whole, const Box& part) {
  if (part.shape == whole && std::ranges::count(part.offset, 0U) == std::ssize(whole)) {
    return std::string{name};
  }
  std::string ranges;
  for (std::size_t axis = 0; axis < std::min(part.offset.size(), part.shape.size()); ++axis) {
    append_json(ranges,
                fmt::format("{}:{}", part.offset[axis], part.offset[axis] + part.shape[axis]));
  }
  return fmt::format("{}[{}]", name, ranges);
}

std::optional<std::pair<std::string_view, Box>> parse_name(std::string_view stored) {
  const std::size_t open = stored.rfind('[');
  if (open == std::string_view::npos || !stored.ends_with(']')) return std::nullopt;
  Box part;
  for (const auto range : base::split(stored.substr(open + 1, stored.size() - open - 2), ',')) {
    const auto bounds = base::split(range, ':');
    if (bounds.size() != 2) return std::nullopt;
    const auto start = base::parse_integer<std::uint64_t>(bounds[0]);
    const auto stop = base::parse_integer<std::uint64_t>(bounds[1]);
    if (!start || !stop || *stop < *start) return std::nullopt;
    part.offset.push_back(*start);
    part.shape.push_back(*stop - *start);
  }
  return std::pair{stored.substr(0, open), std::move(part)};
}

// Let each corner stand for all the elements from there on. A box is then the sum of its corners,
// with alternating signs, and no two sets of boxes have the same sum unless they cover alike. So
// the parts tile the tensor if all corners cancel but the origin, and no two need be compared.
std::optional<std::string> tiling_fault(const Shape& whole, std::span<const Box> parts) {
  std::map<Shape, std::int64_t> corners;
  if (std::ranges::count(whole, 0U) == 0) corners[Shape(whole.size())] = -1;
  for (const Box& part : parts) {
    if (std::ranges::count(part.shape, 0U) > 0) continue;
    if (!lies_within(whole, part)) return "has a part that lies outside it";
    std::vector<std::size_t> cut_axes;
    for (std::size_t axis = 0; axis < whole.size(); ++axis) {
      if (part.offset[axis] + part.shape[axis] < whole[axis]) cut_axes.push_back(axis);
    }
    if (cut_axes.size() > max_cut_axes) {
      return fmt::format("is cut along more than {} axes", max_cut_axes);
    }
    for (unsigned far_sides = 0; far_sides < 1U << cut_axes.size(); ++far_sides) {
      Shape corner = part.offset;
      for (std::size_t i = 0; i < cut_axes.size(); ++i) {
        if (((far_sides >> i) & 1U) != 0) corner[cut_axes[i]] += part.shape[cut_axes[i]];
      }
      const auto sum = corners.try_emplace(std::move(corner)).first;
      sum->second += std::popcount(far_sides) % 2 == 0 ? 1 : -1;
      if (sum->second == 0) corners.erase(sum);
    }
  }
  if (corners.empty()) return std::nullopt;
  const auto& [element, excess] = *corners.begin();
  return fmt::format("has {} with the element {}", excess < 0 ? "no part" : "several parts",
                     format_shape(element));
}

Metadata format_records(const Record& record, std::span<const Item> items, std::string_view path) {
  std::string shapes;
  for (const auto& [name, shape] : record.shapes) {
    append_json(shapes, json_string(name) + ":" + format_shape(shape));
  }
  Nesting nesting{path};
  std::string values;
  for (const Item& item : items) {
    nesting.add(item);
    if (!item.value) continue;
    std::string keys;
    for (const auto& key : keys_of(item)) append_json(keys, json_of(key));
    append_json(values, fmt::format("[{}]", keys));
  }
  const std::string checksum = record.checksum ? std::to_string(*record.checksum) : "null";
  return {
      {record_key, fmt::format(R"({{"version":{},"checksum":{},"shapes":{{{}}},"values":[{}]}})",
                               record_version, checksum, shapes, values)},
      {"headrace.checkpoint",
       fmt::format(R"({{"version":3,"structure":{},"modules":null,"ties":{{}},)"
                   R"("axis_orders":{{}},"device":"host","elsewhere":{{}}}})",
                   nesting.json())}};
}

Record parse_record(std::string_view json, std::string_view path) {
  using Kind = JsonValue::Kind;
  Record record;
  std::uint64_t version = 0;
  bool has_only_shapes = true;
  std::optional<std::string> fault = read_json(json, [&](JsonKeys keys, const JsonValue& value) {
    if (keys.size() == 1 && keys[0] == "version") version = value.natural;
    if (keys.size() == 1 && keys[0] == "checksum" && value.kind == Kind::natural) {
      record.checksum = static_cast<std::uint32_t>(value.natural);
    }
    if (keys.size() < 2 || keys[0] != "shapes") return;
    has_only_shapes &= value.kind == (keys.size() == 2 ? Kind::array : Kind::natural);
    if (keys.size() == 2) record.shapes.emplace_back(keys[1], Shape{});
    if (keys.size() == 3) record.shapes.back().second.push_back(value.natural);
  });
  if (!fault && version != record_version) {
    throw format_error(path, fmt::format("its {} is of version {}", record_key, version),
                       "Load it with a later Headrace");
  }
  if (!fault && !has_only_shapes) fault = "has a malformed shape";
  if (fault) throw format_error(path, fmt::format("its {} {}", record_key, *fault));
  return record;
}

}  // namespace headrace::tensors::parts
