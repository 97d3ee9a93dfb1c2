#include <ATen/ops/cat.h>

#include <algorithm>

#include "bitflock/exec/layers.h"
#include "bitflock/passes/channel_groups.h"

namespace bitflock {

Graph pad_depthwise_channels(Graph graph, std::int64_t multiple) {
  const Graph original = graph;
  const Links links(original);
  // These would know the old number.
  const auto counts_channels = [&](const std::string& tensor) {
    return std::ranges::any_of(links.readers(tensor), [](const Node* reader) {
      return has_trait(*reader, kReadsOnlyShape) || reader->is_any_of({"Reshape", "Resize"});
    });
  };
  for (const ChannelGroup& group : channel_groups(original, {})) {
    const std::int64_t more = (multiple - group.size % multiple) % multiple;
    std::set<const Node*> depthwise;
    bool is_fixed = std::ranges::any_of(group.activations, counts_channels);
    for (const auto& [name, axis] : group.parameters) {
      const Node& node = *links.sole_reader(name);
      if (node.op == "Conv" && is_depthwise(node, original.constant(node, 1)))
        depthwise.insert(&node);
      is_fixed |= std::ranges::count(group.readers, name) == 0 && counts_channels(node.outputs[0]);
    }
    if (more == 0 || 3 * more > group.size || depthwise.empty() || is_fixed) continue;
    // A new channel repeats an old one, so it suits any activation. Its readers give it no weight.
    for (const auto& [name, axis] : group.parameters) {
      at::Tensor& values = graph.initializers.at(name);
      const bool is_read = std::ranges::count(group.readers, name) > 0 &&
                           axis != output_axis(*links.sole_reader(name), values);
      values = at::cat({values, values.narrow(axis, 0, more).mul(is_read ? 0 : 1)}, axis);
    }
    for (const Node* node : depthwise)
      graph.nodes[node - original.nodes.data()].attributes["group"] = group.size + more;
  }
  return graph;
}

}  // namespace bitflock
