#pragma once

// The layers between a codec's symbols and its choice of tables, in arithmetic that is exact.
// Each filter and each window of inputs has an exponent of its own, and 16-bit values. So nothing
// is calibrated, and nothing can overflow. docs/codecs.md defines it; streams depend on every bit.

#include <span>

#include "bitflock/graph/graph.h"

namespace bitflock {

/// No value lies further from zero.
inline constexpr std::int32_t kLargestFixed = (1 << 24) - 1;

/// Numbers with `kFractionBits`, as [rows][columns][channels].
struct FixedMap {
  std::int64_t height = 0;
  std::int64_t width = 0;
  std::int64_t channels = 0;
  std::vector<std::int32_t> values = std::vector<std::int32_t>(height * width * channels);

  [[nodiscard]] std::span<std::int32_t> at(std::int64_t row, std::int64_t column) {
    return std::span(values).subspan((row * width + column) * channels, channels);
  }
  [[nodiscard]] std::span<const std::int32_t> at(std::int64_t row, std::int64_t column) const {
    return std::span(values).subspan((row * width + column) * channels, channels);
  }
};

struct Pixel {
  std::int64_t row;
  std::int64_t column;
};

enum class Rectifier : std::uint8_t { none, relu, leaky };

/// Filters that read the pixels at some offsets from each place.
class IntegerFilters {
 public:
  /// `weights` are [filters, taps, channels], with a tap for each offset.
  IntegerFilters(const at::Tensor& weights, const at::Tensor& bias, std::vector<Pixel> offsets,
                 Rectifier rectifier);

  [[nodiscard]] std::int64_t count() const { return std::ssize(bias_); }
  /// A map of one row, with a pixel for each place. Outside of the input lie zeros.
  [[nodiscard]] FixedMap apply(const FixedMap& input, std::span<const Pixel> places) const;

 private:
  [[nodiscard]] std::int32_t finished(std::int32_t sum, int exponent, std::int64_t filter) const;

  std::vector<Pixel> offsets_;
  Rectifier rectifier_;
  std::int64_t channels_;
  std::int64_t length_;  // padded
  std::vector<std::int16_t> weights_;
  std::vector<int> exponents_;
  std::vector<std::int32_t> bias_;
};

/// A Conv that keeps the size, or a ConvTranspose that doubles it.
class IntegerLayer {
 public:
  IntegerLayer(const Graph& graph, const std::string& name, bool transposed, Rectifier rectifier);
  [[nodiscard]] FixedMap apply(const FixedMap& input) const;

 private:
  std::int64_t stride_;
  std::vector<IntegerFilters> phases_;  // of the output, row by row
};

}  // namespace bitflock
