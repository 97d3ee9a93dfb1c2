#pragma once

// Activation functions, Softmax and LayerNormalization on a block of floats, in place.

#include <cmath>
#include <cstdint>
#include <span>

namespace bitflock::kernels {

struct Activation {
  enum class Kind : std::uint8_t {
    none,
    clip,          // between `first` and `second`
    leaky_relu,    // with the slope `first`
    hard_sigmoid,  // likewise
    sigmoid,
    // These are x times a gate, and their slopes lie between -0.5 and 1.5.
    swish,  // sigmoid(first x + second x^3): SiLU, and GELU's approximations
    hard_swish,
    gelu,
    mish
  };

  Kind kind = Kind::none;
  float first = 0;
  float second = 0;

  [[nodiscard]] bool is_gated() const { return kind >= Kind::swish; }
};

/// `slopes` gets the derivative at each value, unless it is null.
void activate(Activation activation, std::span<float> values, float* slopes);

/// The passes along rows may touch so many floats beyond a block, and leave them as they are.
inline constexpr std::int64_t kBlockMargin = 16;

/// Of each row's values times `factor`.
void softmax_rows(std::span<float> values, std::int64_t length, float factor);
void softmax_rows_backward(std::span<float> gradient, const float* probabilities,
                           std::int64_t length, float factor);

/// To a mean of 0 and a variance of 1. `factors` gets what each row was multiplied by.
void normalize_rows(std::span<float> values, std::int64_t length, float epsilon, float* factors);
void normalize_rows_backward(std::span<float> gradient, const float* normalized,
                             std::int64_t length, const float* factors);

}  // namespace bitflock::kernels
