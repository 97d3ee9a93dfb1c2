// Operators that only rearrange values. Codes stay codes through them.

#include "bitflock/exec/fused/ended_step.h"

namespace bitflock {
namespace {

// It is applied to the carrier too, on which it costs nothing and leaves its derivative.
class ViewStep : public Step {
 public:
  ViewStep(const Node& node, const Runtime& runtime)
      : Step(node), plain_(plain_step(node, runtime)) {}

  [[nodiscard]] std::vector<Value> run(Inputs inputs, const Packed* /*packed*/,
                                       Key /*key*/) const override {
    const Value& input = inputs[0];
    const auto apply = [plain = plain_, others = std::vector(inputs.begin() + 1, inputs.end())](
                           const at::Tensor& tensor) {
      std::vector<Value> all = others;
      all.insert(all.begin(), {tensor});
      Tensors views;
      for (const Value& view : plain->run(all, nullptr, Key(0))) views.push_back(view.tensor);
      return views;
    };
    const bool cuts = node().is_any_of({"Slice", "Split"}) && has_rows(input);
    Tensors tensors = apply(input.tensor);
    const Tensors parts = input.is_carried() ? apply(input.data()) : tensors;
    // LibTorch's derivatives of these would not keep the layout.
    if (cuts && parts[0].is_alias_of(input.data())) {
      const auto backward = [apply, layout = Layout::of(input.data()),
                             is_whole = node().op == "Split"](const Tensors& gradients, Wanted) {
        const at::Tensor whole = layout.empty(gradients[0].scalar_type());
        if (!is_whole) whole.zero_();
        for (std::size_t i = 0; const at::Tensor& part : apply(whole))
          copy_rows(gradients[i++], part, layout.inner_axis());
        return Tensors{whole};
      };
      for (at::Tensor& tensor : tensors) tensor = tensor.detach();
      tensors = with_joint_backward(tensors, {input.tensor}, backward);
    }
    std::vector<Value> results;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      Value& own = results.emplace_back(input.is_carried() ? input : Value{});
      if (input.is_carried()) (input.codes.defined() ? own.codes : own.values) = parts[i];
      own.tensor = tensors[i];
    }
    return results;
  }

 private:
  std::shared_ptr<const Step> plain_;
};

// Side by side in each row.
void join_channels(const Layout& layout, Inputs inputs, Finisher& finisher) {
  std::vector<HeldRows> parts;
  for (const Value& input : inputs)
    parts.emplace_back(Layout(input.tensor.sizes(), layout.inner_axis()), input);
  Block block(layout);
  layout.for_blocks(0, layout.rows(), [&](std::int64_t first, std::int64_t count) {
    float* to = block.data();
    for (const HeldRows& part : parts)
      kernels::read_rows(part, first, count, std::exchange(to, to + part.channels),
                         layout.channels());
    finisher.take(first, block.rows(count));
  });
}

// One after the other, in each of so many groups of rows.
void join_rows(const Layout& layout, std::int64_t groups, Inputs inputs, Finisher& finisher) {
  Block block(layout);
  std::int64_t before = 0;
  for (const Value& input : inputs) {
    const Layout own(input.tensor.sizes(), layout.inner_axis());
    const HeldRows part(own, input);
    const std::int64_t rows = own.rows() / groups;
    for (std::int64_t group = 0; group < groups; ++group) {
      layout.for_blocks(0, rows, [&](std::int64_t first, std::int64_t count) {
        finisher.take(group * (layout.rows() / groups) + before + first,
                      block.read(part, group * rows + first, count));
      });
    }
    before += rows;
  }
}

std::optional<Value> concatenate(const Node& node, Inputs inputs, const Ending& ending,
                                 const at::Tensor& scale) {
  if (inputs.empty() || !std::ranges::all_of(inputs, has_rows)) return std::nullopt;
  Ints sizes = inputs[0].tensor.sizes().vec();
  const std::int64_t axis = at::maybe_wrap_dim(node.integer("axis", 0), std::ssize(sizes));
  Ints widths;
  Tensors sources;
  at::ScalarType type = at::kBFloat16;
  for (const Value& input : inputs) {
    if (input.tensor.dim() == std::ssize(sizes)) sizes[axis] = input.tensor.size(axis);
    if (input.tensor.sizes() != sizes) return std::nullopt;
    widths.push_back(sizes[axis]);
    sources.push_back(input.tensor);
    if (real_type_of(input) == at::kFloat) type = at::kFloat;
  }
  sizes[axis] = std::reduce(widths.begin(), widths.end());
  const Value& largest = inputs[std::ranges::max_element(widths) - widths.begin()];
  const Layout layout(sizes, Layout::of(largest.data()).inner_axis());
  Finisher finisher(ending, scale, layout, sources, type);
  std::int64_t groups = 1;
  for (std::int64_t outer = 0; outer < axis; ++outer)
    groups *= outer == layout.inner_axis() ? 1 : sizes[outer];
  if (axis == layout.inner_axis()) {
    join_channels(layout, inputs, finisher);
  } else {
    join_rows(layout, groups, inputs, finisher);
  }
  return finisher.finish([widths, axis](const Passed& passed, Wanted) {
    return passed.gradient.split_with_sizes(widths, axis);
  });
}

}  // namespace

std::unique_ptr<const Step> fuse_view(const Node& node, Matcher& matcher) {
  const bool gives_views =
      has_trait(node, kReshapes) || node.is_any_of({"Slice", "Split", "Transpose"});
  if (!gives_views || !matcher.flow.varies(node.inputs[0]) || !matcher.runtime.device.is_cpu() ||
      matcher.runtime.precision != at::kFloat)
    return nullptr;
  return std::make_unique<ViewStep>(node, matcher.runtime);
}

std::unique_ptr<const Step> fuse_concat(const Node& node, Matcher& matcher) {
  return ended_step(node, matcher, concatenate);
}

}  // namespace bitflock
