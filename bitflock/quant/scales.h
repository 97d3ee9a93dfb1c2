#pragma once

// Choosing the scale of each quantizer.

#include "bitflock/quant/options.h"
#include "bitflock/quant/placement.h"
#include "bitflock/quant/ranges.h"

namespace bitflock {

struct Scale {
  at::Tensor step;
  QuantizerSpec spec;
};

/// A histogram without counts stands for its extent.
Scale activation_scale(const Histogram& histogram, const ScaleGroup& group,
                       const QuantOptions& options);

/// Every step is at least `least`: one number, or one for each filter.
Scale weight_scale(const Node& layer, const at::Tensor& weights, int bits, const at::Tensor& least,
                   const QuantOptions& options);

/// TI's rule for weights that share one scale: a few far beyond the rest are clipped.
at::Tensor constrained(const at::Tensor& weights);

at::Tensor power_of_two_above(const at::Tensor& values);

}  // namespace bitflock
