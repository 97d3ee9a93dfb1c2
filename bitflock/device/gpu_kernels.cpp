#include "bitflock/device/gpu_kernels.h"

#include <ATen/ops/empty_like.h>

#include "bitflock/device/gpu.h"
#include "bitflock/kernels/gpu/kernel.h"

namespace bitflock::gpu {
namespace {

using namespace kernels::gpu;

template <class T>
T* address(const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  TORCH_CHECK(tensor.device() == this_gpu()->traits().device,
              "Expected all tensors to be on the same device, but a kernel got one on ",
              tensor.device());
  TORCH_INTERNAL_ASSERT(tensor.is_non_overlapping_and_dense());
  return tensor.data_ptr<T>();
}

Reals reals(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kBFloat16) return {address<at::BFloat16>(tensor), true};
  return {address<float>(tensor), false};
}

// A view into a larger tensor may begin where a pack cannot be read.
at::Tensor aligned(const at::Tensor& tensor) {
  const auto place = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
  return place % kAlignment == 0 ? tensor : tensor.clone();
}

at::Tensor like(const at::Tensor& tensor, at::ScalarType type) {
  return at::empty_like(tensor, type);
}

at::Tensor floats(at::IntArrayRef sizes, const at::Tensor& beside) {
  return beside.new_empty(sizes, beside.options().dtype(at::kFloat));
}

template <class Body>
void launch(const Body& body) {
  this_gpu()->launch({body});
}

template <class Source>
Coded encode(const Source& source, const at::Tensor& example, std::int64_t channels,
             const Coding& coding) {
  Coded coded{like(example, coding.type), coding.traced ? like(example, at::kChar) : at::Tensor()};
  launch(Encode<Source>{Grid::over(example.numel(), channels), source, coding.limits,
                        address<float>(coding.scale), reals(coded.steps),
                        address<std::int8_t>(coded.traces)});
  return coded;
}

FromFunction source_of(const Function& function, const at::Tensor& input) {
  return {reals(input), address<float>(function.input.scale), function.activation,
          address<float>(function.table), function.input.zero_point};
}

}  // namespace

Coded encode_values(const at::Tensor& values, const Coding& coding) {
  const at::Tensor source = aligned(values);
  return encode(FromValues{reals(source)}, source, 0, coding);
}

Coded encode_sums(const at::Tensor& sums, const LayerFactors& factors, const Coding& coding) {
  return encode(
      FromSums{reals(sums), address<float>(factors.offsets), address<float>(factors.multiplier)},
      sums, factors.offsets.numel(), coding);
}

Coded encode_addition(const Term& left, const Term& right, const Coding& coding) {
  const auto term = [](const Term& of) {
    return FromAddition::Term{reals(of.steps), address<float>(of.scale),
                              static_cast<float>(of.zero_point)};
  };
  return encode(FromAddition{term(left), term(right)}, left.steps, 0, coding);
}

at::Tensor decode(const at::Tensor& steps, const at::Tensor& scale) {
  at::Tensor values = like(steps, at::kFloat);
  launch(Decode{Grid::over(steps.numel()), reals(steps), address<float>(scale),
                address<float>(values)});
  return values;
}

Coded encode_function(const Function& function, const Coding& coding) {
  const at::Tensor input = aligned(function.input.steps);
  return encode(source_of(function, input), input, 0, coding);
}

at::Tensor apply_function(const Function& function, at::ScalarType type,
                          const at::Tensor& gradient) {
  const at::Tensor input = aligned(function.input.steps);
  const at::Tensor incoming = gradient.defined() ? aligned(gradient) : gradient;
  at::Tensor results = like(input, type);
  launch(ApplyFunction{Grid::over(input.numel()), source_of(function, input),
                       incoming.defined() ? reals(incoming) : Reals{}, reals(results)});
  return results;
}

Gradients pass_gradient(const at::Tensor& gradient, const at::Tensor& traces, const Coding& coding,
                        bool sum_channels) {
  const at::Tensor incoming = aligned(gradient);
  const Grid grid = Grid::over(incoming.numel(), sum_channels ? incoming.size(1) : 0);
  const at::Tensor passed = at::empty_like(incoming);
  const at::Tensor for_scale = floats({grid.threads}, incoming);
  const at::Tensor for_channels =
      sum_channels ? floats({grid.stride() / grid.channels, grid.channels}, incoming)
                   : at::Tensor();
  launch(PassGradient{grid, reals(incoming), address<std::int8_t>(traces), coding.limits,
                      address<float>(coding.scale), reals(passed), address<float>(for_scale),
                      address<float>(for_channels)});
  return {passed, for_scale.sum().view_as(coding.scale),
          sum_channels ? for_channels.sum(0) : at::Tensor()};
}

std::pair<at::Tensor, at::Tensor> round_filters(const at::Tensor& weights, const at::Tensor& scales,
                                                kernels::CodeRange range) {
  const at::Tensor codes = like(weights, at::kChar);
  const at::Tensor values = at::empty_like(weights);
  launch(RoundWeights{weights.numel(), weights.numel() / scales.numel(), address<float>(weights),
                      address<float>(scales), range, address<std::int8_t>(codes),
                      address<float>(values)});
  return {codes, values};
}

Gradients pass_filter_gradient(const at::Tensor& weights, const at::Tensor& scales,
                               kernels::CodeRange range, const at::Tensor& gradient) {
  const at::Tensor passed = at::empty_like(weights);
  const at::Tensor sums = floats({scales.numel(), PassWeightGradient::kThreadsPerRow}, weights);
  launch(PassWeightGradient{sums.numel(), weights.numel() / scales.numel(), address<float>(weights),
                            address<float>(scales), range, address<float>(gradient),
                            address<float>(passed), address<float>(sums)});
  return {passed, sums.sum(1)};
}

LayerFactors layer_factors(const at::Tensor& bias, const at::Tensor& input_scale,
                           const at::Tensor& weight_scales, const at::Tensor& output_scale) {
  LayerFactors factors{at::empty_like(weight_scales), at::empty_like(weight_scales)};
  launch(FindLayerFactors{weight_scales.numel(), address<float>(bias), address<float>(input_scale),
                          address<float>(weight_scales), address<float>(output_scale),
                          address<float>(factors.offsets), address<float>(factors.multiplier)});
  return factors;
}

void limit_pair_sums(const at::Tensor& rows, const at::Tensor& limits) {
  const std::int64_t row_size = rows.numel() / limits.numel();
  launch(LimitPairSums{row_size / 2 * limits.numel(), row_size, address<float>(limits),
                       address<float>(rows)});
}

void update(const Update& tensors, kernels::AdamWStep adamw, kernels::SgdStep sgd) {
  const std::int64_t count = tensors.weights.numel();
  launch(UpdateWeights{count, count / tensors.units.numel(), address<float>(tensors.units),
                       address<float>(tensors.gradients), address<float>(tensors.weights),
                       address<float>(tensors.means), address<float>(tensors.powers), adamw, sgd});
}

at::Tensor extent_with_zero(const at::Tensor& values) {
  const at::Tensor source = aligned(values);
  Grid grid = Grid::over(source.numel());
  grid.threads = std::max<std::int64_t>(grid.threads, 1);
  const at::Tensor ends = floats({2, grid.threads}, source);
  launch(FindExtent{grid, address<float>(source), address<float>(ends)});
  return ends.amax(1);
}

void count_nonzero_into_bins(const at::Tensor& values, kernels::Extent extent,
                             const at::Tensor& counts, const at::Tensor& outside) {
  const at::Tensor source = aligned(values);
  launch(CountIntoBins{Grid::over(source.numel()), address<float>(source), extent,
                       kernels::Bins::over(extent, counts.numel()), address<std::int64_t>(counts),
                       address<std::int64_t>(outside)});
}

}  // namespace bitflock::gpu
