#include "bitflock/base/random.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

namespace bitflock {
namespace {

// One step of SplitMix64.
std::uint64_t mix(std::uint64_t bits) {
  bits += 0x9e3779b97f4a7c15U;
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

}  // namespace

Key::Key(std::uint64_t seed) : bits_(mix(seed)) {}

Key Key::with(std::int64_t counter) const {
  return Key(bits_ ^ (static_cast<std::uint64_t>(counter) * 0xd1342543de82ef95U));
}

Key Key::with(Purpose purpose) const { return with(-1 - static_cast<std::int64_t>(purpose)); }

Key Key::with(std::string_view name) const {
  return Key(XXH3_64bits_withSeed(name.data(), name.size(), bits_));
}

std::int64_t Random::below(std::int64_t bound) {
  return static_cast<std::int64_t>(next() % static_cast<std::uint64_t>(bound));
}

double Random::uniform() { return static_cast<double>(next() >> 11U) * 0x1p-53; }

double Random::normal() {
  const double radius = std::sqrt(-2 * std::log(1 - uniform()));
  return radius * std::cos(2 * std::numbers::pi * uniform());
}

std::int64_t permuted(Key key, std::int64_t count, std::int64_t index) {
  // A Feistel network permutes a power of four; walking its cycle brings the value into range.
  constexpr int kRounds = 6;
  const auto limit = static_cast<std::uint64_t>(count);
  const auto half = std::max(2U, (static_cast<unsigned>(std::bit_width(limit)) + 1) / 2);
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  auto value = static_cast<std::uint64_t>(index);
  do {
    for (int round = 0; round < kRounds; ++round) {
      const std::uint64_t right = value & mask;
      const std::uint64_t noise = key.with(round).with(static_cast<std::int64_t>(right)).bits();
      value = (right << half) | (((value >> half) ^ noise) & mask);
    }
  } while (value >= limit);
  return static_cast<std::int64_t>(value);
}

}  // namespace bitflock
