#include "bitflock/exec/conv_backward.h"

#include <ATen/ops/convolution_backward.h>

#include "bitflock/exec/fused/layout.h"
#include "bitflock/exec/window.h"
#include "bitflock/kernels/depthwise.h"
#include "bitflock/kernels/float_backward.h"
#include "bitflock/kernels/matrix_product.h"

namespace bitflock {
namespace {

using kernels::Bfloat16;
using kernels::ConvShape;

enum Result : std::uint8_t { kOfInput, kOfWeights };

kernels::ScaledInput<std::uint8_t> codes_of(const Value& input) {
  return {elements<std::uint8_t>(input.codes), input.zero_point, input.scale};
}

kernels::ScaledInput<Bfloat16> halves_of(const Value& input) {
  return {elements<Bfloat16>(input.tensor)};
}

at::Tensor padded_real(const Value& quantized, const TorchWindow& window, at::ScalarType type) {
  const at::Tensor codes = channels_last(window.padded(quantized.codes, quantized.zero_point));
  const auto zero_point = static_cast<float>(quantized.zero_point);
  at::Tensor real = empty_channels_last(codes.sizes(), type);
  if (type == at::kFloat) {
    kernels::dequantize(elements<std::uint8_t>(codes), zero_point, quantized.scale,
                        elements<float>(real));
  } else {
    // Whole steps are exact in bfloat16, so the scale is applied afterwards.
    kernels::dequantize(elements<std::uint8_t>(codes), zero_point, 1, elements<Bfloat16>(real));
  }
  return real;
}

}  // namespace

at::Tensor depthwise_taps(const at::Tensor& weights) {
  return weights.detach().flatten(1).t().to(at::kFloat).contiguous();
}

ConvBackward::Method ConvBackward::method_for(const ConvShape& shape, bool quantized,
                                              const Runtime& runtime) {
  if (kernels::suits_depthwise(shape)) return Method::depthwise;
  if (!quantized) return runtime.precision == at::kFloat ? Method::float32 : Method::dense_bfloat16;
  const bool dense = shape.groups == 1 && !runtime.cpu.amx;
  if (dense && runtime.gradients == Gradients::int8 && runtime.cpu.vnni) return Method::dense_int8;
  if (runtime.gradients == Gradients::float32 || !runtime.cpu.bfloat16) return Method::float32;
  return dense ? Method::dense_bfloat16 : Method::libtorch;
}

ConvBackward::ConvBackward(const ConvShape& shape, const Value& weights, at::Tensor scales,
                           const Runtime& runtime)
    : method_(method_for(shape, weights.codes.defined(), runtime)),
      weight_sizes_(weights.tensor.sizes().vec()),
      scales_(std::move(scales)) {
  const auto codes = elements<const std::int8_t>(weights.codes);
  const at::Tensor real = weights.tensor.detach();
  if (method_ == Method::depthwise) {
    weights_ = depthwise_taps(real);
  } else if (method_ == Method::libtorch || method_ == Method::float32) {
    weights_ = channels_last(real.to(method_ == Method::libtorch ? at::kBFloat16 : at::kFloat));
  } else if constexpr (kernels::kHasDenseConv) {
    if (method_ == Method::dense_int8) {
      panels_ = kernels::backward_panels(shape, codes);
    } else if (weights.codes.defined()) {
      panels_ = kernels::backward_panels(shape, codes, elements<float>(scales_));
    } else {
      panels_ = kernels::backward_panels(shape, elements<const Bfloat16>(real));
    }
  }
}

Tensors ConvBackward::operator()(const Call& call) const {
  if (!call.of_input && !call.of_weights) return Tensors(2);
  if (method_ == Method::libtorch) return by_libtorch(call);
  if (method_ == Method::float32) return in_float(call);
  return method_ == Method::depthwise ? depthwise(call) : dense(call);
}

Tensors ConvBackward::room_for(const Call& call, at::ScalarType input_type) const {
  const ConvShape& shape = call.shape;
  const Ints sizes = {shape.batch, shape.channels, shape.rows.input, shape.columns.input};
  return {call.of_input ? empty_channels_last(sizes, input_type) : at::Tensor(),
          call.of_weights ? empty_channels_last(weight_sizes_, at::kFloat) : at::Tensor()};
}

Tensors ConvBackward::depthwise(const Call& call) const {
  Tensors results = room_for(call, call.gradient.scalar_type());
  const HeldRows gradient(Layout(call.gradient.sizes(), 1), call.gradient);
  const Layout layout(call.input.data().sizes(), 1);
  if (call.of_input)
    kernels::depthwise_input_gradient(call.shape, gradient, elements<float>(weights_),
                                      HeldRows(layout, results[kOfInput]));
  if (call.of_weights)
    kernels::depthwise_weight_gradient(call.shape, HeldRows(layout, call.input), gradient,
                                       elements<float>(results[kOfWeights]));
  return results;
}

Tensors ConvBackward::dense(const Call& call) const {
  Tensors results = room_for(call, at::kBFloat16);
  if constexpr (kernels::kHasDenseConv) {
    const ConvShape& shape = call.shape;
    const at::Tensor narrow = call.gradient.to(at::kBFloat16);
    const auto gradient = elements<const Bfloat16>(narrow);
    const auto for_input = elements<Bfloat16>(results[kOfInput]);
    const auto for_weights = elements<float>(results[kOfWeights]);
    if (method_ == Method::dense_int8) {
      const kernels::NoisyGradient noisy(shape, gradient, call.key);
      if (call.of_weights) dense_weight_gradient(shape, codes_of(call.input), noisy, for_weights);
      if (call.of_input)
        dense_input_gradient(shape, noisy, panels_, elements<float>(scales_), for_input);
      return results;
    }
    if (call.of_weights && call.input.codes.defined()) {
      dense_weight_gradient(shape, codes_of(call.input), gradient, for_weights);
    } else if (call.of_weights) {
      dense_weight_gradient(shape, halves_of(call.input), gradient, for_weights);
    }
    if (call.of_input) dense_input_gradient(shape, gradient, panels_, for_input);
  }
  return results;
}

Tensors ConvBackward::pointwise(const Call& call) const {
  const ConvShape& shape = call.shape;
  const std::int64_t pixels = shape.batch * shape.input_pixels();
  const auto matrix = [](const at::Tensor& tensor, std::int64_t rows, std::int64_t columns) {
    return kernels::Strided{elements<const float>(tensor).data(), rows, columns, columns};
  };
  const at::Tensor wide = call.gradient.to(at::kFloat);
  const kernels::Strided gradient = matrix(wide, pixels, shape.filters);
  Tensors results = room_for(call, at::kFloat);
  if (call.of_input)
    kernels::matrix_product(gradient, matrix(weights_, shape.filters, shape.channels),
                            elements<float>(results[kOfInput]));
  if (!call.of_weights) return results;
  // Vectors run along the right matrix's rows, so that should be the wider one.
  const kernels::Strided input = matrix(call.input.tensor, pixels, shape.channels);
  if (shape.channels >= shape.filters) {
    kernels::matrix_product(gradient.transposed(), input, elements<float>(results[kOfWeights]));
    return results;
  }
  const at::Tensor by_channel = empty_channels_last({shape.channels, shape.filters}, at::kFloat);
  kernels::matrix_product(input.transposed(), gradient, elements<float>(by_channel));
  results[kOfWeights].view({shape.filters, shape.channels}).copy_(by_channel.t());
  return results;
}

Tensors ConvBackward::in_float(const Call& call) const {
  const bool quantized = call.input.codes.defined();
  if (!quantized && call.shape.is_pointwise()) return pointwise(call);
  const bool winograd = kernels::suits_winograd(call.shape);
  if (!winograd && !(quantized && kernels::suits_direct_backward(call.shape, call.of_input)))
    return by_libtorch(call);
  Tensors results = room_for(call, at::kFloat);
  const at::Tensor gradient = call.gradient.to(at::kFloat);
  (winograd ? kernels::winograd_backward : kernels::direct_backward)(
      call.shape,
      {elements<std::uint8_t>(call.input.codes), static_cast<float>(call.input.zero_point),
       call.input.scale, elements<float>(weights_), elements<float>(gradient),
       elements<float>(results[kOfInput]), elements<float>(results[kOfWeights]),
       elements<float>(quantized ? at::Tensor() : call.input.tensor)});
  return results;
}

Tensors ConvBackward::by_libtorch(const Call& call) const {
  const TorchWindow window(call.shape);
  const at::ScalarType type = weights_.scalar_type();
  const at::Tensor input = call.input.codes.defined()
                               ? padded_real(call.input, window, type)
                               : channels_last(window.padded(call.input.tensor, 0));
  auto [images, weights, bias] = at::convolution_backward(
      call.gradient.to(type), input, weights_, std::nullopt, window.stride, window.padding,
      window.dilation, false, {0, 0}, call.shape.groups, {call.of_input, call.of_weights, false});
  if (call.of_weights && type != at::kFloat)
    weights = weights.to(at::kFloat).mul_(call.input.scale);
  return {call.of_input ? window.unpadded(images) : at::Tensor(), weights};
}

}  // namespace bitflock
