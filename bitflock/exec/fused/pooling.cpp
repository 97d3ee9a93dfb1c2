#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include "bitflock/exec/fused/ended_step.h"
#include "bitflock/exec/integer/gpu_steps.h"
#include "bitflock/exec/operators.h"
#include "bitflock/exec/window.h"
#include "bitflock/graph/builder.h"
#include "bitflock/kernels/max_pool.h"

namespace bitflock {
namespace {

bool averages_pixels(const Node& node, Inputs inputs) {
  if (node.op == "GlobalAveragePool") return true;
  Ints axes = to_ints(inputs.size() > 1 ? inputs[1].tensor : at::Tensor());
  for (std::int64_t& axis : axes) axis = (axis + 4) % 4;
  return node.integer("keepdims", 1) != 0 && (axes == Ints{2, 3} || axes == Ints{3, 2});
}

std::optional<Value> global_average(const Node& node, Inputs inputs, const Ending& ending,
                                    const at::Tensor& scale) {
  const Value& input = inputs[0];
  if (!has_rows(input) || input.tensor.dim() != 4 || !averages_pixels(node, inputs))
    return std::nullopt;
  const Layout layout(input.tensor.sizes(), 1);
  const Ints& sizes = layout.sizes();
  const std::int64_t pixels = sizes[2] * sizes[3];
  // Whole steps add up exactly.
  const HeldRows rows(layout, input.data(), static_cast<float>(input.zero_point));
  const at::Tensor totals = at::empty({sizes[0], sizes[1]}, at::kFloat);
  Block block(layout);
  Block sums(layout);
  for (std::int64_t image = 0; image < sizes[0]; ++image) {
    layout.for_blocks(image * pixels, pixels, [&](std::int64_t first, std::int64_t count) {
      kernels::add_to(sums.rows(count), block.read(rows, first, count).data());
    });
    sums.take_sums(&elements<float>(totals)[image * sizes[1]]);
  }
  Finisher finisher(ending, scale, Layout({sizes[0], sizes[1], 1, 1}, 1), {input.tensor},
                    real_type_of(input));
  if (input.codes.defined() && ending.encoding && !ending.activates()) {
    const std::array bias = {0.0F};
    const std::array multiplier = {input.scale / (finisher.scale() * static_cast<float>(pixels))};
    kernels::requantize(elements<float>(totals), {bias, multiplier, finisher.range()},
                        finisher.output());
  } else {
    finisher.take(0, elements<float>(totals.mul_(input.scale).div_(pixels)));
  }
  return finisher.finish([sizes, pixels](const Passed& passed, Wanted) {
    return Tensors{(passed.gradient / pixels).expand(sizes)};
  });
}

std::unique_ptr<const Step> global_average_on_gpu(const Node& node, Matcher& matcher) {
  if (node.op != "GlobalAveragePool" || codes_in(node, 0, matcher) == nullptr ||
      !is_encoded(node.outputs[0], matcher))
    return nullptr;
  Node fused = as_integer(node);
  const Encoding encoding = Ending::absorb(fused, matcher).encoding.value_or(Encoding{});
  return simple_step(fused, [node, encoding](const Node&, Inputs inputs) {
    return inputs[0].codes.dim() == 4
               ? gpu::global_average(inputs[0], inputs[1].tensor, encoding)
               : gpu::quantize(run_node({node, Tensors{inputs[0].real()}}).front(),
                               inputs[1].tensor, encoding);
  });
}

Value max_pool_codes(const Node& node, Inputs inputs) {
  const Value& input = inputs[0];
  if (!input.codes.is_cpu()) return gpu::max_pool(node, input);
  const kernels::ConvShape shape = pool_shape(node, input.codes.sizes());
  const Ints sizes = {shape.batch, shape.channels, shape.rows.output, shape.columns.output};
  const at::Tensor codes = channels_last(input.codes);
  const at::Tensor largest = empty_channels_last(sizes, at::kByte);
  const at::Tensor winners = empty_channels_last(sizes, at::kByte);
  kernels::max_pool(shape, elements<std::uint8_t>(codes), elements<std::uint8_t>(largest),
                    elements<std::uint8_t>(winners));
  const auto backward = [shape, winners, input_sizes = codes.sizes().vec()](
                            const at::Tensor& incoming, Wanted) {
    const at::Tensor gradient = channels_last(incoming);
    const at::Tensor spread = empty_channels_last(input_sizes, gradient.scalar_type());
    const auto in = [&]<class Real>(Real /*type*/) {
      kernels::max_pool_backward(shape, elements<std::uint8_t>(winners), elements<Real>(gradient),
                                 elements<Real>(spread));
    };
    gradient.scalar_type() == at::kFloat ? in(float{}) : in(kernels::Bfloat16{});
    return Tensors{spread};
  };
  return {with_backward(carrier(sizes, input.tensor.scalar_type()), {input.tensor}, backward),
          largest, input.scale, input.zero_point};
}

}  // namespace

std::unique_ptr<const Step> fuse_global_average(const Node& node, Matcher& matcher) {
  return matcher.runtime.device.is_cpu() ? ended_step(node, matcher, global_average)
                                         : global_average_on_gpu(node, matcher);
}

std::unique_ptr<const Step> fuse_integer_max_pool(const Node& node, Matcher& matcher) {
  const Node* source = codes_in(node, 0, matcher);
  const auto kernel = node.attribute<Ints>("kernel_shape", Ints{});
  if (source == nullptr || node.outputs.size() > 1 || kernel.size() != 2 ||
      c10::multiply_integers(kernel) > kernels::kMostPoolTaps)
    return nullptr;
  Node fused = as_integer(node);
  const Node* next = matcher.links.sole_reader(node.outputs[0]);
  if (quantizes_activation(next, matcher) && next->inputs[1] == source->inputs[1] &&
      QuantizerSpec::of(*next) == QuantizerSpec::of(*source)) {
    fused.outputs = (*matcher.absorbed.insert(next).first)->outputs;
  } else if (!matcher.runtime.device.is_cpu()) {
    return nullptr;
  }
  return simple_step(std::move(fused), max_pool_codes);
}

}  // namespace bitflock
