#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "bitflock/exec/conv_backward.h"
#include "bitflock/exec/integer/gpu_steps.h"
#include "bitflock/exec/window.h"
#include "bitflock/kernels/depthwise.h"
#include "bitflock/kernels/integer_conv.h"

namespace bitflock {
namespace {

using kernels::ConvShape;

struct PackedConv : Packed {
  at::Tensor bias;        // in steps of the sums
  at::Tensor multiplier;  // from those steps to the output's, or to real values
  // One of these three.
  at::Tensor taps;
  kernels::Panels panels;
  kernels::PackedFilters portable;
  std::shared_ptr<const ConvBackward> backward;
};

// A few images at a time, so that their sums are encoded before they leave the cache.
void convolve_portably(const ConvShape& shape, const Value& input,
                       const kernels::PackedFilters& filters, const kernels::Requantization& how,
                       kernels::CodeOutput out) {
  const std::int64_t image_sums = shape.output_pixels() * shape.filters;
  const std::int64_t at_once = kernels::images_at_once(shape);
  const at::Tensor storage = at::empty({at_once * image_sums}, at::kFloat);
  for (std::int64_t first = 0; first < shape.batch; first += at_once) {
    ConvShape part = shape;
    part.batch = std::min(at_once, shape.batch - first);
    const std::span<float> sums = elements<float>(storage).first(part.batch * image_sums);
    const auto codes =
        elements<std::uint8_t>(input.codes).subspan(first * shape.input_pixels() * shape.channels);
    kernels::integer_conv(part, codes, input.zero_point, filters, sums);
    const std::int64_t at = first * image_sums;
    kernels::requantize(
        sums, how,
        {out.codes.subspan(at), out.traces.empty() ? out.traces : out.traces.subspan(at)});
  }
}

at::Tensor real_result(const ConvShape& shape, const Value& input, const PackedConv& packed,
                       const Ints& sizes) {
  const at::Tensor sums = empty_channels_last(sizes, at::kFloat);
  const auto codes = elements<std::uint8_t>(input.codes);
  if (!packed.panels.values) {
    kernels::integer_conv(shape, codes, input.zero_point, packed.portable, elements<float>(sums));
  } else if constexpr (kernels::kHasDenseConv) {
    kernels::dense_conv(shape, codes, input.zero_point, packed.panels, elements<float>(sums));
  }
  return sums.add_(packed.bias.view({-1, 1, 1})).mul_(packed.multiplier.view({-1, 1, 1}));
}

at::Tensor steps_of(const at::Tensor& bias, const at::Tensor& step) {
  at::Tensor steps = at::zeros(step.sizes());
  if (!bias.defined()) return steps;
  TORCH_CHECK(bias.sizes() == step.sizes(), "its bias does not fit its weights");
  const at::Tensor dense = bias.detach().contiguous();
  std::ranges::transform(elements<float>(dense), elements<float>(step),
                         elements<float>(steps).begin(), kernels::bias_steps);
  return steps;
}

class ConvStep : public Step {
 public:
  ConvStep(Node node, const std::optional<Encoding>& encoding, const Runtime& runtime)
      : Step(std::move(node)), encoding_(encoding), runtime_(runtime) {}

  [[nodiscard]] std::unique_ptr<const Packed> pack(std::span<const Value> inputs,
                                                   bool for_training) const override {
    const at::Tensor& codes = inputs[kWeights].codes;
    auto packed = std::make_unique<PackedConv>();
    const at::Tensor scales = inputs[kWeightScale].tensor.detach().expand({codes.size(0)});
    const at::Tensor step = inputs[kInputScale].tensor.detach() * scales;
    packed->bias = steps_of(inputs[kBias].tensor, step);
    packed->multiplier =
        (encoding_ ? step / inputs[kOutputScale].tensor.detach() : step).contiguous();

    const ConvShape shape = filter_shape(node(), codes.sizes());
    const auto weights = elements<const std::int8_t>(codes);
    if (kernels::suits_depthwise(shape) && encoding_) {
      packed->taps = depthwise_taps(codes);
    } else if (!runtime_.cpu.vnni || shape.groups > 1) {
      packed->portable = kernels::pack_filters(shape, weights);
    } else if constexpr (kernels::kHasDenseConv) {
      packed->panels = kernels::forward_panels(shape, weights);
    }
    if (for_training) {
      packed->backward =
          std::make_shared<ConvBackward>(shape, inputs[kWeights], scales.contiguous(), runtime_);
    }
    return packed;
  }

  [[nodiscard]] std::vector<Value> run(std::span<const Value> inputs, const Packed* packing,
                                       Key key) const override {
    const auto& packed = dynamic_cast<const PackedConv&>(*packing);
    const Value& input = inputs[kImages];
    const ConvShape shape = conv_shape(node(), input.codes.sizes(), inputs[kWeights].codes.sizes());
    const Ints sizes = {shape.batch, shape.filters, shape.rows.output, shape.columns.output};
    const Tensors sources = {input.tensor, inputs[kWeights].tensor, inputs[kBias].tensor};
    // Of the input, only its 8-bit codes are kept.
    const Value kept{{}, input.codes, input.scale, input.zero_point};
    const auto backward = [shape, kept, key, pass = packed.backward](const Passed& passed,
                                                                     Wanted wanted) {
      Tensors gradients =
          (*pass)({shape, kept, passed.gradient, key, wanted[kImages], wanted[kWeights]});
      gradients.push_back(passed.channel_sums);
      return gradients;
    };
    if (!encoding_) {
      const auto from_real = [backward, type = runtime_.gradient_type()](const at::Tensor& gradient,
                                                                         Wanted wanted) {
        return backward({channels_last(gradient.to(type)),
                         wanted[kBias] ? gradient.sum({0, 2, 3}) : at::Tensor()},
                        wanted);
      };
      return {{with_backward(real_result(shape, input, packed, sizes), sources, from_real)}};
    }
    const Encoder encoder(*encoding_, inputs[kOutputScale].tensor, sizes, sources);
    const kernels::Requantization how{elements<float>(packed.bias),
                                      elements<float>(packed.multiplier), encoder.range()};
    const auto codes = elements<std::uint8_t>(input.codes);
    if (packed.taps.defined()) {
      kernels::depthwise_conv(shape, codes, input.zero_point, elements<float>(packed.taps), how,
                              encoder.output());
    } else if (!packed.panels.values) {
      convolve_portably(shape, input, packed.portable, how, encoder.output());
    } else if constexpr (kernels::kHasDenseConv) {
      kernels::dense_conv(shape, codes, input.zero_point, packed.panels, how, encoder.output());
    }
    return {encoder.finish(backward, needs_gradient({inputs[kBias].tensor}))};
  }

 private:
  std::optional<Encoding> encoding_;
  Runtime runtime_;
};

}  // namespace

std::unique_ptr<const Step> conv_step(Node node, const std::optional<Encoding>& encoding,
                                      const Runtime& runtime) {
  if (!runtime.device.is_cpu()) return gpu::conv_step(std::move(node), encoding, runtime);
  return std::make_unique<ConvStep>(std::move(node), encoding, runtime);
}

std::unique_ptr<const Step> fuse_integer_conv(const Node& node, Matcher& matcher) {
  const std::optional<Node> fused = integer_layer(node, 4, matcher);
  if (!fused) return nullptr;
  const std::optional<Epilogue> epilogue = Epilogue::of(node, matcher);
  return epilogue
             ? conv_step(epilogue->absorb(*fused, matcher), epilogue->encoding, matcher.runtime)
             : conv_step(*fused, std::nullopt, matcher.runtime);
}

}  // namespace bitflock
