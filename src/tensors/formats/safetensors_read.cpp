#include <algorithm>
#include <array>
#include <utility>

#include <fmt/core.h>

#include "tensors/dtype_table.hpp"
#include "tensors/formats/json.hpp"
#include "tensors/formats/safetensors.hpp"
#include "tensors/formats/safetensors_checksums.hpp"

namespace headrace::tensors::safetensors {
namespace {

using Kind = JsonValue::Kind;

/// Builds the entries as the values pass. An entry is checked as soon as the next begins.
class Parser {
 public:
  Parser(std::string_view path, std::uint64_t data_start) : path_{path}, data_start_{data_start} {}

  void take(JsonKeys keys, const JsonValue& value) {
    if (keys.empty()) {
      if (value.kind != Kind::object) throw format_error(path_, "its header is not a JSON object");
    } else if (keys[0] == metadata_key) {
      take_metadata(keys, value);
    } else if (keys.size() == 1) {
      end_tensor();
      tensor_ = Tensor{.info = {.name = keys[0]}};
      require(value.kind == Kind::object, "is not described by an object");
    } else if (keys[1] == "dtype") {
      take_dtype(value);
    } else if (keys[1] == "shape") {
      take_list(keys, value, tensor_->has_shape, tensor_->info.shape);
    } else if (keys[1] == "data_offsets") {
      take_list(keys, value, tensor_->has_offsets, offsets_);
    }
  }

  Header finish() && {
    end_tensor();
    return std::move(header_);
  }

  /// For a message about the text that follows.
  [[nodiscard]] std::string whereabouts() const {
    return tensor_ ? fmt::format(", at or after the tensor {}", quote_name(tensor_->info.name))
                   : "";
  }

 private:
  struct Tensor {
    TensorInfo info;
    bool has_dtype = false;
    bool has_shape = false;
    bool has_offsets = false;
  };

  [[nodiscard]] Error fault(std::string_view what) const {
    return format_error(path_,
                        fmt::format("the tensor {} {}", quote_name(tensor_->info.name), what));
  }

  void require(bool holds, std::string_view otherwise) const {
    if (!holds) throw fault(otherwise);
  }

  void take_metadata(JsonKeys keys, const JsonValue& value) {
    if (keys.size() == 1 && std::exchange(has_metadata_, true)) {
      throw format_error(path_, "its header has metadata twice");
    }
    if (keys.size() == 2 && value.kind == Kind::string) {
      header_.metadata[keys[1]] = value.text;
    } else if (keys.size() > 1 || (value.kind != Kind::object && value.kind != Kind::null)) {
      throw format_error(path_, "its metadata does not map strings to strings");
    }
  }

  void take_dtype(const JsonValue& value) {
    require(!std::exchange(tensor_->has_dtype, true), "has its dtype twice");
    const auto dtype = find_dtype(&DTypeTraits::safetensors_name, value.text);
    if (!dtype) throw fault(fmt::format("has the unknown dtype {}", quote_name(value.text)));
    tensor_->info.dtype = *dtype;
  }

  void take_list(JsonKeys keys, const JsonValue& value, bool& is_seen, Shape& list) const {
    const bool is_start = keys.size() == 2;
    if (value.kind != (is_start ? Kind::array : Kind::natural)) {
      throw fault(fmt::format("has something other than whole numbers from 0 as its {}", keys[1]));
    }
    if (is_start) {
      if (std::exchange(is_seen, true)) throw fault(fmt::format("has its {} twice", keys[1]));
      list.clear();
    } else if (list.size() == max_rank) {
      throw fault(
          fmt::format("has more than the limit of {} numbers in its {}", max_rank, keys[1]));
    } else {
      list.push_back(value.natural);
    }
  }

  void end_tensor() {
    if (!tensor_) return;
    TensorInfo& info = tensor_->info;
    require(tensor_->has_dtype, "has no dtype");
    require(tensor_->has_shape, "has no shape");
    require(tensor_->has_offsets && offsets_.size() == 2, "does not have two data_offsets");
    require(offsets_[0] <= offsets_[1], "ends before it begins");
    require(offsets_[1] >> 62 == 0, "ends beyond the size that a file can have");
    const auto bits = count_bits(info.shape, bits_of(info.dtype));
    if (!bits) throw fault(fmt::format("has a shape that overflows: {}", format_shape(info.shape)));
    require(*bits % 8 == 0, "does not fill a whole number of bytes");
    info.offset = data_start_ + offsets_[0];
    info.bytes = offsets_[1] - offsets_[0];
    if (info.bytes != *bits / 8) {
      throw fault(fmt::format("spans {} bytes, but {} of shape {} takes {}", info.bytes,
                              to_string(info.dtype), format_shape(info.shape), *bits / 8));
    }
    header_.entries.push_back({std::move(info)});
    tensor_.reset();
  }

  std::string_view path_;
  std::uint64_t data_start_;
  Header header_;
  bool has_metadata_ = false;
  std::optional<Tensor> tensor_;
  Shape offsets_;
};

void check_tiling(std::span<const Entry> entries, std::uint64_t data_start, std::uint64_t file_size,
                  std::string_view path) {
  std::vector<const TensorInfo*> order;
  order.reserve(entries.size());
  for (const Entry& entry : entries) order.push_back(&entry.info);
  const auto place = [](const TensorInfo* info) { return std::pair{info->offset, info->bytes}; };
  if (!std::ranges::is_sorted(order, {}, place)) std::ranges::sort(order, {}, place);

  std::uint64_t end = data_start;
  const TensorInfo* previous = nullptr;
  for (const TensorInfo* info : order) {
    if (info->offset < end) {
      throw format_error(path, fmt::format("the tensors {} and {} overlap",
                                           quote_name(previous->name), quote_name(info->name)));
    }
    if (info->offset + info->bytes > file_size) {
      throw cut_short(path, file_size, "the tensor " + quote_name(info->name),
                      info->offset + info->bytes);
    }
    if (info->offset > end) {
      throw format_error(path, fmt::format("there is a hole of {} bytes before the tensor {}",
                                           info->offset - end, quote_name(info->name)));
    }
    end += info->bytes;
    previous = info;
  }
  if (end < file_size) {
    throw format_error(
        path, fmt::format("it has {} trailing bytes that belong to no tensor", file_size - end));
  }
}

}  // namespace

std::uint64_t header_size(std::string_view start, std::uint64_t file_size, std::string_view path) {
  if (start.size() < length_size) throw cut_short(path, file_size, "any header", length_size + 2);
  const std::uint64_t size = little_endian_at(start, 0, length_size);
  if (size > max_header_size) {
    throw format_error(path, fmt::format("its header is too large: {} bytes, with a limit of {}",
                                         size, max_header_size));
  }
  if (length_size + size > file_size) {
    throw cut_short(path, file_size, "its header", length_size + size);
  }
  return size;
}

Header parse(std::string_view json, std::uint64_t file_size, std::string_view path) {
  require_intact(json, path);
  const std::uint64_t data_start = length_size + json.size();
  Parser parser{path, data_start};
  const auto fault =
      read_json(json, [&](JsonKeys keys, const JsonValue& value) { parser.take(keys, value); });
  if (fault) throw format_error(path, fmt::format("its header {}{}", *fault, parser.whereabouts()));
  Header header = std::move(parser).finish();
  check_tiling(header.entries, data_start, file_size, path);
  take_checksums(json, header);
  return header;
}

}  // namespace headrace::tensors::safetensors
