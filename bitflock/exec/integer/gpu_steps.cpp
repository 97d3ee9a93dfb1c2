#include "bitflock/exec/integer/gpu_steps.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "bitflock/device/gpu_kernels.h"
#include "bitflock/exec/operators.h"
#include "bitflock/exec/window.h"

namespace bitflock::gpu {
namespace {

// `encode` runs the kernel, and `backward` gives the gradients of `inputs`.
Value encoded(const Encoding& encoding, const at::Tensor& scale, Tensors inputs,
              const std::function<Coded(const Coding&)>& encode, StepBackward backward,
              bool sum_channels = false) {
  inputs.push_back(scale);
  const Coding coding{encoding.limits(), scale.detach(), encoding.gradient_type,
                      needs_gradient(inputs)};
  const Coded coded = encode(coding);
  const auto whole_backward = [backward = std::move(backward), coding, sum_channels,
                               traces = coded.traces](const at::Tensor& incoming, Wanted wanted) {
    const Gradients own = pass_gradient(channels_last(incoming), traces, coding, sum_channels);
    Tensors gradients = backward({own.passed, own.channel_sums}, wanted);
    gradients.push_back(own.of_scale);
    return gradients;
  };
  return {.tensor = with_backward(coded.steps.detach(), inputs, whole_backward),
          .codes = coded.steps,
          .zero_point = static_cast<int>(encoding.spec.zero_point),
          .gpu_scale = coding.scale};
}

struct PackedConv : Packed {
  LayerFactors factors;
  at::Tensor codes;
  at::Tensor weights;  // real, for the input's gradient
};

class ConvStep : public Step {
 public:
  ConvStep(Node node, const std::optional<Encoding>& encoding, at::ScalarType type)
      : Step(std::move(node)), encoding_(encoding), type_(type) {}

  [[nodiscard]] std::unique_ptr<const Packed> pack(std::span<const Value> inputs,
                                                   bool for_training) const override {
    const Value& weights = inputs[kWeights];
    const at::Tensor scales =
        inputs[kWeightScale].tensor.detach().expand({weights.codes.size(0)}).contiguous();
    const at::Tensor& bias = inputs[kBias].tensor;
    TORCH_CHECK(!bias.defined() || bias.sizes() == scales.sizes(),
                "its bias does not fit its weights");
    auto packed = std::make_unique<PackedConv>();
    packed->factors = layer_factors(bias, inputs[kInputScale].tensor, scales,
                                    encoding_ ? inputs[kOutputScale].tensor : at::Tensor());
    // A depthwise layer's bias can cancel most of its sums, and it is bound by memory anyway.
    const bool exact = weights.codes.size(1) == 1;
    packed->codes = channels_last(weights.codes.to(exact ? at::kFloat : type_));
    if (for_training) packed->weights = channels_last(weights.tensor.detach().to(type_));
    return packed;
  }

  [[nodiscard]] std::vector<Value> run(std::span<const Value> inputs, const Packed* packing,
                                       Key /*key*/) const override {
    const auto& packed = dynamic_cast<const PackedConv&>(*packing);
    const Value& input = inputs[kImages];
    const kernels::ConvShape shape = conv_shape(node(), input.codes.sizes(), packed.codes.sizes());
    const TorchWindow window(shape);
    const at::Tensor steps = channels_last(window.padded(input.codes, 0));
    const at::Tensor sums = channels_last(
        at::convolution(steps.to(packed.codes.scalar_type()), packed.codes, {}, window.stride,
                        window.padding, window.dilation, false, {0, 0}, shape.groups));
    const Tensors sources = {input.tensor, inputs[kWeights].tensor, inputs[kBias].tensor};
    const auto backward = [window, steps, groups = shape.groups, weights = packed.weights,
                           scale = input.gpu_scale](const Passed& passed, Wanted wanted) {
      Tensors gradients = {{}, {}, passed.channel_sums};
      if (!wanted[kImages] && !wanted[kWeights]) return gradients;
      const auto [of_images, of_weights, of_bias] = at::convolution_backward(
          passed.gradient, steps, weights, std::nullopt, window.stride, window.padding,
          window.dilation, false, {0, 0}, groups, {wanted[kImages], wanted[kWeights], false});
      if (wanted[kImages]) gradients[kImages] = window.unpadded(of_images);
      // With an axis, the scale makes the product float32.
      if (wanted[kWeights]) gradients[kWeights] = of_weights * scale.view({1});
      return gradients;
    };
    if (encoding_) {
      const auto encode = [&](const Coding& coding) {
        return encode_sums(sums, packed.factors, coding);
      };
      return {encoded(*encoding_, inputs[kOutputScale].tensor, sources, encode, backward,
                      needs_gradient({inputs[kBias].tensor}))};
    }
    const auto from_real = [backward, type = type_](const at::Tensor& gradient, Wanted wanted) {
      return backward({channels_last(gradient.to(type)),
                       wanted[kBias] ? gradient.sum({0, 2, 3}) : at::Tensor()},
                      wanted);
    };
    const at::Tensor real = (sums + packed.factors.offsets.view({-1, 1, 1}))
                                .mul_(packed.factors.multiplier.view({-1, 1, 1}));
    return {{with_backward(real, sources, from_real)}};
  }

 private:
  std::optional<Encoding> encoding_;
  at::ScalarType type_;
};

}  // namespace

Value quantize(const at::Tensor& real, const at::Tensor& scale, const Encoding& encoding) {
  const at::Tensor dense = channels_last(to_device(real.detach(), scale.device()));
  return encoded(encoding, scale, {real}, std::bind_front(encode_values, dense),
                 [](const Passed& passed, Wanted) { return Tensors{passed.gradient}; });
}

Value activate(const Value& input, const Ending& ending, const at::Tensor& scale,
               const at::Tensor& table) {
  const at::ScalarType type = input.tensor.scalar_type();
  if (input.tensor.is_cpu() || (type != at::kFloat && type != at::kBFloat16)) {
    const at::Tensor real = ending.spelled(input.tensor);
    return ending.encoding ? quantize(real, scale, *ending.encoding) : Value{real};
  }
  const Function function{{channels_last(input.tensor.detach()), input.gpu_scale, input.zero_point},
                          ending.activation,
                          table};
  const auto backward = [function, type](const at::Tensor& gradient, Wanted) {
    return Tensors{apply_function(function, type, channels_last(gradient))};
  };
  if (ending.encoding) {
    return encoded(*ending.encoding, scale, {input.tensor},
                   std::bind_front(encode_function, function),
                   [backward](const Passed& passed, Wanted wanted) {
                     return backward(passed.gradient, wanted);
                   });
  }
  const bool widens =
      input.is_carried() || ending.activation.kind == kernels::Activation::Kind::sigmoid;
  return {with_backward(apply_function(function, widens ? at::kFloat : type), {input.tensor},
                        backward)};
}

Value add(const Value& left, const Value& right, const at::Tensor& scale,
          const Encoding& encoding) {
  const auto term = [](const Value& of) { return Term{of.codes, of.gpu_scale, of.zero_point}; };
  return encoded(
      encoding, scale, {left.tensor, right.tensor},
      std::bind_front(encode_addition, term(left), term(right)),
      [](const Passed& passed, Wanted) { return Tensors{passed.gradient, passed.gradient}; });
}

Value global_average(const Value& input, const at::Tensor& scale, const Encoding& encoding) {
  const Ints sizes = input.codes.sizes().vec();
  const std::int64_t pixels = sizes[2] * sizes[3];
  const at::Tensor multiplier = input.gpu_scale.view({1}) / (scale.detach().view({1}) * pixels);
  const LayerFactors factors{multiplier.new_zeros({1}), multiplier};
  const at::Tensor sums = input.codes.sum({2, 3}, true, at::kFloat);
  return encoded(encoding, scale, {input.tensor}, std::bind_front(encode_sums, sums, factors),
                 [sizes, pixels](const Passed& passed, Wanted) {
                   return Tensors{(passed.gradient / pixels).expand(sizes)};
                 });
}

// The largest step is the largest value, and takes the same gradient.
Value max_pool(Node node, const Value& input) {
  node.op = "MaxPool";
  Value pooled = input;
  pooled.tensor = channels_last(run_node({node, Tensors{input.tensor}}).front());
  pooled.codes = pooled.tensor.detach();
  return pooled;
}

Value quantize_filters(const at::Tensor& filters, const at::Tensor& scale,
                       kernels::CodeRange range) {
  const at::Tensor weights = channels_last(filters.detach());
  const auto [codes, values] = round_filters(weights, scale, range);
  const auto backward = [weights, range, saved = scale.detach()](const at::Tensor& incoming,
                                                                 Wanted) {
    const Gradients own = pass_filter_gradient(weights, saved, range, channels_last(incoming));
    return Tensors{own.passed, own.of_scale};
  };
  return {with_backward(values, {filters, scale}, backward), codes};
}

std::unique_ptr<const Step> conv_step(Node node, const std::optional<Encoding>& encoding,
                                      const Runtime& runtime) {
  return std::make_unique<ConvStep>(std::move(node), encoding, runtime.gradient_type());
}

}  // namespace bitflock::gpu
