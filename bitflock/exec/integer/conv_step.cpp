#include <ATen/TensorOperators.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <mutex>

#include "bitflock/exec/integer/onednn.h"
#include "bitflock/exec/integer/steps.h"
#include "bitflock/exec/window.h"
#include "bitflock/kernels/conv_backward.h"
#include "bitflock/kernels/integer_conv.h"

namespace bitflock {
namespace {

using kernels::ConvShape;

enum Input : std::uint8_t { kImages, kWeights, kBias, kInputScale, kWeightScale, kOutputScale };

struct PackedConv : Packed {
  at::Tensor bias;        // in steps of the sums
  at::Tensor multiplier;  // from those steps to the output's
  at::Tensor backward_weights;
  kernels::PackedFilters portable;
  std::optional<OneDnnFilters> onednn;
};

// What the backward pass keeps: the input as its 8-bit codes.
struct Saved {
  ConvShape shape;
  Value input;
  at::Tensor weights;
};

Tensors kernel_gradients(void (*kernel)(const ConvShape&, const kernels::ConvBackward&),
                         const Saved& saved, const at::Tensor& gradient, Wanted wanted) {
  const auto buffer = [&](Input input, const at::Tensor& like) {
    return wanted[input] ? empty_channels_last(like.sizes(), at::kFloat) : at::Tensor();
  };
  Tensors gradients = {buffer(kImages, saved.input.codes), buffer(kWeights, saved.weights)};
  kernel(saved.shape,
         {elements<std::uint8_t>(saved.input.codes), static_cast<float>(saved.input.zero_point),
          saved.input.scale, elements<float>(saved.weights), elements<float>(gradient),
          elements<float>(gradients[kImages]), elements<float>(gradients[kWeights])});
  return gradients;
}

Tensors libtorch_gradients(const Saved& saved, const at::Tensor& gradient, Wanted wanted) {
  const TorchWindow window(saved.shape);
  const at::Tensor codes = channels_last(window.padded(saved.input.codes, saved.input.zero_point));
  const auto zero_point = static_cast<float>(saved.input.zero_point);
  const at::ScalarType type = saved.weights.scalar_type();
  const at::Tensor input = empty_channels_last(codes.sizes(), type);
  if (type == at::kFloat) {
    kernels::dequantize(elements<std::uint8_t>(codes), zero_point, saved.input.scale,
                        elements<float>(input));
  } else {
    // Whole steps are exact in bfloat16, so the scale is applied afterwards.
    kernels::dequantize(elements<std::uint8_t>(codes), zero_point, 1,
                        elements<kernels::Bfloat16>(input));
  }
  auto [images, weights, bias] =
      at::convolution_backward(gradient.to(type), input, saved.weights, std::nullopt, window.stride,
                               window.padding, window.dilation, false, {0, 0}, saved.shape.groups,
                               {wanted[kImages], wanted[kWeights], false});
  if (wanted[kWeights] && type != at::kFloat)
    weights = weights.to(at::kFloat).mul_(saved.input.scale);
  return {wanted[kImages] ? window.unpadded(images) : at::Tensor(), weights};
}

Tensors conv_gradients(const Saved& saved, const Passed& passed, Wanted wanted) {
  const bool in_float = saved.weights.scalar_type() == at::kFloat;
  Tensors gradients;
  if (!wanted[kImages] && !wanted[kWeights]) {
    gradients.resize(2);
  } else if (in_float && kernels::suits_winograd(saved.shape)) {
    gradients = kernel_gradients(kernels::winograd_backward, saved, passed.gradient, wanted);
  } else if (in_float && kernels::suits_direct_backward(saved.shape, wanted[kImages])) {
    gradients = kernel_gradients(kernels::direct_backward, saved, passed.gradient, wanted);
  } else {
    gradients = libtorch_gradients(saved, passed.gradient, wanted);
  }
  gradients.push_back(passed.channel_sums);
  return gradients;
}

class ConvStep : public Step {
 public:
  ConvStep(Node node, const Encoding& encoding, ConvEngine engine)
      : Step(std::move(node)), encoding_(encoding), engine_(engine) {}

  [[nodiscard]] std::unique_ptr<const Packed> pack(std::span<const Value> inputs) const override {
    const at::Tensor& codes = inputs[kWeights].codes;
    auto packed = std::make_unique<PackedConv>();
    const at::Tensor step =
        (inputs[kInputScale].tensor.detach() * inputs[kWeightScale].tensor.detach())
            .expand({codes.size(0)});
    const at::Tensor& bias = inputs[kBias].tensor;
    packed->bias = bias.defined() ? bias_in_steps(bias.detach(), step) : at::zeros(step.sizes());
    packed->multiplier = (step / inputs[kOutputScale].tensor.detach()).contiguous();
    TORCH_CHECK(packed->bias.sizes() == step.sizes(), "its bias does not fit its weights");

    const auto [shape, zero_point] = expected_input(codes.sizes());
    // oneDNN's bfloat16 backward pass is far slower than float on strided depthwise layers.
    const at::ScalarType type = shape.is_depthwise() ? at::kFloat : encoding_.gradient_type;
    packed->backward_weights = inputs[kWeights].tensor.detach().to(type);
    if (engine_ == ConvEngine::onednn && shape.groups == 1) {
      packed->onednn.emplace(shape, codes, zero_point);
    } else {
      packed->portable = kernels::pack_filters(shape, elements<std::int8_t>(codes));
    }
    return packed;
  }

  [[nodiscard]] std::vector<Value> run(std::span<const Value> inputs,
                                       const Packed* packing) const override {
    const auto& packed = dynamic_cast<const PackedConv&>(*packing);
    const Value& input = inputs[kImages];
    const ConvShape shape = conv_shape(node(), input.codes.sizes(), inputs[kWeights].codes.sizes());
    remember(input.codes.sizes());
    const Encoder encoder(encoding_, inputs[kOutputScale].tensor,
                          {shape.batch, shape.filters, shape.rows.output, shape.columns.output},
                          {input.tensor, inputs[kWeights].tensor, inputs[kBias].tensor});
    if (packed.onednn) {
      const at::Tensor sums = packed.onednn->sums(shape, input.codes);
      encode(elements<float>(sums), 0, packed, encoder);
    } else {
      convolve_in_cache(shape, input, packed, encoder);
    }
    const Saved saved{
        shape, {{}, input.codes, input.scale, input.zero_point}, packed.backward_weights};
    const auto backward = [saved](const Passed& passed, Wanted wanted) {
      return conv_gradients(saved, passed, wanted);
    };
    return {encoder.finish(backward, needs_gradient({inputs[kBias].tensor}))};
  }

 private:
  static void encode(std::span<const float> sums, std::size_t at, const PackedConv& packed,
                     const Encoder& encoder) {
    const kernels::CodeOutput all = encoder.output();
    kernels::requantize(
        sums, elements<float>(packed.bias), elements<float>(packed.multiplier), encoder.range(),
        {all.codes.subspan(at), all.traces.empty() ? all.traces : all.traces.subspan(at)});
  }

  // A few images at a time, so that their sums are encoded before they leave the cache.
  static void convolve_in_cache(const ConvShape& shape, const Value& input,
                                const PackedConv& packed, const Encoder& encoder) {
    const std::int64_t image_sums = shape.output_pixels() * shape.filters;
    const std::int64_t at_once = kernels::images_at_once(shape);
    const at::Tensor storage = at::empty({at_once * image_sums}, at::kFloat);
    for (std::int64_t first = 0; first < shape.batch; first += at_once) {
      ConvShape part = shape;
      part.batch = std::min(at_once, shape.batch - first);
      const std::span<float> sums = elements<float>(storage).first(part.batch * image_sums);
      const auto codes = elements<std::uint8_t>(input.codes)
                             .subspan(first * shape.input_pixels() * shape.channels);
      kernels::integer_conv(part, codes, input.zero_point, packed.portable, sums);
      encode(sums, first * image_sums, packed, encoder);
    }
  }

  // oneDNN picks a weight layout by the input's size, so packing goes by the largest input so far.
  // The sums do not depend on the layout.
  void remember(at::IntArrayRef sizes) const {
    const std::scoped_lock lock(mutex_);
    if (largest_input_.empty() || sizes[0] > largest_input_[0]) largest_input_ = sizes.vec();
  }

  [[nodiscard]] std::pair<ConvShape, int> expected_input(at::IntArrayRef weights) const {
    const std::scoped_lock lock(mutex_);
    const auto dilations = node().attribute<Ints>("dilations", Ints(2, 1));
    const Ints guess = {8, weights[1] * node().integer("group", 1),
                        32 + weights[2] * dilations.at(0), 32 + weights[3] * dilations.at(1)};
    return {conv_shape(node(), largest_input_.empty() ? guess : largest_input_, weights),
            static_cast<int>(node().integer("input_zero_point", 0))};
  }

  Encoding encoding_;
  ConvEngine engine_;
  mutable std::mutex mutex_;
  mutable Ints largest_input_;
};

}  // namespace

std::unique_ptr<const Step> conv_step(Node node, const Encoding& encoding, ConvEngine engine) {
  return std::make_unique<ConvStep>(std::move(node), encoding, engine);
}

}  // namespace bitflock
