#include <ATen/ops/zeros.h>

#include <ATen/ops/convolution.h>
#include "bitflock/exec/conv_backward.h"
#include "bitflock/exec/fusion.h"
#include "bitflock/exec/window.h"
#include "bitflock/kernels/depthwise.h"
#include "bitflock/kernels/matrix_product.h"

namespace bitflock {
namespace {

using kernels::ConvShape;

struct PackedConv : Packed {
  at::Tensor bias;
  at::Tensor taps;  // or else
  at::Tensor
      weights;  // as [channels][filters] if the layer is pointwise, else for LibTorch; or else
  kernels::Panels panels;
  std::shared_ptr<const ConvBackward> backward;
};

template <class Real>
class FloatConvStep : public Step {
 public:
  FloatConvStep(Node node, Bounds bounds, const Runtime& runtime)
      : Step(std::move(node)), bounds_(bounds), runtime_(runtime) {}

  [[nodiscard]] std::unique_ptr<const Packed> pack(std::span<const Value> inputs,
                                                   bool for_training) const override {
    const at::Tensor weights =
        channels_last(inputs[kWeights].tensor.detach().to(runtime_.precision));
    const ConvShape shape = filter_shape(node(), weights.sizes());
    auto packed = std::make_unique<PackedConv>();
    const at::Tensor& bias = inputs[kBias].tensor;
    packed->bias = bias.defined() ? bias.detach().contiguous() : at::zeros({shape.filters});
    TORCH_CHECK(packed->bias.sizes() == Ints{shape.filters} && packed->bias.dtype() == at::kFloat,
                "its bias does not fit its weights");
    if (kernels::suits_depthwise(shape)) {
      packed->taps = depthwise_taps(weights);
    } else if (for_training && std::is_same_v<Real, float> &&
               (is_pointwise(node(), weights.sizes()) || !runtime_.cpu.vnni)) {
      packed->weights = is_pointwise(node(), weights.sizes()) ? weights.flatten(1).t().contiguous()
                                                              : channels_last(weights);
    } else if constexpr (kernels::kHasDenseConv) {
      packed->panels = kernels::forward_panels(shape, elements<const Real>(weights));
    }
    if (for_training)
      packed->backward =
          std::make_shared<ConvBackward>(shape, Value{weights}, at::Tensor(), runtime_);
    return packed;
  }

  [[nodiscard]] std::vector<Value> run(std::span<const Value> inputs, const Packed* packing,
                                       Key key) const override {
    const auto& packed = dynamic_cast<const PackedConv&>(*packing);
    const at::Tensor images = inputs[kImages].real();
    TORCH_CHECK(images.dtype() == at::kFloat || images.dtype() == at::kBFloat16,
                "its input is not float32");
    const ConvShape shape = conv_shape(node(), images.sizes(), inputs[kWeights].tensor.sizes());
    const at::Tensor input = channels_last(images.detach().to(runtime_.precision));
    at::Tensor output = empty_channels_last(
        {shape.batch, shape.filters, shape.rows.output, shape.columns.output}, runtime_.precision);
    const kernels::Activation how{elements<float>(packed.bias), bounds_.floor, bounds_.ceiling};
    if (packed.taps.defined()) {
      kernels::depthwise_conv(shape, elements<const Real>(input), elements<float>(packed.taps), how,
                              elements<Real>(output));
    } else if (packed.weights.defined() && packed.weights.dim() == 2) {
      kernels::matrix_product(
          {elements<float>(input).data(), shape.batch * shape.input_pixels(), shape.channels,
           shape.channels},
          {elements<float>(packed.weights).data(), shape.channels, shape.filters, shape.filters},
          how.bias, elements<float>(output));
    } else if (packed.weights.defined()) {
      const TorchWindow window(shape);
      output = channels_last(at::convolution(window.padded(input, 0), packed.weights, packed.bias,
                                             window.stride, window.padding, window.dilation, false,
                                             {0, 0}, 1));
    } else if constexpr (kernels::kHasDenseConv) {
      kernels::dense_conv(shape, elements<const Real>(input), packed.panels, how,
                          elements<Real>(output));
    }
    const auto backward = [shape, input, key, pass = packed.backward](const at::Tensor& incoming,
                                                                      Wanted wanted) {
      const at::Tensor gradient = channels_last(incoming);
      Tensors gradients =
          (*pass)({shape, {input}, gradient, key, wanted[kImages], wanted[kWeights]});
      gradients.push_back(wanted[kBias] ? gradient.sum({0, 2, 3}, false, at::kFloat)
                                        : at::Tensor());
      return gradients;
    };
    return {
        {with_backward(output, {images, inputs[kWeights].tensor, inputs[kBias].tensor}, backward)}};
  }

 private:
  Bounds bounds_;
  Runtime runtime_;
};

// Whether one of our kernels takes it.
bool suits_float_conv(const Node& node, at::IntArrayRef weights, const Runtime& runtime,
                      bool for_training) {
  const bool in_float = runtime.precision == at::kFloat;
  if (!runtime.device.is_cpu()) return false;
  const std::int64_t groups = node.integer("group", 1);
  if (kernels::suits_depthwise({1,
                                weights[1] * groups,
                                weights[0],
                                groups,
                                {.kernel = weights[2]},
                                {.kernel = weights[3]}})) {
    return true;
  }
  return groups == 1 &&
         (in_float ? for_training || runtime.cpu.vnni : runtime.cpu.bfloat16 && !runtime.cpu.amx);
}

}  // namespace

// Its weights are packed once. It takes its activation in too, unless a backward pass will follow.
std::unique_ptr<const Step> fuse_float_conv(const Node& node, Matcher& matcher) {
  const Runtime& runtime = matcher.runtime;
  const at::Tensor weights = matcher.packable_filters(node);
  if (!weights.defined() || !suits_float_conv(node, weights.sizes(), runtime, matcher.for_training))
    return nullptr;
  const Node* next = matcher.links.sole_reader(node.outputs[0]);
  const std::optional<Bounds> bounds =
      bounds_of(matcher.graph, matcher.for_training ? nullptr : next);
  Node fused = node;
  fused.name = node.label();
  fused.inputs.resize(3);
  if (bounds) fused.outputs = (*matcher.absorbed.insert(next).first)->outputs;
  if (runtime.precision == at::kFloat)
    return std::make_unique<FloatConvStep<float>>(fused, bounds.value_or(Bounds{}), runtime);
  return std::make_unique<FloatConvStep<kernels::Bfloat16>>(fused, bounds.value_or(Bounds{}),
                                                            runtime);
}

}  // namespace bitflock
