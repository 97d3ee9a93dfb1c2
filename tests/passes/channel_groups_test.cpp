#include "bitflock/passes/channel_groups.h"

#include "tests/support.h"

namespace bitflock {
namespace {

// A stem of 6 channels, a residual block with 4 inside, and a head.
Graph residual_network(std::string_view activation) {
  TestGraph net;
  const auto conv = [&](const std::string& x, std::int64_t from, std::int64_t to) {
    return net.node("Conv", {x, net.weights({to, from, 1, 1}, 1), net.weights({to}, 1)});
  };
  const std::string stem = conv("x", 3, 6);
  const std::string inner = net.node(activation, {conv(stem, 6, 4)});
  const std::string sum = net.node("Add", {stem, conv(inner, 4, 6)});
  return net.finish(conv(net.node("GlobalAveragePool", {sum}), 6, 5));
}

TEST(ChannelGroups, ReorderingAGroupChangesNoOutput) {
  for (const char* activation : {"Relu", "HardSwish", "Softsign"}) {
    Graph graph = residual_network(activation);
    const at::Tensor images = noise({2, 3, 4, 4}, 1);
    const at::Tensor before = run_graph(graph, images);
    const std::vector<ChannelGroup> groups = channel_groups(graph, {});
    ASSERT_EQ(groups.size(), 2);
    for (const ChannelGroup& group : groups) {
      for (const auto& [name, axis] : group.parameters)
        graph.initializers[name] = graph.initializers[name].roll(1, axis);
      EXPECT_LT(relative_error(run_graph(graph, images), before), 1e-5);
    }
  }
}

TEST(ChannelGroups, AnOperatorThatTellsChannelsApartHoldsThem) {
  const std::vector<ChannelGroup> groups = channel_groups(residual_network("LRN"), {});
  ASSERT_EQ(groups.size(), 1);
  EXPECT_EQ(groups[0].size, 6);
}

}  // namespace
}  // namespace bitflock
