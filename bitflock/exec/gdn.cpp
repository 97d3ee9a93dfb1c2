#include "bitflock/exec/gdn.h"

#include <ATen/ops/zeros_like.h>

#include "bitflock/kernels/gdn.h"

namespace bitflock {
namespace {

enum Input : std::uint8_t { kImages, kGamma, kBeta };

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

std::unique_ptr<const Step> gdn_step(Node node, bool inverse, const Runtime& runtime) {
  if (runtime.precision == at::kFloat)
    return std::make_unique<GdnStep<float>>(std::move(node), inverse, at::kFloat);
  return std::make_unique<GdnStep<kernels::Bfloat16>>(std::move(node), inverse, at::kBFloat16);
}

}  // namespace bitflock
