#include "tensors/formats/json.hpp"

#include <vector>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

namespace headrace::tensors {
namespace {

using Kind = JsonValue::Kind;

/// nlohmann's SAX interface.
class Reader {
 public:
  Reader(const std::function<void(JsonKeys, const JsonValue&)>& visit, std::size_t max_depth)
      : visit_{&visit}, keys_(max_depth) {}

  bool null() { return take({Kind::null}); }
  bool boolean(bool /*value*/) { return take({}); }
  bool number_integer(std::int64_t /*value*/) { return take({}); }
  bool number_unsigned(std::uint64_t value) { return take({Kind::natural, {}, value}); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return take({}); }
  bool string(const std::string& text) { return take({Kind::string, text}); }
  bool binary(const nlohmann::json::binary_t& /*value*/) { return take({}); }
  bool start_object(std::size_t /*size*/) { return enter(Kind::object); }
  bool start_array(std::size_t /*size*/) { return enter(Kind::array); }
  bool end_object() { return leave(); }
  bool end_array() { return leave(); }

  bool key(const std::string& text) {
    keys_[depth_ - 1] = text;
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const std::exception& /*error*/) {
    fault = fmt::format("is not valid JSON at byte {}", position);
    return false;
  }

  std::optional<std::string> fault;

 private:
  bool take(const JsonValue& value) {
    (*visit_)(std::span{keys_}.first(depth_), value);
    return true;
  }

  bool enter(Kind kind) {
    if (depth_ == keys_.size()) {
      fault = fmt::format("nests deeper than the limit of {}", depth_);
      return false;
    }
    take({kind});
    keys_[depth_++].clear();
    return true;
  }

  bool leave() {
    --depth_;
    return true;
  }

  const std::function<void(JsonKeys, const JsonValue&)>* visit_;
  std::vector<std::string> keys_;
  std::size_t depth_ = 0;
};

}  // namespace

std::optional<std::string> read_json(std::string_view text,
                                     const std::function<void(JsonKeys, const JsonValue&)>& visit,
                                     std::size_t max_depth) {
  // The parser would take it for the end.
  if (const std::size_t zero = text.find('\0'); zero != std::string_view::npos) {
    return fmt::format("is not valid JSON at byte {}", zero + 1);
  }
  Reader reader{visit, max_depth};
  nlohmann::json::sax_parse(text.begin(), text.end(), &reader);
  return reader.fault;
}

std::string json_string(std::string_view text) { return nlohmann::json(text).dump(); }

}  // namespace headrace::tensors
