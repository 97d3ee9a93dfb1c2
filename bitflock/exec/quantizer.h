#pragma once

// What the Quantizer and BiasQuantizer nodes mean, in plain tensor arithmetic.

#include <bit>

#include "bitflock/graph/graph.h"

namespace bitflock {

/// The attributes of a Quantizer node.
struct QuantizerSpec {
  std::int64_t low = 0;
  std::int64_t high = 255;
  std::int64_t zero_point = 0;
  std::int64_t axis = 0;

  static QuantizerSpec of(const Node& node);
  /// With all codes of an integer type of 4, 8 or 16 bits; else nothing.
  static std::optional<QuantizerSpec> filling(at::ScalarType type);
  bool operator==(const QuantizerSpec&) const = default;
  [[nodiscard]] Attributes attributes() const;
  [[nodiscard]] int bits() const {
    return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(high - low)));
  }
  /// Of 8 or 16 bits.
  [[nodiscard]] at::ScalarType code_type() const;
};

/// What a QuantizeLinear node with this zero point, which may be undefined, gives.
at::ScalarType code_type_of(const Node& quantize, const at::Tensor& zero_point);

/// A scalar as it is, or a vector shaped to broadcast along an axis of `tensor`.
at::Tensor along_axis(const at::Tensor& factors, const at::Tensor& tensor, std::int64_t axis);

/// The codes of `values`, in the spec's integer type.
at::Tensor quantize_to_codes(const at::Tensor& values, const at::Tensor& scale,
                             const QuantizerSpec& spec);

/// A bias in whole steps, as floats. The limit leaves half of an int32 for the layer's products.
at::Tensor bias_in_steps(const at::Tensor& bias, const at::Tensor& step);

}  // namespace bitflock
