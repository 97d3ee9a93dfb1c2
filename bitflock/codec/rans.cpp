#include "bitflock/codec/rans.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

constexpr std::uint64_t kLeastState = std::uint64_t{1} << 31U;
constexpr std::uint32_t kPlaceMask = (1U << kProbabilityBits) - 1;
// A value outside its table follows as the number of its bits, and those. The sign is the lowest.
constexpr int kPrefixSize = 4;
constexpr std::int32_t kLargestValue = (1 << 14) - 1;

[[noreturn]] void refuse() { throw InputError("its coded data does not fit its size"); }

}  // namespace

void RansEncoder::put_bits(std::uint32_t bits, int count) {
  if (count > 0)
    intervals_.push_back({bits << (kProbabilityBits - count), 1U << (kProbabilityBits - count)});
}

void RansEncoder::put(std::int32_t value, const Table& table) {
  if (std::abs(value) > kLargestValue) throw std::logic_error("a symbol is too large to code");
  const std::int32_t place = value - table.first;
  const bool outside = place < 0 || place >> table.shift >= table.escape();
  const std::int64_t entry = outside ? table.escape() : place >> table.shift;
  intervals_.push_back({table.starts[entry], table.starts[entry + 1] - table.starts[entry]});
  if (!outside) {
    put_bits(place & ((1 << table.shift) - 1), table.shift);
    return;
  }
  const auto folded = static_cast<std::uint32_t>(2 * std::abs(value) + (value < 0 ? 1 : 0));
  const auto used = static_cast<int>(std::bit_width(folded));
  put_bits(used, kPrefixSize);
  put_bits(folded, used);
}

// The last symbol goes in first, so that they come out in order.
std::string RansEncoder::finish() const {
  std::string reversed;
  std::uint64_t state = kLeastState;
  const auto emit = [&](std::uint64_t word) {
    for (const unsigned shift : {24U, 16U, 8U, 0U}) reversed += static_cast<char>(word >> shift);
  };
  for (const Interval& interval : intervals_ | std::views::reverse) {
    if (state >= std::uint64_t{interval.size} << (63 - kProbabilityBits)) {
      emit(state);
      state >>= 32U;
    }
    state = (state / interval.size << kProbabilityBits) + state % interval.size + interval.start;
  }
  emit(state >> 32U);
  emit(state);
  return {reversed.rbegin(), reversed.rend()};
}

RansDecoder::RansDecoder(std::string_view bytes) : rest_(bytes) {
  state_ = next_word();
  state_ |= std::uint64_t{next_word()} << 32U;
}

std::uint32_t RansDecoder::next_word() {
  if (rest_.size() < 4) refuse();
  std::uint32_t word = 0;
  for (unsigned i = 0; i < 4; ++i)
    word |= std::uint32_t{static_cast<std::uint8_t>(rest_[i])} << (8 * i);
  rest_.remove_prefix(4);
  return word;
}

void RansDecoder::pass(std::uint32_t start, std::uint32_t size) {
  state_ = size * (state_ >> kProbabilityBits) + (state_ & kPlaceMask) - start;
  if (state_ < kLeastState) state_ = state_ << 32U | next_word();
}

std::uint32_t RansDecoder::get_bits(int count) {
  if (count == 0) return 0;
  const auto bits = static_cast<std::uint32_t>(state_ & kPlaceMask) >> (kProbabilityBits - count);
  pass(bits << (kProbabilityBits - count), 1U << (kProbabilityBits - count));
  return bits;
}

std::int32_t RansDecoder::get(const Table& table) {
  const auto above = std::ranges::upper_bound(table.starts, state_ & kPlaceMask);
  const auto entry = static_cast<std::int32_t>(above - table.starts.begin() - 1);
  pass(above[-1], *above - above[-1]);
  if (entry != table.escape())
    return table.first + (entry << table.shift) + static_cast<std::int32_t>(get_bits(table.shift));
  const std::uint32_t folded = get_bits(static_cast<int>(get_bits(kPrefixSize)));
  return static_cast<std::int32_t>(folded / 2) * (folded % 2 == 0 ? 1 : -1);
}

void RansDecoder::finish() const {
  if (state_ != kLeastState || !rest_.empty()) refuse();
}

}  // namespace bitflock
