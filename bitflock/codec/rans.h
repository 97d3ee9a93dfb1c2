#pragma once

// Range asymmetric numeral systems, with a state of 64 bits and words of 32.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bitflock {

inline constexpr int kProbabilityBits = 20;

/// How likely each whole number is. Entry i stands for the 2^shift values from first + i 2^shift
/// on, and the last entry for all that lie outside.
struct Table {
  std::int32_t first = 0;
  int shift = 0;
  std::vector<std::uint32_t> starts;  // rising from 0 to 2^kProbabilityBits, one more than entries

  [[nodiscard]] std::int64_t escape() const { return std::ssize(starts) - 2; }
};

class RansEncoder {
 public:
  void put(std::int32_t value, const Table& table);
  [[nodiscard]] std::string finish() const;

 private:
  struct Interval {
    std::uint32_t start;
    std::uint32_t size;
  };
  void put_bits(std::uint32_t bits, int count);

  std::vector<Interval> intervals_;
};

/// Throws an InputError where the bytes cannot be what an encoder wrote.
class RansDecoder {
 public:
  explicit RansDecoder(std::string_view bytes);

  std::int32_t get(const Table& table);
  void finish() const;

 private:
  std::uint32_t next_word();
  void pass(std::uint32_t start, std::uint32_t size);
  std::uint32_t get_bits(int count);

  std::string_view rest_;
  std::uint64_t state_ = 0;
};

}  // namespace bitflock
