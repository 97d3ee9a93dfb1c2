#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/tensor.h>

#include "bitflock/exec/fused/finisher.h"
#include "bitflock/kernels/batch_norm.h"

namespace bitflock {
namespace {

constexpr LayerInput kGain = kWeights;
constexpr LayerInput kOffset = kBias;

class LiveNormStep : public Step {
 public:
  LiveNormStep(Node node, Ending ending, const Runtime& runtime)
      : Step(std::move(node)),
        ending_(std::move(ending)),
        plain_(plain_step(this->node(), runtime)) {}

  [[nodiscard]] std::vector<Value> run(std::span<const Value> inputs, const Packed* /*packed*/,
                                       Key key) const override {
    const at::Tensor images = inputs[kImages].real();
    const auto fits = [&](const Value& vector) {
      return vector.tensor.sizes() == Ints{images.size(1)} && vector.tensor.dtype() == at::kFloat;
    };
    if (images.dim() == 4 && images.numel() > images.size(1) && fits(inputs[kGain]) &&
        fits(inputs[kOffset])) {
      if (images.dtype() == at::kFloat) return fused<float>(images, inputs);
      if (images.dtype() == at::kBFloat16) return fused<kernels::Bfloat16>(images, inputs);
    }
    std::vector<Value> outputs = plain_->run(inputs, nullptr, key);
    outputs[0] = finished(ending_, outputs[0], {});
    return outputs;
  }

 private:
  template <class Real>
  [[nodiscard]] std::vector<Value> fused(const at::Tensor& images,
                                         std::span<const Value> inputs) const {
    const auto copy_of = [&](LayerInput which) {
      const at::Tensor dense = inputs[which].tensor.detach().contiguous();
      return std::vector(elements<float>(dense).begin(), elements<float>(dense).end());
    };
    kernels::Normalization how{copy_of(kGain), copy_of(kOffset),
                               node().attribute<float>("epsilon", 1e-5F), ending_.activation};
    const at::Tensor input = channels_last(images.detach());
    const at::Tensor output = at::empty_like(input);
    kernels::batch_norm(elements<const Real>(input), how, elements<Real>(output));
    const double pixels = static_cast<double>(input.numel()) / static_cast<double>(input.size(1));
    const auto backward = [input, how](const at::Tensor& incoming, Wanted /*wanted*/) {
      const at::Tensor gradient = channels_last(incoming);
      Tensors results = {at::empty_like(input), empty_channels_last({input.size(1)}, at::kFloat),
                         empty_channels_last({input.size(1)}, at::kFloat)};
      kernels::batch_norm_backward(elements<const Real>(input), how, elements<const Real>(gradient),
                                   elements<Real>(results[kImages]),
                                   elements<float>(results[kGain]),
                                   elements<float>(results[kOffset]));
      return results;
    };
    return {
        {with_backward(output, {images, inputs[kGain].tensor, inputs[kOffset].tensor}, backward)},
        {at::tensor(how.mean)},
        {at::tensor(how.variance) * (pixels / (pixels - 1))}};
  }

  Ending ending_;
  std::unique_ptr<const Step> plain_;
};

}  // namespace

// Live batch normalization and its activation. The backward pass keeps only the input.
std::unique_ptr<const Step> fuse_live_norm(const Node& node, Matcher& matcher) {
  if (node.has_input(5) || !matcher.runtime.device.is_cpu()) return nullptr;
  Node fused = node;
  Ending ending = Ending::absorb_activation(fused, matcher);
  return std::make_unique<LiveNormStep>(std::move(fused), std::move(ending), matcher.runtime);
}

}  // namespace bitflock
