#pragma once

// Python's pickles, read as data. What one would call or build is only noted, and never run.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bitflock {

class Pickle {
 public:
  using Id = std::size_t;
  enum class Kind : std::uint8_t { other, integer, text, sequence, name, object, persistent };

  struct Value {
    Kind kind = Kind::other;
    std::int64_t number = 0;
    std::string text;       // also of a name, such as "torch.FloatStorage", and of what was called
    std::vector<Id> items;  // of a sequence, the arguments of a call, or a persistent id
    std::vector<Id> entries;  // keys and values in turn: those of a dict, or an object's attributes
  };

  /// Takes one pickle from the front of the bytes. An InputError gives only the reason.
  explicit Pickle(std::string_view& bytes);

  [[nodiscard]] Id root() const { return stack_.back(); }
  [[nodiscard]] const std::vector<Value>& values() const { return values_; }
  [[nodiscard]] const Value& operator[](Id id) const { return values_[id]; }

 private:
  std::string_view take(std::uint64_t count);
  std::uint64_t take_number(std::uint64_t bytes);
  std::string take_line();
  void push(Value value);
  Id pop();
  std::vector<Id> pop_last(std::size_t count);
  std::vector<Id> pop_to_mark();
  Value& top();
  bool read_literal(unsigned char code);
  bool read_container(unsigned char code);
  bool read_object(unsigned char code);
  bool read_reference(unsigned char code);

  std::string_view unread_;
  std::vector<Value> values_;
  std::vector<Id> stack_;
  std::vector<std::size_t> marks_;
  std::vector<Id> memo_;
};

}  // namespace bitflock
