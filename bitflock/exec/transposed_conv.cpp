
#include "bitflock/exec/conv_backward.h"
#include "bitflock/exec/fused/layout.h"
#include "bitflock/exec/fusion.h"
#include "bitflock/exec/window.h"

namespace bitflock {
namespace {

using kernels::Bfloat16;

struct PackedTransposed : Packed {
  std::shared_ptr<const ConvBackward> spreading;
  std::shared_ptr<const kernels::Panels> gathering;
};

class TransposedConvStep : public Step {
 public:
  TransposedConvStep(Node node, const Runtime& runtime)
      : Step(std::move(node)), runtime_(runtime) {}

  [[nodiscard]] std::unique_ptr<const Packed> pack(std::span<const Value> inputs,
                                                   bool for_training) const override {
    const at::Tensor weights = channels_last(inputs[kWeights].tensor.detach().to(at::kBFloat16));
    const kernels::ConvShape shape = filter_shape(node(), weights.sizes());
    auto packed = std::make_unique<PackedTransposed>();
    packed->spreading =
        std::make_shared<ConvBackward>(shape, Value{weights}, at::Tensor(), runtime_);
    if constexpr (kernels::kHasDenseConv) {
      if (for_training)
        packed->gathering = std::make_shared<kernels::Panels>(
            kernels::forward_panels(shape, elements<const Bfloat16>(weights)));
    }
    return packed;
  }

  [[nodiscard]] std::vector<Value> run(std::span<const Value> inputs, const Packed* packing,
                                       Key key) const override {
    const auto& packed = dynamic_cast<const PackedTransposed&>(*packing);
    const Tensors sources = {inputs[kImages].real(), inputs[kWeights].tensor, inputs[kBias].tensor};
    const at::Tensor input = channels_last(sources[kImages].detach().to(at::kBFloat16));
    const at::IntArrayRef weights = sources[kWeights].sizes();
    TORCH_CHECK(input.dim() == 4 && input.size(1) == weights[0],
                "its input does not fit its weights");
    const kernels::ConvShape shape =
        conv_shape(node(), output_sizes(input.sizes(), weights), weights);
    const at::Tensor output = (*packed.spreading)({shape, {}, input, key, true, false})[0];
    if (sources[kBias].defined())
      output.permute({0, 2, 3, 1}).add_(sources[kBias].detach().to(at::kBFloat16));
    const auto backward = [packed, shape, input, key](const at::Tensor& incoming, Wanted wanted) {
      const at::Tensor gradient = channels_last(incoming);
      Tensors gradients =
          (*packed.spreading)({shape, {gradient}, input, key, false, wanted[kWeights]});
      if constexpr (kernels::kHasDenseConv) {
        if (wanted[kImages]) {
          gradients[kImages] = empty_channels_last(input.sizes(), at::kBFloat16);
          const HeldRows to(Layout(input.sizes(), 1), gradients[kImages]);
          kernels::dense_conv(shape, elements<const Bfloat16>(gradient), *packed.gathering,
                              [&](std::int64_t first, std::span<float> values) {
                                kernels::write_rows(values, to, first);
                              });
        }
      }
      gradients.push_back(wanted[kBias] ? gradient.sum({0, 2, 3}, false, at::kFloat)
                                        : at::Tensor());
      return gradients;
    };
    return {{with_backward(output, sources, backward)}};
  }

 private:
  [[nodiscard]] Ints output_sizes(at::IntArrayRef input, at::IntArrayRef weights) const {
    const auto list = [&](const char* key, std::int64_t fallback, std::size_t index) {
      return node().attribute<Ints>(key, Ints(4, fallback)).at(index);
    };
    Ints sizes = {input[0], weights[1]};
    for (const std::size_t axis : {0, 1}) {
      sizes.push_back((input[2 + axis] - 1) * list("strides", 1, axis) + weights[2 + axis] -
                      list("pads", 0, axis) - list("pads", 0, axis + 2) +
                      list("output_padding", 0, axis));
    }
    return sizes;
  }

  Runtime runtime_;
};

bool suits_transposed_conv(const Node& node, at::IntArrayRef weights, const Runtime& runtime) {
  const Ints strides = node.attribute<Ints>("strides", Ints{1, 1});
  const Ints extra = node.attribute<Ints>("output_padding", Ints{0, 0});
  return runtime.device.is_cpu() && runtime.precision == at::kBFloat16 && runtime.cpu.bfloat16 &&
         !runtime.cpu.amx && weights.size() == 4 && weights[0] > 1 && weights[1] > 1 &&
         node.integer("group", 1) == 1 && !node.attributes.contains("output_shape") &&
         node.attribute<std::string>("auto_pad", "NOTSET") == "NOTSET" &&
         node.attribute<Ints>("dilations", Ints{1, 1}) == Ints{1, 1} &&
         std::ranges::equal(extra, strides, std::less());
}

}  // namespace

// A ConvTranspose in bfloat16. It is a Conv's passes, with forward and backward changing places.
std::unique_ptr<const Step> fuse_transposed_conv(const Node& node, Matcher& matcher) {
  const at::Tensor weights = matcher.packable_filters(node);
  if (!weights.defined() || !suits_transposed_conv(node, weights.sizes(), matcher.runtime))
    return nullptr;
  Node fused = node;
  fused.inputs.resize(3);
  return std::make_unique<TransposedConvStep>(std::move(fused), matcher.runtime);
}

}  // namespace bitflock
