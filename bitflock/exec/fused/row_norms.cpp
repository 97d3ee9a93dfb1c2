// Operators that normalize along rows.

#include "bitflock/exec/fused/ended_step.h"

namespace bitflock {
namespace {

std::optional<Value> normalize_layer(const Node& node, Inputs inputs, const Ending& ending,
                                     const at::Tensor& scale) {
  const Value& input = inputs[0];
  if (inputs.size() < 2 || !has_rows(input)) return std::nullopt;
  const std::int64_t last = input.tensor.dim() - 1;
  const Layout layout(input.tensor.sizes(), last);
  const auto fits = [&](const Value& vector) {
    return has_rows(vector) && !vector.is_carried() &&
           vector.tensor.sizes() == Ints{layout.channels()};
  };
  const std::int64_t axis = node.integer("axis", -1);
  if ((axis != -1 && axis != last) || !std::ranges::all_of(inputs.subspan(1), fits))
    return std::nullopt;

  const Tensors sources = {input.tensor, inputs[1].tensor,
                           inputs.size() > 2 ? inputs[2].tensor : at::Tensor()};
  Finisher finisher(ending, scale, layout, sources, real_type_of(input));
  if (sources[2].defined()) finisher.begin_with(sources[2]);
  const HeldRows rows(layout, input);
  const HeldRows gains = row_of(sources[1]);
  const bool is_traced = needs_gradient(sources);
  const HeldRows kept =
      is_traced
          ? HeldRows(layout, layout.empty(ending.narrow_gradients.value_or(real_type_of(input))))
          : rows;
  std::vector<float> factors(layout.rows());
  const auto epsilon = node.attribute<float>("epsilon", 1e-5F);
  Block block(layout);
  Block gain_block(layout);
  gain_block.repeat(gains, 0);
  layout.for_blocks(0, layout.rows(), [&](std::int64_t first, std::int64_t count) {
    const std::span<float> values = block.read(rows, first, count);
    kernels::normalize_rows(values, layout.channels(), epsilon, &factors[first]);
    if (is_traced) kernels::write_rows(values, kept, first);
    kernels::multiply_by(values, gain_block.data());
    finisher.take(first, values);
  });

  const auto backward = [layout, gains, kept, factors](const Passed& passed, Wanted) {
    const at::Tensor result = layout.empty(passed.gradient.scalar_type());
    const HeldRows from(layout, passed.gradient);
    const HeldRows to(layout, result);
    Block gradient(layout);
    Block normalized(layout);
    Block repeated(layout);
    Block for_gains(layout);
    repeated.repeat(gains, 0);
    layout.for_blocks(0, layout.rows(), [&](std::int64_t first, std::int64_t count) {
      const std::span<float> values = gradient.read(from, first, count);
      kernels::add_products(for_gains.rows(count), values.data(),
                            normalized.read(kept, first, count).data());
      kernels::multiply_by(values, repeated.data());
      kernels::normalize_rows_backward(values, normalized.data(), layout.channels(),
                                       &factors[first]);
      kernels::write_rows(values, to, first);
    });
    return Tensors{result, for_gains.take_sums(), passed.channel_sums};
  };
  return finisher.finish(backward, needs_gradient({sources[2]}));
}

std::optional<Value> softmax(const Node& node, Inputs inputs, const Ending& ending,
                             const at::Tensor& scale) {
  const Value& input = inputs[0];
  if (!has_rows(input)) return std::nullopt;
  const Layout layout = Layout::of(input.data());
  if (layout.inner_axis() != at::maybe_wrap_dim(node.integer("axis", -1), input.tensor.dim()))
    return std::nullopt;
  Finisher finisher(ending, scale, layout, {input.tensor});
  const HeldRows rows(layout, input);
  Block block(layout);
  layout.for_blocks(0, layout.rows(), [&](std::int64_t first, std::int64_t count) {
    kernels::softmax_rows(block.read(rows, first, count), layout.channels(), 1);
    finisher.take(first, block.rows(count));
  });
  return finisher.finish([layout, rows](const Passed& passed, Wanted) {
    const at::Tensor result = layout.empty(passed.gradient.scalar_type());
    const HeldRows from(layout, passed.gradient);
    const HeldRows to(layout, result);
    Block gradient(layout);
    Block probabilities(layout);
    layout.for_blocks(0, layout.rows(), [&](std::int64_t first, std::int64_t count) {
      kernels::softmax_rows(probabilities.read(rows, first, count), layout.channels(), 1);
      kernels::softmax_rows_backward(gradient.read(from, first, count), probabilities.data(),
                                     layout.channels(), 1);
      kernels::write_rows(gradient.rows(count), to, first);
    });
    return Tensors{result};
  });
}

}  // namespace

std::unique_ptr<const Step> fuse_layer_norm(const Node& node, Matcher& matcher) {
  return ended_step(node, matcher, normalize_layer);
}

std::unique_ptr<const Step> fuse_softmax(const Node& node, Matcher& matcher) {
  return ended_step(node, matcher, softmax);
}

}  // namespace bitflock
