// The opcodes are those of protocols 2 to 5, under their names in Python's pickletools.

#include "bitflock/zoo/pickle.h"

#include <algorithm>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

constexpr std::size_t kMostValues = 500000;

void require_in_pickle(bool holds) {
  if (!holds) throw InputError("it is damaged or truncated");
}

void require_room(std::size_t values) {
  if (values > kMostValues)
    throw InputError("it holds more Python values than the limit of {}", kMostValues);
}

void append(std::vector<Pickle::Id>& to, const std::vector<Pickle::Id>& more) {
  require_room(to.size() + more.size());
  to.insert(to.end(), more.begin(), more.end());
}

}  // namespace

Pickle::Pickle(std::string_view& bytes) : unread_(bytes) {
  for (auto code = take_number(1); code != '.'; code = take_number(1)) {
    if (!read_literal(code) && !read_container(code) && !read_object(code) && !read_reference(code))
      throw InputError("it is damaged, or no file of torch.save (pickle opcode {:#x})", code);
    require_room(std::max({values_.size(), stack_.size(), marks_.size()}));
  }
  require_in_pickle(!stack_.empty());
  bytes = unread_;
}

std::string_view Pickle::take(std::uint64_t count) {
  require_in_pickle(count <= unread_.size());
  const std::string_view taken = unread_.substr(0, count);
  unread_.remove_prefix(count);
  return taken;
}

std::uint64_t Pickle::take_number(std::uint64_t bytes) {
  const std::string_view digits = take(bytes);
  std::uint64_t number = 0;
  digits.copy(reinterpret_cast<char*>(&number), sizeof(number));
  return number;
}

std::string Pickle::take_line() {
  std::string line(take(unread_.find('\n')));
  take(1);
  return line;
}

void Pickle::push(Value value) {
  stack_.push_back(values_.size());
  values_.push_back(std::move(value));
}

std::vector<Pickle::Id> Pickle::pop_last(std::size_t count) {
  require_in_pickle(count <= stack_.size());
  std::vector<Id> last(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
  stack_.resize(stack_.size() - count);
  return last;
}

Pickle::Id Pickle::pop() { return pop_last(1)[0]; }

std::vector<Pickle::Id> Pickle::pop_to_mark() {
  require_in_pickle(!marks_.empty());
  const std::size_t mark = marks_.back();
  marks_.pop_back();
  return pop_last(stack_.size() - mark);
}

Pickle::Value& Pickle::top() {
  require_in_pickle(!stack_.empty());
  return values_[stack_.back()];
}

bool Pickle::read_literal(unsigned char code) {
  const auto integer = [&](std::uint64_t number) {
    push({Kind::integer, static_cast<std::int64_t>(number)});
  };
  const auto text = [&](std::uint64_t length_bytes) {
    push({.kind = Kind::text, .text = std::string(take(take_number(length_bytes)))});
  };
  // clang-format off
  switch (code) {
    case 0x80: take(1); break;                                         // PROTO
    case 0x95: take(8); break;                                         // FRAME
    case 'N': case 0x88: case 0x89: case 0x8f: push({}); break;        // NONE, the booleans, EMPTY_SET
    case 'G': take(8); push({}); break;                                // BINFLOAT
    case 'K': integer(take_number(1)); break;                          // BININT1
    case 'M': integer(take_number(2)); break;                          // BININT2
    case 'J': integer(static_cast<std::int32_t>(take_number(4))); break;  // BININT
    case 0x8a: integer(take_number(take_number(1))); break;            // LONG1
    case 0x8b: integer(take_number(take_number(4))); break;            // LONG4
    case 'U': case 'C': case 0x8c: text(1); break;                     // strings and bytes
    case 'T': case 'B': case 'X': text(4); break;
    case 0x8d: case 0x8e: case 0x96: text(8); break;
    default: return false;
  }
  // clang-format on
  return true;
}

bool Pickle::read_container(unsigned char code) {
  const auto sequence = [&](std::vector<Id> items) {
    push({.kind = Kind::sequence, .items = std::move(items)});
  };
  const auto add_items = [&](const std::vector<Id>& items) { append(top().items, items); };
  const auto add_entries = [&](const std::vector<Id>& entries) { append(top().entries, entries); };
  // clang-format off
  switch (code) {
    case '(': marks_.push_back(stack_.size()); break;                  // MARK
    case ')': case ']': sequence({}); break;                           // EMPTY_TUPLE, EMPTY_LIST
    case 't': case 0x91: sequence(pop_to_mark()); break;               // TUPLE, FROZENSET
    case 0x85: case 0x86: case 0x87: sequence(pop_last(code - 0x84)); break;  // TUPLE1 to 3
    case '}': push({Kind::object}); break;                             // EMPTY_DICT
    case 'a': add_items(pop_last(1)); break;                           // APPEND
    case 'e': case 0x90: add_items(pop_to_mark()); break;              // APPENDS, ADDITEMS
    case 's': add_entries(pop_last(2)); break;                         // SETITEM
    case 'u': add_entries(pop_to_mark()); break;                       // SETITEMS
    default: return false;
  }
  // clang-format on
  return true;
}

bool Pickle::read_object(unsigned char code) {
  constexpr std::size_t kLongestName = 100;
  constexpr std::size_t kMostArguments = 16;
  const auto name_in = [&](Id id) { return values_[id].text.substr(0, kLongestName); };
  const auto arguments_in = [&](Id id) {
    const std::vector<Id>& items = values_[id].items;
    return items.size() <= kMostArguments ? items : std::vector<Id>{};
  };
  if (code == 'c') {  // GLOBAL
    const std::string module = take_line();
    push({.kind = Kind::name, .text = module + "." + take_line()});
  } else if (code == 0x93) {  // STACK_GLOBAL
    const std::vector<Id> parts = pop_last(2);
    push({.kind = Kind::name, .text = name_in(parts[0]) + "." + name_in(parts[1])});
  } else if (code == 'R' || code == 0x81 || code == 0x92) {  // REDUCE, NEWOBJ, NEWOBJ_EX
    const std::vector<Id> parts = pop_last(code == 0x92 ? 3 : 2);
    push({.kind = Kind::object, .text = name_in(parts[0]), .items = arguments_in(parts[1])});
  } else if (code == 'b') {  // BUILD: the attributes become an entry without a name
    const Id state = pop();
    push({Kind::text});
    const std::vector<Id> entry = {pop(), state};
    append(top().entries, entry);
  } else if (code == 'Q') {  // BINPERSID
    push({.kind = Kind::persistent, .items = arguments_in(pop())});
  } else {
    return false;
  }
  return true;
}

bool Pickle::read_reference(unsigned char code) {
  if (code == 'q' || code == 'r' || code == 0x94) {  // BINPUT, LONG_BINPUT, MEMOIZE
    const std::uint64_t place = code == 0x94 ? memo_.size() : take_number(code == 'q' ? 1 : 4);
    require_in_pickle(!stack_.empty());
    require_room(place);
    memo_.resize(std::max(memo_.size(), place + 1));
    memo_[place] = stack_.back();
  } else if (code == 'h' || code == 'j') {  // BINGET, LONG_BINGET
    const std::uint64_t place = take_number(code == 'h' ? 1 : 4);
    require_in_pickle(place < memo_.size());
    stack_.push_back(memo_[place]);
  } else {
    return false;
  }
  return true;
}

}  // namespace bitflock
