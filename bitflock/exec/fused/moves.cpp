// Operators that only rearrange values. Codes stay codes through them.

#include <ATen/ops/zeros_like.h>

#include "bitflock/exec/fused/ended_step.h"
#include "bitflock/exec/operators.h"

namespace bitflock {
namespace {

// It is applied to the carrier too, on which it costs nothing and leaves its derivative.
class ViewStep : public Step {
 public:
  ViewStep(const Node& node, const Runtime& runtime)
      : Step(node), plain_(plain_step(node, runtime)) {}

  [[nodiscard]] std::vector<Value> run(Inputs inputs, const Packed* /*packed*/,
                                       Key key) const override {
    const Value& input = inputs[0];
    if (!input.is_carried()) return plain_->run(inputs, nullptr, key);
    const auto apply =
        [this, own = std::vector(inputs.begin() + 1, inputs.end())](const at::Tensor& tensor) {
          std::vector<Value> all = own;
          all.insert(all.begin(), {tensor});
          return plain_->run(all, nullptr, Key(0));
        };
    const std::vector<Value> parts = apply(input.data());
    std::vector<Value> results = apply(input.tensor);
    // LibTorch's derivative of a slice would leave the channels outermost.
    if (node().op == "Slice" && parts[0].tensor.is_alias_of(input.data())) {
      const auto backward = [apply, layout = Layout::of(input.data())](const at::Tensor& gradient,
                                                                       Wanted) {
        const at::Tensor whole = layout.empty(gradient.scalar_type()).zero_();
        apply(whole)[0].tensor.copy_(gradient);
        return Tensors{whole};
      };
      results[0].tensor = with_backward(results[0].tensor.detach(), {input.tensor}, backward);
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      const at::Tensor own_carrier = std::exchange(results[i], input).tensor;
      results[i].tensor = own_carrier;
      (input.codes.defined() ? results[i].codes : results[i].values) = parts[i].tensor;
    }
    return results;
  }

 private:
  std::unique_ptr<const Step> plain_;
};

std::optional<Value> concatenate(const Node& node, Inputs inputs, const Ending& ending,
                                 const at::Tensor& scale) {
  if (inputs.empty() || !std::ranges::all_of(inputs, has_rows)) return std::nullopt;
  Ints sizes = inputs[0].tensor.sizes().vec();
  const std::int64_t axis = at::maybe_wrap_dim(node.integer("axis", 0), std::ssize(sizes));
  if (Layout::of(inputs[0].data()).inner_axis() != axis) return std::nullopt;
  Ints widths;
  Tensors sources;
  std::vector<HeldRows> parts;
  at::ScalarType type = at::kBFloat16;
  for (const Value& input : inputs) {
    if (input.tensor.dim() == std::ssize(sizes)) sizes[axis] = input.tensor.size(axis);
    if (input.tensor.sizes() != sizes) return std::nullopt;
    parts.emplace_back(Layout(sizes, axis), input);
    widths.push_back(sizes[axis]);
    sources.push_back(input.tensor);
    if (real_type_of(input) == at::kFloat) type = at::kFloat;
  }
  sizes[axis] = std::reduce(widths.begin(), widths.end());
  const Layout layout(sizes, axis);
  Finisher finisher(ending, scale, layout, sources, type);
  const Block block(layout);
  layout.for_blocks(0, layout.rows(), [&](std::int64_t first, std::int64_t count) {
    float* to = block.data();
    for (const HeldRows& part : parts)
      kernels::read_rows(part, first, count, std::exchange(to, to + part.channels), sizes[axis]);
    finisher.take(first, block.rows(count));
  });
  return finisher.finish([widths, axis](const Passed& passed, Wanted) {
    return passed.gradient.split_with_sizes(widths, axis);
  });
}

}  // namespace

std::unique_ptr<const Step> fuse_view(const Node& node, Matcher& matcher) {
  const bool gives_views =
      has_trait(node, kReshapes) || node.is_any_of({"Slice", "Split", "Transpose"});
  if (!gives_views || !matcher.runtime.device.is_cpu() || matcher.runtime.precision != at::kFloat)
    return nullptr;
  return std::make_unique<ViewStep>(node, matcher.runtime);
}

std::unique_ptr<const Step> fuse_concat(const Node& node, Matcher& matcher) {
  return ended_step(node, matcher, concatenate);
}

}  // namespace bitflock
