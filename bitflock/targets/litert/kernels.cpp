#include "bitflock/targets/litert/kernels.h"

#include "bitflock/targets/litert/lowering.h"

namespace bitflock::litert {

bool runs_in_float(const Graph& graph, const Node& node) {
  const at::Tensor other = graph.constant(node, 1);
  if (node.op == "Div") return !other.defined();
  if (node.op == "Pow") return !other.defined() || other.numel() > 1 || other.item<double>() != 2;
  return node.is_any_of({"LayerNormalization", "LogSoftmax", "Mod"});
}

Coding fixed_coding(bool is_signed, const Coding& like) {
  if (!like.is_codes()) return like;
  if (like.type == at::kShort) return {like.type, 0x1p-15F};
  return is_signed ? Coding{like.type, 0x1p-7F} : Coding{like.type, 0x1p-8F, INT8_MIN};
}

std::optional<FixedScale> fixed_scale(const Node* node, int bits, const Target& target) {
  if (!target.integer_only || node == nullptr ||
      !node->is_any_of({"LpNormalization", "Sigmoid", "Softmax", "Tanh"}))
    return std::nullopt;
  if (bits > 8 && target.slow_symmetric_16_bits)
    return FixedScale{0x1p-15F, {INT16_MIN, INT16_MAX}};
  const std::int64_t levels = std::int64_t{1} << bits;
  const std::int64_t zero_point = node->is_any_of({"LpNormalization", "Tanh"}) ? levels / 2 : 0;
  return FixedScale{1 / static_cast<float>(levels - zero_point), {0, levels - 1, zero_point}};
}

}  // namespace bitflock::litert
