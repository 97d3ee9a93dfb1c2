#include "bitflock/exec/step.h"

#include <ATen/ops/empty.h>

#include "bitflock/device/gpu_kernels.h"
#include "bitflock/exec/fused/layout.h"
#include "bitflock/exec/operators.h"

namespace bitflock {
namespace {

at::MemoryFormat layout_for(std::size_t rank) {
  return rank == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
}

class PlainStep : public Step {
 public:
  PlainStep(Node node, const Runtime& runtime)
      : Step(std::move(node)), runtime_(runtime), computed_inputs_(computed_inputs(this->node())) {}

  [[nodiscard]] std::vector<Value> run(std::span<const Value> inputs, const Packed* /*packed*/,
                                       Key /*key*/) const override {
    Tensors operands;
    const bool on_gpu = computes_on_gpu(inputs);
    for (const Value& input : inputs) {
      const bool from_host =
          input.on_host.defined() && (!on_gpu || operands.size() >= computed_inputs_);
      operands.push_back(from_host ? input.on_host : operand(input, operands.size()));
    }
    const std::int64_t baked = runtime_.batching.all_at_once ? runtime_.batching.baked : 0;
    std::vector<Value> outputs;
    for (at::Tensor& output : run_node({node(), operands, baked})) {
      outputs.push_back({std::move(output)});
    }
    return outputs;
  }

 private:
  // Arithmetic on sizes and constants stays on the host, which needs its results.
  [[nodiscard]] bool computes_on_gpu(std::span<const Value> inputs) const {
    return std::ranges::any_of(
        inputs.first(std::min(inputs.size(), computed_inputs_)), [](const Value& input) {
          return input.tensor.defined() && !input.tensor.is_cpu() && !input.on_host.defined();
        });
  }

  [[nodiscard]] at::Tensor operand(const Value& input, std::size_t index) const {
    if (node().op == "Shape" || !input.tensor.defined()) return input.tensor;
    if (runtime_.precision == at::kFloat || has_trait(node(), kJoinsBfloat16) ||
        (index == 0 && has_trait(node(), kTakesBfloat16)))
      return input.real();
    return node().op == "Conv" ? input.real().to(runtime_.precision) : input.widened();
  }

  Runtime runtime_;
  std::size_t computed_inputs_;
};

}  // namespace

at::Tensor channels_last(const at::Tensor& tensor) {
  const bool is_part_of_rows = tensor.dim() == 4 && tensor.is_cpu() && !tensor.requires_grad() &&
                               !tensor.is_non_overlapping_and_dense() && tensor.stride(1) == 1;
  if (is_part_of_rows) return Layout(tensor.sizes(), 1).dense(tensor);
  return tensor.contiguous(layout_for(tensor.sizes().size()));
}

at::Tensor empty_channels_last(at::IntArrayRef sizes, at::ScalarType type) {
  return at::empty(sizes, at::TensorOptions(type), layout_for(sizes.size()));
}

at::Tensor Value::real() const {
  if (!is_carried()) return tensor;
  if (values.defined()) return with_backward(values.detach(), {tensor}, pass_through);
  return with_backward(codes.is_cpu() ? dense_values(*this, Layout::of(codes), at::kFloat)
                                      : gpu::decode(codes, gpu_scale),
                       {tensor}, pass_through);
}

at::Tensor Value::widened() const {
  const at::Tensor own = real();
  return own.defined() && own.dtype() == at::kBFloat16 ? own.to(at::kFloat) : own;
}

std::unique_ptr<const Step> plain_step(Node node, const Runtime& runtime) {
  return std::make_unique<PlainStep>(std::move(node), runtime);
}

}  // namespace bitflock
