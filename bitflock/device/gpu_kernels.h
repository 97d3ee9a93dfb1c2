#pragma once

// The kernels of kernels/gpu/ on tensors. These are dense, on the GPU and laid out alike, with any
// channels innermost. Scales stay there too, so nothing here waits for the GPU.

#include <ATen/core/Tensor.h>

#include <utility>

#include "bitflock/kernels/element.h"
#include "bitflock/kernels/nonlinear.h"

namespace bitflock::gpu {

struct Coding {
  kernels::CodeLimits limits;
  at::Tensor scale;
  at::ScalarType type;  // of the steps
  bool traced;          // for a backward pass
};

struct Coded {
  at::Tensor steps;
  at::Tensor traces;
};

/// A quantized activation.
struct Term {
  at::Tensor steps;
  at::Tensor scale;
  int zero_point;
};

/// From a layer's sums to its output: (sum + offsets) * multiplier, by channel.
struct LayerFactors {
  at::Tensor offsets;
  at::Tensor multiplier;
};

Coded encode_values(const at::Tensor& values, const Coding& coding);
Coded encode_sums(const at::Tensor& sums, const LayerFactors& factors, const Coding& coding);
Coded encode_addition(const Term& left, const Term& right, const Coding& coding);
at::Tensor decode(const at::Tensor& steps, const at::Tensor& scale);

/// An activation function with its input, which is real unless it has a scale.
struct Function {
  Term input;
  kernels::Activation activation;
  at::Tensor table;  // in its place: the values for all 256 codes, and then their slopes
};

Coded encode_function(const Function& function, const Coding& coding);
/// Its values; or with a gradient, the gradient in front of it.
at::Tensor apply_function(const Function& function, at::ScalarType type,
                          const at::Tensor& gradient = {});

struct Gradients {
  at::Tensor passed;
  at::Tensor of_scale;
  at::Tensor channel_sums;  // of `passed`, if they were asked for
};

Gradients pass_gradient(const at::Tensor& gradient, const at::Tensor& traces, const Coding& coding,
                        bool sum_channels);

/// The filters' codes, and their real values.
std::pair<at::Tensor, at::Tensor> round_filters(const at::Tensor& weights, const at::Tensor& scales,
                                                kernels::CodeRange range);
Gradients pass_filter_gradient(const at::Tensor& weights, const at::Tensor& scales,
                               kernels::CodeRange range, const at::Tensor& gradient);
/// `bias` and `output_scale` may be undefined.
LayerFactors layer_factors(const at::Tensor& bias, const at::Tensor& input_scale,
                           const at::Tensor& weight_scales, const at::Tensor& output_scale);
/// In place, with a limit for each row.
void limit_pair_sums(const at::Tensor& rows, const at::Tensor& limits);

struct Update {
  at::Tensor weights;
  at::Tensor gradients;
  at::Tensor means;
  at::Tensor powers;  // undefined for SGD
  at::Tensor units;   // one for each row
};

void update(const Update& tensors, kernels::AdamWStep adamw, kernels::SgdStep sgd);

/// The negated minimum and the maximum of the values and zero; infinite if any is not finite.
at::Tensor extent_with_zero(const at::Tensor& values);
/// Adds each value other than zero to one of the int64 `counts` over `extent`, or to `outside`.
void count_nonzero_into_bins(const at::Tensor& values, kernels::Extent extent,
                             const at::Tensor& counts, const at::Tensor& outside);

}  // namespace bitflock::gpu
