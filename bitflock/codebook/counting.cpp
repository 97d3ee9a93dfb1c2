#include "bitflock/codebook/counting.h"

#include "bitflock/exec/flow.h"
#include "bitflock/graph/codebooks.h"
#include "bitflock/train/trainable.h"

namespace bitflock {

std::int64_t counted_bytes(const Graph& graph, const std::string& weights) {
  const std::optional<Codebook> codebook = codebook_of(graph, weights);
  if (!codebook) return 4 * graph.initializers.at(weights).numel();
  const std::int64_t bits = codebook->indices.numel() * index_bits(codebook->codewords.size(0));
  return (bits + 7) / 8 + 2 * codebook->codewords.numel() +
         (codebook->gain.defined() ? 4 * codebook->gain.numel() : 0);
}

std::int64_t counted_bytes(const Graph& graph) {
  std::int64_t total = 0;
  TensorSet counted;
  for (const LayerWeight& weight : layer_weights(graph)) {
    if (counted.insert(weight.name).second) total += counted_bytes(graph, weight.name);
  }
  return total;
}

}  // namespace bitflock
