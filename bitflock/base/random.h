#pragma once

#include <cstdint>
#include <string_view>

namespace bitflock {

/// What a random number is for. The values are part of every result: only append.
enum class Purpose : std::uint8_t {
  initialize,
  shuffle,
  augment,
  holdout,
  subset,
  probe,
  compute,
  cluster
};

/// Names one stream of random numbers by a path of counters, so that a number never depends on
/// which thread or worker drew it, or on what was drawn before.
class Key {
 public:
  explicit Key(std::uint64_t seed);
  [[nodiscard]] Key with(std::int64_t counter) const;
  [[nodiscard]] Key with(Purpose purpose) const;
  [[nodiscard]] Key with(std::string_view name) const;
  [[nodiscard]] std::uint64_t bits() const { return bits_; }

 private:
  std::uint64_t bits_;
};

/// The numbers of one key, in order. The standard distributions differ between libraries.
class Random {
 public:
  explicit Random(Key key) : key_(key) {}
  /// Uniform in [0, bound).
  std::int64_t below(std::int64_t bound);
  /// Uniform in [0, 1).
  double uniform();
  double normal();

 private:
  std::uint64_t next() { return key_.with(drawn_++).bits(); }

  Key key_;
  std::int64_t drawn_ = 0;
};

/// Element `index` of the key's permutation of [0, count). It needs no table, so any worker can
/// look up any position.
std::int64_t permuted(Key key, std::int64_t count, std::int64_t index);

}  // namespace bitflock
