#include "bitflock/exec/step.h"

#include <ATen/ops/empty.h>

#include "bitflock/exec/operators.h"
#include "bitflock/kernels/quantize.h"

namespace bitflock {
namespace {

at::MemoryFormat layout_for(std::size_t rank) {
  return rank == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
}

class PlainStep : public Step {
 public:
  PlainStep(Node node, std::int64_t baked_batch)
      : Step(std::move(node)), baked_batch_(baked_batch) {}

  [[nodiscard]] std::vector<Value> run(std::span<const Value> inputs,
                                       const Packed* /*packed*/) const override {
    Tensors real;
    for (const Value& input : inputs)
      real.push_back(node().op == "Shape" ? input.tensor : input.real());
    std::vector<Value> outputs;
    for (at::Tensor& output : run_node({node(), real, baked_batch_})) {
      outputs.push_back({std::move(output)});
    }
    return outputs;
  }

 private:
  std::int64_t baked_batch_;
};

}  // namespace

at::Tensor channels_last(const at::Tensor& tensor) {
  return tensor.contiguous(layout_for(tensor.sizes().size()));
}

at::Tensor empty_channels_last(at::IntArrayRef sizes, at::ScalarType type) {
  return at::empty(sizes, at::TensorOptions(type), layout_for(sizes.size()));
}

at::Tensor Value::real() const {
  if (!is_carried()) return tensor;
  const at::Tensor values = empty_channels_last(codes.sizes(), at::kFloat);
  kernels::dequantize(elements<std::uint8_t>(codes), static_cast<float>(zero_point), scale,
                      elements<float>(values));
  return with_backward(values, {tensor}, pass_through);
}

std::unique_ptr<const Step> plain_step(Node node, std::int64_t baked_batch) {
  return std::make_unique<PlainStep>(std::move(node), baked_batch);
}

}  // namespace bitflock
