// A product with a matrix is a 1x1 convolution of one image, whose pixels are the input's rows.

#include "bitflock/exec/integer/steps.h"

namespace bitflock {
namespace {

class MatrixStep : public Step {
 public:
  MatrixStep(const Node& node, std::int64_t filter_axis, const Runtime& runtime)
      : Step(node),
        filter_axis_(filter_axis),
        convolution_(
            conv_step({node.op, node.name, node.inputs, node.outputs}, std::nullopt, runtime)) {}

  [[nodiscard]] std::unique_ptr<const Packed> pack(std::span<const Value> inputs,
                                                   bool for_training) const override {
    std::vector<Value> own = with_filters(inputs);
    own[1].codes = own[1].codes.contiguous();
    return convolution_->pack(own, for_training);
  }

  [[nodiscard]] std::vector<Value> run(std::span<const Value> inputs, const Packed* packed,
                                       Key key) const override {
    std::vector<Value> own = with_filters(inputs);
    Ints sizes = own[0].codes.sizes().vec();
    TORCH_CHECK(!sizes.empty(), "its input is a single number");
    for (at::Tensor* rows : {&own[0].tensor, &own[0].codes})
      *rows = rows->reshape({1, 1, -1, sizes.back()}).permute({0, 3, 1, 2});
    own[0].codes = channels_last(own[0].codes);
    const at::Tensor result = convolution_->run(own, packed, key).front().tensor;
    sizes.back() = result.size(1);
    return {{result.permute({0, 2, 3, 1}).reshape(sizes)}};
  }

 private:
  [[nodiscard]] std::vector<Value> with_filters(std::span<const Value> inputs) const {
    std::vector<Value> own(inputs.begin(), inputs.end());
    for (at::Tensor* weights : {&own[1].tensor, &own[1].codes})
      *weights = weights->movedim(filter_axis_, 0).unsqueeze(2).unsqueeze(3);
    return own;
  }

  std::int64_t filter_axis_;
  std::unique_ptr<const Step> convolution_;
};

}  // namespace

// A Gemm or MatMul. Its result is real.
std::unique_ptr<const Step> fuse_integer_product(const Node& node, Matcher& matcher) {
  constexpr std::int64_t kLongestRow = 1 << 16;  // longer ones could overflow the 32-bit sums
  const std::optional<Node> fused = integer_layer(node, 2, matcher);
  if (!fused || node.integer("transA", 0) != 0 || node.attribute<float>("alpha", 1) != 1 ||
      node.attribute<float>("beta", 1) != 1)
    return nullptr;
  const at::Tensor weights = matcher.shaped_like(matcher.links.producer(node.inputs[1])->inputs[0]);
  const std::int64_t axis = output_axis(node, weights);
  if (weights.size(1 - axis) > kLongestRow) return nullptr;
  return std::make_unique<MatrixStep>(*fused, axis, matcher.runtime);
}

}  // namespace bitflock
