// Operators with weights, and products of matrices.

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include "bitflock/exec/quantizer.h"
#include "bitflock/graph/builder.h"
#include "bitflock/targets/litert/lowering.h"
#include "bitflock/targets/litert/windows.h"

namespace bitflock::litert {
namespace {

// Each with its outputs along the first axis.
struct Filters {
  at::Tensor weights;
  at::Tensor scales;  // undefined if they are not quantized
  at::Tensor bias;

  void scale_by(const at::Tensor& gain, const at::Tensor& offset) {
    weights = weights * along_axis(gain, weights, 0);
    bias = bias * gain + offset;
    if (scales.defined()) scales = scales * gain.abs().masked_fill(gain == 0, 1);
  }
};

// The axis along which alone a constant varies, once it is broadcast to so many axes.
std::optional<std::int64_t> varying_axis(const at::Tensor& values, std::int64_t rank) {
  for (std::int64_t axis = 0; axis < values.dim() && values.dim() <= rank; ++axis) {
    if (values.size(axis) == values.numel() && values.numel() > 1)
      return axis + rank - values.dim();
  }
  return std::nullopt;
}

// Lets the filters do the node's work on their result, if it only scales and shifts their outputs.
bool absorb(const Lowering& lowering, const Node& node, const std::string& result,
            std::int64_t axis, Filters& filters) {
  const auto is_other = [&](const std::string& name) { return !lowering.is_constant(name); };
  if (std::ranges::count_if(node.inputs, is_other) != 1) return false;
  if (node.op == "BatchNormalization" && axis == 1) {
    const Tensors own = lowering.examples(node);
    const at::Tensor gain = own[1] / (own[4] + node.attribute<float>("epsilon", 1e-5F)).sqrt();
    filters.scale_by(gain, own[2] - own[3] * gain);
    return true;
  }
  if (!node.is_any_of({"Add", "Div", "Mul", "Sub"})) return false;
  const bool comes_first = node.inputs[0] == result;
  const at::Tensor& other = lowering.example(node.inputs[comes_first ? 1 : 0]);
  if (lowering.sizes(node.outputs[0]) != lowering.sizes(result) ||
      (other.numel() > 1 && varying_axis(other, lowering.example(result).dim()) != axis) ||
      (node.op == "Div" && !comes_first))
    return false;
  const at::Tensor values = other.flatten();
  const at::Tensor one = at::ones({1});
  if (node.op == "Add") filters.scale_by(one, values);
  if (node.op == "Sub") filters.scale_by(comes_first ? one : -one, comes_first ? -values : values);
  if (node.is_any_of({"Div", "Mul"}))
    filters.scale_by(node.op == "Mul" ? values : 1 / values, at::zeros({1}));
  return true;
}

// Of a layer whose `weights` have been turned to have their outputs first.
Filters filters_of(const Lowering& lowering, const Node& layer, const at::Tensor& weights) {
  Filters filters{weights, {}, at::zeros({weights.size(0)})};
  const Node* quantizer = lowering.links().producer(layer.inputs[1]);
  if (quantizer == nullptr || quantizer->op != kQuantizer) return filters;
  const QuantizerSpec spec = QuantizerSpec::of(*quantizer);
  const at::Tensor scales = lowering.constant(*quantizer, 1);
  const at::Tensor given = lowering.constant(*quantizer, 0);
  if (spec.zero_point != 0 || spec.low >= 0 || spec.bits() > 8 ||
      (scales.numel() > 1 && spec.axis != output_axis(layer, given)))
    refuse(layer, "its weights are not signed, symmetric bytes with scales along its outputs");
  filters.scales = scales.flatten();
  return filters;
}

void add_bias(const Lowering& lowering, const Node& layer, Filters& filters) {
  if (!layer.has_input(2)) return;
  const at::Tensor bias = lowering.constant(layer, 2);
  if (bias.numel() != 1 && (bias.numel() != filters.bias.numel() || bias.size(-1) != bias.numel()))
    refuse(layer, "its bias is not one for each output");
  filters.bias = filters.bias + bias.flatten() * layer.attribute<float>("beta", 1);
}

// A layer with all that is folded into it.
class Layer {
 public:
  Layer(Lowering& lowering, const std::string& input, std::string result, std::int64_t axis,
        Filters filters)
      : network_(lowering.network()), filters_(std::move(filters)) {
    for (const Node* next = lowering.links().sole_reader(result);
         next != nullptr && absorb(lowering, *next, result, axis, filters_);
         next = lowering.links().sole_reader(result))
      result = next->outputs[0];
    ending_ = lowering.ending(result, {input});
    if (!filters_.scales.defined()) ending_.coding = {};
    input_ = lowering.operand(input, ending_);
  }

  [[nodiscard]] const Placed& input() const { return input_; }
  [[nodiscard]] Ending& ending() { return ending_; }

  /// The weights, stored in this order, and the bias.
  std::pair<Id, Id> parameters(const Ints& order) {
    const Coding given = network_.coding(input_.id);
    if (!given.is_codes())
      return {network_.constant(filters_.weights.permute(order), {}),
              network_.constant(filters_.bias, {})};
    const bool is_wide = given.type == at::kShort;
    // Half of the sums' range is left for the products.
    const at::Tensor least = filters_.bias.abs() / (given.scale * (is_wide ? 0x1p40 : 0x1p30));
    const at::Tensor scales =
        filters_.scales.maximum(filters_.scales.numel() == 1 ? least.max() : least);
    const at::Tensor steps = filters_.weights / along_axis(scales, filters_.weights, 0);
    const Id weights = codes(steps.clamp(INT8_MIN, INT8_MAX).permute(order), at::kChar, scales);
    network_.subgraph.tensors[weights].axis =
        static_cast<std::int32_t>(Placed{0, order}.place_of(0));
    const at::Tensor sums = scales * given.scale;
    return {weights,
            codes(filters_.bias.to(at::kDouble) / sums, is_wide ? at::kLong : at::kInt, sums)};
  }

 private:
  Id codes(const at::Tensor& steps, at::ScalarType type, const at::Tensor& scales) {
    const Id id = network_.constant(steps.round(), {type});
    const at::Tensor own = scales.contiguous();
    network_.subgraph.tensors[id].scales.assign(own.const_data_ptr<float>(),
                                                own.const_data_ptr<float>() + own.numel());
    return id;
  }

  Network& network_;
  Filters filters_;
  Ending ending_;
  Placed input_;
};

Id convolve(Network& network, Layer& layer, const Windowed& map, const kernels::ConvShape& shape,
            const Ints& result) {
  const bool by_channel = shape.groups == shape.channels && shape.groups > 1;
  const auto [weights, bias] = layer.parameters(by_channel ? Ints{1, 2, 3, 0} : nhwc());
  Options options = {map.padding, shape.columns.stride, shape.rows.stride};
  if (by_channel) options.emplace_back(shape.filters / shape.channels);
  options.insert(options.end(),
                 {layer.ending().fuse(), shape.columns.dilation, shape.rows.dilation});
  const Builtin dense = shape.groups > 1 ? kGroupedConv : kConv;
  return network.add(by_channel ? kDepthwiseConv : dense, {map.input, weights, bias}, result,
                     layer.ending().coding, options);
}

void convolution(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  const at::Tensor weights = lowering.constant(node, 1);
  if (weights.dim() != 4) refuse(node, "it does not convolve over two axes");
  Filters filters = filters_of(lowering, node, weights);
  add_bias(lowering, node, filters);
  Layer layer(lowering, node.inputs[0], node.outputs[0], 1, filters);
  const kernels::ConvShape shape =
      conv_shape(node, lowering.sizes(node.inputs[0]), weights.sizes());
  // To a filter of one pixel, the order of the other axes is all the same.
  const Placed map = shape.is_pointwise() && layer.input().order == Ints{0, 3, 2, 1}
                         ? layer.input()
                         : network.in_order(layer.input(), nhwc());
  const Windowed padded = shape.is_pointwise()
                              ? Windowed{map.id, kValid}
                              : windowed(network, map, {shape.rows, shape.columns});
  const Ints result = stored(lowering.sizes(node.outputs[0]), map.order);
  lowering.finish({convolve(network, layer, padded, shape, result), map.order}, layer.ending());
}

void transposed_convolution(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  const at::Tensor weights = lowering.constant(node, 1);
  if (weights.dim() != 4 || node.integer("group", 1) != 1 ||
      node.attribute<Ints>("dilations", Ints{1, 1}) != Ints{1, 1})
    refuse(node, "LiteRT has it only over two axes, without groups or dilation");
  Filters filters = filters_of(lowering, node, weights.transpose(0, 1));
  add_bias(lowering, node, filters);
  Layer layer(lowering, node.inputs[0], node.outputs[0], 1, filters);
  const auto strides = node.attribute<Ints>("strides", Ints{1, 1});
  const auto automatic = node.attribute<std::string>("auto_pad", "NOTSET");
  const Ints from = lowering.sizes(node.inputs[0]);
  const Ints to = lowering.sizes(node.outputs[0]);
  Ints whole = to;
  Ints starts(4);
  bool is_same = true;
  for (const std::size_t axis : {2, 3}) {
    const std::int64_t stride = strides[axis - 2];
    const std::int64_t covered = (from[axis] - 1) * stride + weights.sizes()[axis];
    const std::int64_t excess = std::max<std::int64_t>(
        0, covered + node.attribute<Ints>("output_padding", Ints{0, 0})[axis - 2] - to[axis]);
    starts[axis] = node.attribute<Ints>("pads", Ints(4))[axis - 2];
    if (automatic.starts_with("SAME") || node.attributes.contains("output_shape"))
      starts[axis] = automatic == "SAME_UPPER" ? excess / 2 : excess - excess / 2;
    whole[axis] = std::max(covered, starts[axis] + to[axis]);
    is_same &= to[axis] == from[axis] * stride &&
               starts[axis] == std::max<std::int64_t>(0, covered - to[axis]) / 2;
  }
  const Ints shape = stored(is_same ? to : whole, nhwc());
  const auto [filter, bias] = layer.parameters(nhwc());
  const Id input = network.in_order(layer.input(), nhwc()).id;
  const Placed result = {
      network.add(kTransposeConv, {network.numbers(shape), filter, input, bias}, shape,
                  layer.ending().coding, {is_same ? kSame : kValid, strides[1], strides[0]}),
      nhwc()};
  lowering.finish(is_same ? result : network.sliced(result, starts, to, Ints(4, 1)),
                  layer.ending());
}

void batched_product(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  const Ints sizes = lowering.sizes(node.outputs[0]);
  const auto is_vector = [&](const std::string& name) { return lowering.example(name).dim() < 2; };
  if (node.op != "MatMul" || std::ranges::any_of(node.inputs, is_vector))
    refuse(node, "it is neither a layer nor a MatMul of matrices");
  const Ending ending = lowering.ending(node.outputs[0], node.inputs);
  const Ints order = counting(sizes.size());
  Ints second = order;
  const std::string& other = node.inputs[1];
  const bool is_turned = !lowering.is_constant(other) &&
                         lowering.value(other).place_of(-1) < lowering.value(other).place_of(-2);
  if (is_turned) std::swap(second.back(), second.end()[-2]);
  const Id result = network.add(kBatchMatMul,
                                {lowering.aligned(node.inputs[0], order, ending, false),
                                 lowering.aligned(other, second, ending, false)},
                                sizes, ending.coding, {Flag{0}, static_cast<Flag>(is_turned)});
  lowering.finish({result, order}, ending);
}

void product(Lowering& lowering, const Node& node) {
  Network& network = lowering.network();
  if (!lowering.is_constant(node.inputs[1]) || lowering.example(node.inputs[1]).dim() != 2) {
    batched_product(lowering, node);
    return;
  }
  const at::Tensor weights = lowering.constant(node, 1);
  Filters filters =
      filters_of(lowering, node, output_axis(node, weights) == 0 ? weights : weights.t());
  filters.scale_by(at::ones({1}) * node.attribute<float>("alpha", 1), at::zeros({1}));
  add_bias(lowering, node, filters);
  const Ints sizes = lowering.sizes(node.outputs[0]);
  Layer layer(lowering, node.inputs[0], node.outputs[0], std::ssize(sizes) - 1, filters);
  const Placed rows = network.with_last(
      node.integer("transA", 0) != 0 ? Network::transposed(layer.input(), {1, 0}) : layer.input(),
      -1);
  const auto [matrix, bias] = layer.parameters({0, 1});
  const Id result = network.add(
      kFullyConnected, {rows.id, matrix, bias}, stored(sizes, rows.order), layer.ending().coding,
      {layer.ending().fuse(), Flag{0}, static_cast<Flag>(sizes.size() != 2)});
  lowering.finish({result, rows.order}, layer.ending());
}

void batch_norm(Lowering& /*lowering*/, const Node& node) {
  refuse(node, "its parameters are no constants");
}

}  // namespace

// As a depthwise filter of one pixel, which has a scale for each channel and a bias of 32 bits.
bool lower_affine(Lowering& lowering, const Node& node) {
  const bool normalizes = node.op == "BatchNormalization";
  if (!normalizes && !node.is_any_of({"Add", "Div", "Mul", "Sub"})) return false;
  const std::size_t own = lowering.is_constant(node.inputs[0]) ? 1 : 0;
  const std::string& input = node.inputs[own];
  const Ints sizes = lowering.sizes(input);
  const std::optional<std::int64_t> axis =
      normalizes ? 1 : varying_axis(lowering.example(node.inputs[1 - own]), std::ssize(sizes));
  if (!axis || (!normalizes && !lowering.ending(node.outputs[0], {input}).coding.is_codes()))
    return false;
  const std::int64_t channels = sizes[*axis];
  Filters filters{at::ones({channels, 1, 1, 1}), at::ones({channels}) / INT8_MAX,
                  at::zeros({channels})};
  if (!absorb(lowering, node, input, *axis, filters)) return false;
  Network& network = lowering.network();
  Layer layer(lowering, input, node.outputs[0], *axis, filters);
  const Placed rows = network.with_last(layer.input(), *axis);
  const Ints shape = network.shape(rows.id);
  const Ints as_map =
      shape.size() == 4 ? shape : Ints{1, 1, lowering.example(input).numel() / channels, channels};
  const Id map = network.reshaped({rows.id, counting(shape.size())}, as_map).id;
  const Id result =
      convolve(network, layer, {map, kValid}, {1, channels, channels, channels}, as_map);
  lowering.finish({network.reshaped({result, counting(4)}, shape).id, rows.order}, layer.ending());
  return true;
}

std::vector<Rule> layer_rules() {
  return {{"BatchNormalization", batch_norm},
          {"Conv", convolution},
          {"ConvTranspose", transposed_convolution},
          {"Gemm", product},
          {"MatMul", product}};
}

}  // namespace bitflock::litert
