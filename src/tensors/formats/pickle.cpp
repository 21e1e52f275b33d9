#include "tensors/formats/pickle.hpp"

#include <algorithm>
#include <bit>
#include <exception>
#include <limits>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/formats/entry.hpp"

namespace headrace::tensors::pickle {
namespace {

/// Named as in Python's `pickletools`. Those that only protocol 0 writes are absent.
enum class Opcode : unsigned char {
  mark = '(',
  empty_tuple = ')',
  stop = '.',
  pop = '0',
  pop_mark = '1',
  dup = '2',
  binbytes = 'B',
  short_binbytes = 'C',
  binfloat = 'G',
  text_int = 'I',
  binint = 'J',
  binint1 = 'K',
  text_long = 'L',
  binint2 = 'M',
  null = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binstring = 'T',
  short_binstring = 'U',
  binunicode = 'X',
  empty_list = ']',
  append = 'a',
  build = 'b',
  global = 'c',
  appends = 'e',
  binget = 'h',
  long_binget = 'j',
  obj = 'o',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_dict = '}',
  proto = 0x80,
  newobj,
  ext1,
  ext2,
  ext4,
  tuple1,
  tuple2,
  tuple3,
  newtrue,
  newfalse,
  long1,
  long4,
  short_binunicode,
  binunicode8,
  binbytes8,
  empty_set,
  additems,
  frozenset,
  newobj_ex,
  stack_global,
  memoize,
  frame,
  bytearray8,
};

/// The bytes have ended, though the pickle has not.
struct Unfinished : std::exception {};

/// From little-endian two's complement.
Value integer_from(std::string bytes) {
  const bool is_negative = !bytes.empty() && static_cast<unsigned char>(bytes.back()) >= 0x80;
  if (bytes.size() <= sizeof(std::int64_t)) {
    bytes.resize(sizeof(std::int64_t), is_negative ? '\xff' : '\0');
    return {.kind = Kind::integer,
            .number = std::bit_cast<std::int64_t>(little_endian_at(bytes, 0, bytes.size()))};
  }
  constexpr std::string_view hex_digits = "0123456789abcdef";
  std::string text;
  unsigned carry = 1;
  for (const char each : bytes) {
    unsigned byte = static_cast<unsigned char>(each);
    if (is_negative) {
      byte = (byte ^ 0xffU) + carry;
      carry = byte >> 8;
    }
    text += {hex_digits[byte & 0xfU], hex_digits[(byte >> 4) & 0xfU]};
  }
  text.resize(std::max<std::size_t>(text.find_last_not_of('0') + 1, 1));
  text += is_negative ? "x0-" : "x0";
  std::ranges::reverse(text);
  return {.kind = Kind::big_integer, .text = std::move(text)};
}

/// Protocol 1 writes booleans, and integers beyond 32 bits, in decimal.
std::optional<Value> decimal_from(std::string_view text) {
  constexpr std::size_t most_digits = 80;  // The conversion takes quadratic time.
  if (text == "00" || text == "01") return Value{.kind = Kind::boolean, .number = text[1] - '0'};
  if (text.ends_with('L')) text.remove_suffix(1);
  if (const auto small = base::parse_integer<std::int64_t>(text)) {
    return Value{.kind = Kind::integer, .number = *small};
  }
  const bool is_negative = text.starts_with('-');
  text.remove_prefix(is_negative ? 1 : 0);
  if (text.empty() || text.size() > most_digits ||
      text.find_first_not_of("0123456789") != std::string_view::npos) {
    return std::nullopt;
  }
  std::string bytes(most_digits / 2, '\0');
  for (const char digit : text) {
    auto carry = static_cast<unsigned>(digit - '0');
    for (char& byte : bytes) {
      carry += 10U * static_cast<unsigned char>(byte);
      byte = static_cast<char>(carry & 0xffU);
      carry >>= 8;
    }
  }
  Value value = integer_from(std::move(bytes));
  if (is_negative) value.text = "-" + value.text;
  return value;
}

/// The pickle's stack machine.
class Machine {
 public:
  Machine(std::string_view bytes, std::string_view path) : bytes_{bytes}, path_{path} {
    values_.emplace_back();
  }

  Pickle run() && {
    while (true) {
      if (++opcodes_ > max_opcodes) throw too_large(max_opcodes, "opcodes");
      const auto opcode = static_cast<Opcode>(number(1));
      if (opcode == Opcode::stop) break;
      if (!run_scalar(opcode) && !run_container(opcode) && !run_object(opcode) &&
          !run_control(opcode)) {
        throw fault(fmt::format("the opcode {:#04x} is unknown, or of protocol 0",
                                static_cast<unsigned>(opcode)));
      }
    }
    const Id root = pop();
    return {std::move(values_), root, position_};
  }

 private:
  static constexpr Id unset = std::numeric_limits<Id>::max();

  // Each of these gives whether the opcode is one of its own.
  bool run_scalar(Opcode opcode) {
    switch (opcode) {
      case Opcode::null: stack_.push_back(none); break;
      case Opcode::newtrue: push({.kind = Kind::boolean, .number = 1}); break;
      case Opcode::newfalse: push({.kind = Kind::boolean}); break;
      case Opcode::binint: push(integer_from(std::string{take(4)})); break;
      case Opcode::binint1: push_natural(1); break;
      case Opcode::binint2: push_natural(2); break;
      case Opcode::long1: push(integer_from(std::string{take(number(1))})); break;
      case Opcode::long4: push(integer_from(std::string{take(number(4))})); break;
      case Opcode::text_int:
      case Opcode::text_long: push_decimal(); break;
      case Opcode::binfloat:
        push({.kind = Kind::real,
              .number = std::bit_cast<std::int64_t>(__builtin_bswap64(number(8)))});
        break;
      // `torch.load` takes Python 2's strings for UTF-8.
      case Opcode::short_binstring:
      case Opcode::short_binunicode: push_text(Kind::string, 1); break;
      case Opcode::binstring:
      case Opcode::binunicode: push_text(Kind::string, 4); break;
      case Opcode::binunicode8: push_text(Kind::string, 8); break;
      case Opcode::short_binbytes: push_text(Kind::bytes, 1); break;
      case Opcode::binbytes: push_text(Kind::bytes, 4); break;
      case Opcode::binbytes8: push_text(Kind::bytes, 8); break;
      case Opcode::bytearray8: push_text(Kind::bytearray, 8); break;
      default: return false;
    }
    return true;
  }

  bool run_container(Opcode opcode) {
    switch (opcode) {
      case Opcode::empty_tuple: push({.kind = Kind::tuple}); break;
      case Opcode::empty_list: push({.kind = Kind::list}); break;
      case Opcode::empty_dict: push({.kind = Kind::dict}); break;
      case Opcode::empty_set: push({.kind = Kind::set}); break;
      case Opcode::tuple1: push({.kind = Kind::tuple, .items = pop_items(1)}); break;
      case Opcode::tuple2: push({.kind = Kind::tuple, .items = pop_items(2)}); break;
      case Opcode::tuple3: push({.kind = Kind::tuple, .items = pop_items(3)}); break;
      case Opcode::tuple: push({.kind = Kind::tuple, .items = pop_to_mark()}); break;
      case Opcode::frozenset: push({.kind = Kind::frozenset, .items = pop_to_mark()}); break;
      case Opcode::append: extend(Kind::list, pop_items(1)); break;
      case Opcode::appends: extend(Kind::list, pop_to_mark()); break;
      case Opcode::setitem: extend(Kind::dict, pop_items(2)); break;
      case Opcode::setitems: extend(Kind::dict, pop_to_mark()); break;
      case Opcode::additems: extend(Kind::set, pop_to_mark()); break;
      default: return false;
    }
    return true;
  }

  bool run_object(Opcode opcode) {
    switch (opcode) {
      case Opcode::global: {
        const std::string_view module = line();
        push_global(module, line());
        break;
      }
      case Opcode::stack_global: {
        const std::string& name = pop_string();
        push_global(pop_string(), name);
        break;
      }
      case Opcode::ext1: push_extension(1); break;
      case Opcode::ext2: push_extension(2); break;
      case Opcode::ext4: push_extension(4); break;
      case Opcode::reduce:
      case Opcode::newobj: push_call({}); break;
      case Opcode::newobj_ex: push_call(pop_items(1)); break;
      case Opcode::obj: push_old_instance(); break;
      case Opcode::build: set_state(pop()); break;
      case Opcode::binpersid: push({.kind = Kind::persistent, .arguments = pop()}); break;
      default: return false;
    }
    return true;
  }

  bool run_control(Opcode opcode) {
    switch (opcode) {
      case Opcode::proto:
        if (number(1) > 5) throw fault("its protocol is later than 5");
        break;
      case Opcode::frame: take(8); break;
      case Opcode::mark: marks_.push_back(static_cast<Id>(stack_.size())); break;
      case Opcode::pop: pop(); break;
      case Opcode::pop_mark: pop_to_mark(); break;
      case Opcode::dup: stack_.push_back(top()); break;
      case Opcode::binput: remember(number(1)); break;
      case Opcode::long_binput: remember(number(4)); break;
      case Opcode::memoize: remember(memo_.size()); break;
      case Opcode::binget: recall(number(1)); break;
      case Opcode::long_binget: recall(number(4)); break;
      default: return false;
    }
    return true;
  }

  [[nodiscard]] Error fault(std::string_view what) const {
    return format_error(path_,
                        fmt::format("its pickle is damaged before byte {}: {}", position_, what));
  }

  [[nodiscard]] Error too_large(std::uint64_t limit, std::string_view unit) const {
    return format_error(path_, fmt::format("its pickle passes the limit of {} {}", limit, unit),
                        "Save long lists of numbers as tensors, or the model in shards");
  }

  std::string_view take(std::uint64_t size) {
    if (size > bytes_.size() - position_) throw Unfinished{};
    return bytes_.substr(std::exchange(position_, position_ + size), size);
  }

  std::uint64_t number(std::size_t size) { return little_endian_at(take(size), 0, size); }

  std::string_view line() {
    const std::string_view text = take(bytes_.find('\n', position_) - position_);
    take(1);
    return text;
  }

  void push(Value value) {
    if (values_.size() == max_values) throw too_large(max_values, "values");
    stack_.push_back(static_cast<Id>(values_.size()));
    values_.push_back(std::move(value));
  }

  void push_natural(std::size_t size) {
    push({.kind = Kind::integer, .number = static_cast<std::int64_t>(number(size))});
  }

  void push_decimal() {
    std::optional<Value> value = decimal_from(line());
    if (!value) throw fault("a decimal number is malformed or too long");
    push(std::move(*value));
  }

  void push_text(Kind kind, std::size_t length_size) {
    push({.kind = kind, .text = std::string{take(number(length_size))}});
  }

  void push_global(std::string_view module, std::string_view name) {
    // One remembered string can be made into any number of names.
    name_bytes_ += module.size() + name.size();
    if (name_bytes_ > max_size) throw too_large(max_size, "bytes of names");
    if (module == "__builtin__") module = "builtins";
    if (module == "copy_reg") module = "copyreg";
    push({.kind = Kind::global, .text = fmt::format("{}.{}", module, name)});
  }

  void push_extension(std::size_t size) {
    push_global("copyreg", fmt::format("extension{}", number(size)));
  }

  void push_call(std::vector<Id> keywords) {
    const Id arguments = pop();
    if (values_[arguments].kind != Kind::tuple) throw fault("a call's arguments are no tuple");
    push({.kind = Kind::call,
          .callee = pop(),
          .arguments = arguments,
          .items = std::move(keywords)});
  }

  /// Of a class of Python 2, which comes before its arguments.
  void push_old_instance() {
    std::vector<Id> items = pop_to_mark();
    if (items.empty()) throw fault("an instance has no class");
    stack_.push_back(items.front());
    items.erase(items.begin());
    push({.kind = Kind::tuple, .items = std::move(items)});
    push_call({});
  }

  void set_state(Id state) {
    Value& object = values_[top()];
    if (object.kind != Kind::call) throw fault("it sets the attributes of what is no object");
    object.state = state;
  }

  void extend(Kind kind, const std::vector<Id>& items) {
    Value& container = values_[top()];
    if (container.kind != kind && container.kind != Kind::call) {
      throw fault("it adds items to what cannot hold them");
    }
    if (kind == Kind::dict && items.size() % 2 != 0) throw fault("a key has no value");
    container.items.insert(container.items.end(), items.begin(), items.end());
  }

  /// What lies below the last mark is out of reach.
  void require_items(std::size_t count) const {
    if (stack_.size() < count + (marks_.empty() ? 0 : marks_.back())) {
      throw fault("its stack is empty");
    }
  }

  [[nodiscard]] Id top() const {
    require_items(1);
    return stack_.back();
  }

  Id pop() {
    const Id id = top();
    stack_.pop_back();
    return id;
  }

  const std::string& pop_string() {
    const Value& value = values_[pop()];
    if (value.kind != Kind::string) throw fault("a name is no string");
    return value.text;
  }

  std::vector<Id> pop_items(std::size_t count) {
    require_items(count);
    std::vector<Id> items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  std::vector<Id> pop_to_mark() {
    if (marks_.empty()) throw fault("a mark is missing");
    std::vector<Id> items = pop_items(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  void remember(std::uint64_t index) {
    // Picklers count their entries up from 0 or 1, so a larger index would only waste memory.
    if (index > opcodes_) throw fault("an index of its memo is too large");
    if (index >= memo_.size()) memo_.resize(index + 1, unset);
    memo_[index] = top();
  }

  void recall(std::uint64_t index) {
    if (index >= memo_.size() || memo_[index] == unset) throw fault("its memo lacks an entry");
    stack_.push_back(memo_[index]);
  }

  std::string_view bytes_;
  std::string_view path_;
  std::size_t position_ = 0;
  std::size_t opcodes_ = 0;
  std::uint64_t name_bytes_ = 0;
  std::deque<Value> values_;
  std::vector<Id> stack_;
  std::vector<Id> marks_;  // Heights of the stack.
  std::vector<Id> memo_;
};

}  // namespace

std::optional<Pickle> read(std::string_view bytes, std::string_view path) try {
  return Machine{bytes, path}.run();
} catch (const Unfinished&) {
  return std::nullopt;
}

}  // namespace headrace::tensors::pickle
