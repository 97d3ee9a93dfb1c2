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

std::optional<FixedScale> fixed_scale(const Node* node, int bits) {
  if (node == nullptr || !node->is_any_of({"LpNormalization", "Sigmoid", "Softmax", "Tanh"}))
    return std::nullopt;
  const Coding coding = fixed_coding(node->is_any_of({"LpNormalization", "Tanh"}),
                                     {bits > 8 ? at::kShort : at::kChar, 1});
  return FixedScale{coding.scale, bits > 8
                                      ? QuantizerSpec{INT16_MIN, INT16_MAX}
                                      : QuantizerSpec{0, UINT8_MAX, coding.zero_point - INT8_MIN}};
}

}  // namespace bitflock::litert
