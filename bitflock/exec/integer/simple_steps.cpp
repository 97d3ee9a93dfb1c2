#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include <array>

#include <c10/util/accumulate.h>
#include "bitflock/exec/integer/gpu_steps.h"
#include "bitflock/exec/operators.h"
#include "bitflock/exec/window.h"
#include "bitflock/kernels/max_pool.h"
#include "bitflock/kernels/parameters.h"

namespace bitflock {
namespace {

using Inputs = std::span<const Value>;

// A step that packs nothing and has one output.
template <class Compute>
class SimpleStep : public Step {
 public:
  SimpleStep(Node node, Compute compute) : Step(std::move(node)), compute_(std::move(compute)) {}
  [[nodiscard]] std::vector<Value> run(Inputs inputs, const Packed* /*packed*/,
                                       Key /*key*/) const override {
    return {compute_(node(), inputs)};
  }

 private:
  Compute compute_;
};

template <class Compute>
std::unique_ptr<const Step> simple_step(Node node, Compute compute) {
  return std::make_unique<SimpleStep<Compute>>(std::move(node), std::move(compute));
}

Value quantize(const at::Tensor& real, const at::Tensor& scale, const Encoding& encoding) {
  TORCH_CHECK(real.scalar_type() == at::kFloat, "only float32 tensors can be quantized");
  if (!scale.is_cpu()) return gpu::quantize(real, scale, encoding);
  const Encoder encoder(encoding, scale, real.sizes(), {real});
  const at::Tensor dense = channels_last(real.detach());
  kernels::quantize(elements<float>(dense), encoder.scale(), encoder.range(), encoder.output());
  return encoder.finish([](const Passed& passed, Wanted) { return Tensors{passed.gradient}; });
}

Value add(Inputs inputs, const Encoding& encoding) {
  const Value& left = inputs[0];
  const Value& right = inputs[1];
  if (left.codes.sizes() != right.codes.sizes()) {
    return quantize(left.real() + right.real(), inputs[2].tensor, encoding);
  }
  if (!left.codes.is_cpu()) return gpu::add(left, right, inputs[2].tensor, encoding);
  const Encoder encoder(encoding, inputs[2].tensor, left.codes.sizes(),
                        {left.tensor, right.tensor});
  const kernels::CodeRange range = encoder.range();
  const kernels::AddFactors factors = kernels::add_factors(
      left.scale / encoder.scale(), static_cast<float>(left.zero_point),
      right.scale / encoder.scale(), static_cast<float>(right.zero_point), range.offset);
  kernels::add_codes(elements<std::uint8_t>(left.codes), elements<std::uint8_t>(right.codes),
                     factors, kernels::add_range(range), encoder.output());
  return encoder.finish(
      [](const Passed& passed, Wanted) { return Tensors{passed.gradient, passed.gradient}; });
}

Value global_average(Inputs inputs, const Encoding& encoding) {
  const Value& input = inputs[0];
  if (input.codes.dim() != 4) {
    const Node plain{"GlobalAveragePool", "", {}, {""}};
    return quantize(run_node({plain, Tensors{input.real()}}).front(), inputs[1].tensor, encoding);
  }
  if (!input.codes.is_cpu()) return gpu::global_average(input, inputs[1].tensor, encoding);
  const Ints sizes = input.codes.sizes().vec();
  const std::int64_t pixels = sizes[2] * sizes[3];
  const Encoder encoder(encoding, inputs[1].tensor, {sizes[0], sizes[1], 1, 1}, {input.tensor});
  const at::Tensor sums = input.codes.sum({2, 3}, false, at::kInt).to(at::kFloat).contiguous();
  const std::array bias = {-static_cast<float>(input.zero_point * pixels)};
  const std::array multiplier = {input.scale / (encoder.scale() * static_cast<float>(pixels))};
  kernels::requantize(elements<float>(sums), {bias, multiplier, encoder.range()}, encoder.output());
  return encoder.finish([sizes, pixels](const Passed& passed, Wanted) {
    return Tensors{(passed.gradient / pixels).expand(sizes)};
  });
}

Value max_pool(const Node& node, Inputs inputs) {
  const Value& input = inputs[0];
  if (!input.codes.is_cpu()) return gpu::max_pool(node, input);
  const kernels::ConvShape shape = pool_shape(node, input.codes.sizes());
  const Ints sizes = {shape.batch, shape.channels, shape.rows.output, shape.columns.output};
  const at::Tensor largest = empty_channels_last(sizes, at::kByte);
  const at::Tensor winners = empty_channels_last(sizes, at::kByte);
  kernels::max_pool(shape, elements<std::uint8_t>(input.codes), elements<std::uint8_t>(largest),
                    elements<std::uint8_t>(winners));
  const auto backward = [shape, winners, input_sizes = input.codes.sizes().vec()](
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

template <class T>
std::span<T> filter_of(const at::Tensor& weights, std::size_t index) {
  const auto size = static_cast<std::size_t>(weights.numel() / weights.size(0));
  return elements<T>(weights).subspan(index * size, size);
}

Value quantize_filters(const at::Tensor& filters, const at::Tensor& scale,
                       kernels::CodeRange range) {
  const at::Tensor weights = channels_last(filters.detach());
  const at::Tensor codes = empty_channels_last(weights.sizes(), at::kChar);
  const at::Tensor values = empty_channels_last(weights.sizes(), at::kFloat);
  const std::span<const float> steps = elements<float>(scale);
  for (std::size_t k = 0; k < steps.size(); ++k) {
    kernels::quantize_filter(filter_of<float>(weights, k), steps[k], range,
                             filter_of<std::int8_t>(codes, k), filter_of<float>(values, k));
  }
  const auto backward = [weights, range, saved = scale.detach()](const at::Tensor& incoming,
                                                                 Wanted) {
    const at::Tensor gradient = channels_last(incoming);
    const at::Tensor passed = empty_channels_last(weights.sizes(), at::kFloat);
    const at::Tensor scale_gradient = at::zeros(saved.sizes());
    const std::span<float> by_filter = elements<float>(scale_gradient);
    for (std::size_t k = 0; k < by_filter.size(); ++k) {
      by_filter[k] = kernels::quantize_filter_backward(
          filter_of<float>(weights, k), elements<float>(saved)[k], range,
          filter_of<float>(gradient, k), filter_of<float>(passed, k));
    }
    return Tensors{passed, scale_gradient};
  };
  return {with_backward(values, {filters, scale}, backward), codes};
}

Value quantize_weights(const Node& node, Inputs inputs) {
  const QuantizerSpec spec = QuantizerSpec::of(node);
  const at::Tensor filters = spec.axis == 0 ? inputs[0].tensor : inputs[0].tensor.t();
  const Value rounded = (filters.is_cpu() ? quantize_filters : gpu::quantize_filters)(
      filters, inputs[1].tensor.expand({filters.size(0)}).contiguous(),
      {static_cast<float>(spec.low), static_cast<float>(spec.high), 0});
  return spec.axis == 0 ? rounded : Value{rounded.tensor.t(), rounded.codes.t()};
}

}  // namespace

std::unique_ptr<const Step> fuse_quantize(const Node& node, Matcher& matcher) {
  if (!quantizes_activation(&node, matcher)) return nullptr;
  return simple_step(as_integer(node),
                     [encoding = encoding_of(node, matcher.runtime)](const Node&, Inputs inputs) {
                       return quantize(inputs[0].widened(), inputs[1].tensor, encoding);
                     });
}

std::unique_ptr<const Step> fuse_quantize_weights(const Node& node, Matcher& matcher) {
  return quantizes_weights(&node, matcher) ? simple_step(as_integer(node), quantize_weights)
                                           : nullptr;
}

std::unique_ptr<const Step> fuse_integer_add(const Node& node, Matcher& matcher) {
  const std::optional<Epilogue> epilogue = Epilogue::of(node, matcher);
  if (!epilogue || node.inputs.size() != 2 || codes_in(node, 1, matcher) == nullptr) return nullptr;
  return simple_step(epilogue->absorb(as_integer(node), matcher),
                     [encoding = epilogue->encoding](const Node&, Inputs inputs) {
                       return add(inputs, encoding);
                     });
}

// Only where the output has the input's codes.
std::unique_ptr<const Step> fuse_integer_max_pool(const Node& node, Matcher& matcher) {
  const std::optional<Epilogue> epilogue = Epilogue::of(node, matcher);
  if (!epilogue || epilogue->activation != nullptr || node.outputs.size() > 1) return nullptr;
  const Node& source = *codes_in(node, 0, matcher);
  const auto kernel = node.attribute<Ints>("kernel_shape");
  if (epilogue->quantizer->inputs[1] != source.inputs[1] ||
      encoding_of(source, matcher.runtime).spec != epilogue->encoding.spec || kernel.size() != 2 ||
      c10::multiply_integers(kernel) > kernels::kMostPoolTaps)
    return nullptr;
  Node fused = epilogue->absorb(as_integer(node), matcher);
  fused.inputs.pop_back();  // so its scale gets no gradient from here
  return simple_step(std::move(fused), max_pool);
}

std::unique_ptr<const Step> fuse_integer_global_average(const Node& node, Matcher& matcher) {
  const std::optional<Epilogue> epilogue = Epilogue::of(node, matcher);
  if (!epilogue) return nullptr;
  return simple_step(epilogue->absorb(as_integer(node), matcher),
                     [encoding = epilogue->encoding](const Node&, Inputs inputs) {
                       return global_average(inputs, encoding);
                     });
}

}  // namespace bitflock
