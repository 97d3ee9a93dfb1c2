#include "bitflock/exec/integer/encoder.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

namespace bitflock {
namespace {

template <class Real>
float pass_gradient(const at::Tensor& gradient, const at::Tensor& traces,
                    kernels::ClipSlopes slopes, const Passed& passed) {
  return kernels::quantize_backward(elements<const Real>(gradient), elements<std::int8_t>(traces),
                                    slopes, elements<Real>(passed.gradient),
                                    elements<float>(passed.channel_sums));
}

}  // namespace

at::Tensor carrier(at::IntArrayRef sizes, at::ScalarType gradient_type) {
  return at::empty_strided(sizes, Ints(sizes.size(), 0), gradient_type);
}

kernels::CodeLimits Encoding::limits() const {
  return {{static_cast<float>(spec.low - spec.zero_point),
           static_cast<float>(spec.high - spec.zero_point), static_cast<float>(spec.zero_point)},
          bounds.floor,
          bounds.ceiling};
}

Encoder::Encoder(const Encoding& encoding, const at::Tensor& scale, at::IntArrayRef sizes,
                 Tensors inputs)
    : inputs_(std::move(inputs)),
      scale_(scale.item<float>()),
      gradient_type_(encoding.gradient_type),
      codes_(empty_channels_last(sizes, at::kByte)) {
  inputs_.push_back(scale);
  if (needs_gradient(inputs_)) traces_ = empty_channels_last(sizes, at::kChar);
  range_ = encoding.limits().range_at(scale_);
  slopes_ = encoding.limits().slopes_at(scale_);
}

kernels::CodeOutput Encoder::output() const {
  return {elements<std::uint8_t>(codes_), elements<std::int8_t>(traces_)};
}

Value Encoder::finish(std::function<Tensors(const Passed&, Wanted)> backward,
                      bool sum_channels) const {
  const auto whole_backward = [backward = std::move(backward), sum_channels, traces = traces_,
                               slopes = slopes_, scale_sizes = inputs_.back().sizes().vec()](
                                  const at::Tensor& incoming, Wanted wanted) {
    const at::Tensor gradient = channels_last(incoming);
    const Passed passed{empty_channels_last(gradient.sizes(), gradient.scalar_type()),
                        sum_channels ? at::zeros({gradient.size(1)}) : at::Tensor()};
    const float scale_gradient =
        gradient.scalar_type() == at::kFloat
            ? pass_gradient<float>(gradient, traces, slopes, passed)
            : pass_gradient<kernels::Bfloat16>(gradient, traces, slopes, passed);
    Tensors gradients = backward(passed, wanted);
    gradients.push_back(at::full(scale_sizes, scale_gradient, at::kFloat));
    return gradients;
  };
  return {with_backward(carrier(codes_.sizes(), gradient_type_), inputs_, whole_backward), codes_,
          scale_, static_cast<int>(range_.offset)};
}

}  // namespace bitflock
