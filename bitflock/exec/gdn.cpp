#include <ATen/ops/zeros_like.h>

#include "bitflock/exec/fusion.h"
#include "bitflock/kernels/gdn.h"

namespace bitflock {
namespace {

constexpr LayerInput kGamma = kWeights;
constexpr LayerInput kBeta = kBias;

struct PackedGdn : Packed {
  at::Tensor beta;
  at::Tensor gamma;
  at::Tensor transposed;

  [[nodiscard]] kernels::Gdn layer(bool inverse) const {
    return {elements<float>(beta), elements<float>(gamma), elements<float>(transposed), inverse};
  }
};

template <class Real>
class GdnStep : public Step {
 public:
  GdnStep(Node node, bool inverse, at::ScalarType type)
      : Step(std::move(node)), inverse_(inverse), type_(type) {}

  [[nodiscard]] std::unique_ptr<const Packed> pack(std::span<const Value> inputs,
                                                   bool /*for_training*/) const override {
    auto packed = std::make_unique<PackedGdn>();
    packed->beta = inputs[kBeta].tensor.detach().contiguous();
    packed->gamma = inputs[kGamma].tensor.detach().flatten(1).contiguous();
    packed->transposed = packed->gamma.t().contiguous();
    const std::int64_t channels = packed->beta.numel();
    TORCH_CHECK(packed->gamma.sizes() == Ints({channels, channels}),
                "its bias does not fit its weights");
    return packed;
  }

  [[nodiscard]] std::vector<Value> run(std::span<const Value> inputs, const Packed* packing,
                                       Key /*key*/) const override {
    const auto& packed = dynamic_cast<const PackedGdn&>(*packing);
    const Tensors sources = {inputs[kImages].real(), inputs[kGamma].tensor, inputs[kBeta].tensor};
    const at::Tensor input = channels_last(sources[kImages].detach().to(type_));
    TORCH_CHECK(input.dim() == 4 && input.size(1) == packed.beta.numel(),
                "its input does not fit its weights");
    const at::Tensor output = empty_channels_last(input.sizes(), type_);
    const at::Tensor factors =
        needs_gradient(sources) ? empty_channels_last(input.sizes(), type_) : at::Tensor();
    kernels::gdn<Real>(packed.layer(inverse_), elements<Real>(input), elements<Real>(output),
                       elements<Real>(factors));
    const auto backward = [packed, input, factors, inverse = inverse_](const at::Tensor& incoming,
                                                                       Wanted) {
      const at::Tensor gradient = channels_last(incoming);
      const at::Tensor of_input = empty_channels_last(input.sizes(), input.scalar_type());
      const at::Tensor of_gamma = at::zeros_like(packed.gamma);
      const at::Tensor of_beta = at::zeros_like(packed.beta);
      kernels::gdn_backward<Real>(
          packed.layer(inverse),
          {elements<Real>(input), elements<Real>(factors), elements<Real>(gradient),
           elements<Real>(of_input), elements<float>(of_gamma), elements<float>(of_beta)});
      return Tensors{of_input, of_gamma.unsqueeze(2).unsqueeze(3), of_beta};
    };
    return {{with_backward(output, sources, backward)}};
  }

 private:
  bool inverse_;
  at::ScalarType type_;
};

}  // namespace

// Generalized divisive normalization: x / sqrt(a 1x1 layer of x * x), or x times that root.
std::unique_ptr<const Step> fuse_gdn(const Node& node, Matcher& matcher) {
  const Links& links = matcher.links;
  if (!matcher.runtime.device.is_cpu() || node.inputs.size() != 2 ||
      node.inputs[0] != node.inputs[1])
    return nullptr;
  const Node* layer = links.sole_reader(node.outputs[0]);
  if (layer == nullptr || layer->op != "Conv" || !layer->has_input(2) ||
      !layer->attributes.empty() || matcher.flow.varies(layer->inputs[1]) ||
      matcher.flow.varies(layer->inputs[2]))
    return nullptr;
  const Node* root = links.sole_reader(layer->outputs[0]);
  const Node* last =
      root != nullptr && root->op == "Sqrt" ? links.sole_reader(root->outputs[0]) : nullptr;
  const at::Tensor gamma = matcher.shaped_like(layer->inputs[1]);
  if (last == nullptr || !last->is_any_of({"Div", "Mul"}) || last->inputs[0] != node.inputs[0] ||
      !gamma.defined() || gamma.scalar_type() != at::kFloat || gamma.dim() != 4 ||
      gamma.sizes() != Ints{gamma.size(0), gamma.size(0), 1, 1})
    return nullptr;
  matcher.absorbed.insert({layer, root, last});
  const Node fused{
      "GDN", layer->label(), {node.inputs[0], layer->inputs[1], layer->inputs[2]}, last->outputs};
  const bool inverse = last->op == "Mul";
  if (matcher.runtime.precision == at::kFloat)
    return std::make_unique<GdnStep<float>>(fused, inverse, at::kFloat);
  return std::make_unique<GdnStep<kernels::Bfloat16>>(fused, inverse, at::kBFloat16);
}

}  // namespace bitflock
