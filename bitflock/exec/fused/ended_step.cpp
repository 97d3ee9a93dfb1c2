#include "bitflock/exec/fused/ended_step.h"

namespace bitflock {

Node as_integer(Node node) {
  node.name = node.label();
  node.op = node.op == kQuantizer ? "Quantize" : "Integer" + node.op;
  return node;
}

std::unique_ptr<const Step> ended_step(const Node& node, Matcher& matcher, EndedCompute compute) {
  if (!matcher.runtime.device.is_cpu() || node.outputs.size() != 1 ||
      !matcher.flow.varies(node.outputs[0]))
    return nullptr;
  Node fused = node;
  const Ending ending = Ending::absorb(fused, matcher);
  const std::shared_ptr<const Step> plain = plain_step(node, matcher.runtime);
  return simple_step(
      ending.encoding && codes_in(node, 0, matcher) != nullptr ? as_integer(fused) : fused,
      [=](const Node& /*fused*/, Inputs inputs) {
        const Inputs own = inputs.first(inputs.size() - 1);
        const at::Tensor& scale = inputs.back().tensor;
        const std::optional<Value> result = compute(plain->node(), own, ending, scale);
        return result ? *result : finished(ending, plain->run(own, nullptr, Key(0)).front(), scale);
      });
}

}  // namespace bitflock
