#include "bitflock/passes/channel_groups.h"

#include <algorithm>

#include "bitflock/exec/layers.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

// How a tensor holds a group's channels.
struct Carrier {
  static constexpr std::int64_t kAnyAxis = 0;

  std::size_t group;
  std::int64_t axis;  // counted from the end; unknown once a pooled tensor has been reshaped
  bool pooled;        // a sample has one value for each channel

  [[nodiscard]] bool lies_along(std::int64_t other) const {
    return axis == kAnyAxis || other == kAnyAxis || axis == other;
  }
  [[nodiscard]] bool is_map() const { return axis < -1; }
};

class GroupFinder {
 public:
  GroupFinder(const Graph& graph, const TensorSet& fixed)
      : graph_(graph), links_(graph), fixed_(fixed) {}

  std::vector<ChannelGroup> run() {
    for (const Node& node : graph_.nodes) {
      if (has_trait(node, kReadsOnlyShape)) continue;
      const bool is_layer = is_weighted_layer(graph_, node);
      const std::optional<Carrier> made = is_layer ? through_layer(node) : through(node);
      if (!made) {
        for (const std::string& input : node.inputs) pin(input);
        continue;
      }
      carriers_.emplace(node.outputs[0], *made);
      if (!is_layer) entry(made->group).group.activations.push_back(node.outputs[0]);
    }
    for (const Port& output : graph_.outputs) pin(output.name);
    std::vector<ChannelGroup> groups;
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      if (entries_[i].parent == i && !entries_[i].pinned) groups.push_back(entries_[i].group);
    }
    return groups;
  }

 private:
  struct Entry {
    std::size_t parent;
    ChannelGroup group;
    bool pinned = false;
  };

  Entry& entry(std::size_t group) {
    while (entries_[group].parent != group) group = entries_[group].parent;
    return entries_[group];
  }

  [[nodiscard]] std::optional<Carrier> carrier(const std::string& tensor) const {
    const auto found = carriers_.find(tensor);
    return found == carriers_.end() ? std::nullopt : std::optional(found->second);
  }

  void pin(const std::string& tensor) {
    if (const std::optional<Carrier> held = carrier(tensor)) entry(held->group).pinned = true;
  }

  void merge(std::size_t first, std::size_t second) {
    Entry& kept = entry(first);
    Entry& gone = entry(second);
    if (&kept == &gone) return;
    gone.parent = kept.parent;
    kept.pinned |= gone.pinned || kept.group.size != gone.group.size;
    std::ranges::move(gone.group.parameters, std::back_inserter(kept.group.parameters));
    std::ranges::move(gone.group.readers, std::back_inserter(kept.group.readers));
    std::ranges::move(gone.group.activations, std::back_inserter(kept.group.activations));
  }

  // An input of the node that has a value for each channel, or one for all.
  void add_parameter(std::size_t group, const Node& node, std::size_t input, std::int64_t axis) {
    if (!node.has_input(input)) return;
    const std::string& name = node.inputs[input];
    const at::Tensor values = graph_.constant(node, input);
    if (values.defined() && (values.dim() < -axis || values.size(axis) == 1)) return;
    Entry& own = entry(group);
    own.group.parameters.emplace_back(name, axis);
    own.pinned |= !values.defined() || values.size(axis) != own.group.size ||
                  links_.sole_reader(name) == nullptr || fixed_.contains(name);
    pin(name);
  }

  std::optional<Carrier> through_layer(const Node& node) {
    const at::Tensor weights = graph_.constant(node, 1);
    const std::int64_t axis = output_axis(node, weights);
    const std::int64_t groups = node.integer("group", 1);
    const bool is_depthwise = groups > 1 && weights.size(0) == groups && weights.size(1) == 1;
    std::optional<Carrier> input = carrier(node.inputs[0]);
    if (input && !input->lies_along(channel_axis(weights))) {
      pin(node.inputs[0]);
      input.reset();
    }
    if (node.integer("transA", 0) != 0 || (groups > 1 && !(is_depthwise && input)))
      return std::nullopt;
    Carrier made{entries_.size(), channel_axis(weights),
                 node.op == "Gemm" || (input && input->pooled)};
    if (input && is_depthwise) {
      made.group = input->group;
    } else {
      entries_.push_back({made.group, {weights.size(axis)}});
    }
    if (input && !is_depthwise) {
      add_parameter(input->group, node, 1, 1 - axis);
      entry(input->group).group.readers.push_back(node.inputs[1]);
      entry(input->group).pinned |= weights.size(1 - axis) != entry(input->group).group.size;
    }
    add_parameter(made.group, node, 1, is_depthwise ? 0 : axis);
    add_parameter(made.group, node, 2, -1);
    return made;
  }

  std::optional<Carrier> through_pair(const Node& node) {
    if (node.inputs.size() != 2) return std::nullopt;
    const std::optional<Carrier> first = carrier(node.inputs[0]);
    const std::optional<Carrier> second = carrier(node.inputs[1]);
    if (first && second) {
      if (!first->lies_along(second->axis)) return std::nullopt;
      merge(first->group, second->group);
      return Carrier{first->group, std::min(first->axis, second->axis),
                     first->pooled && second->pooled};
    }
    const std::optional<Carrier> held = first ? first : second;
    const at::Tensor other = graph_.constant(node, first ? 1 : 0);
    if (!held || !other.defined()) return std::nullopt;
    if (other.numel() == 1) return held;
    if (held->axis == Carrier::kAnyAxis) return std::nullopt;
    add_parameter(held->group, node, first ? 1 : 0, held->axis);
    return held;
  }

  [[nodiscard]] bool averages_pixels(const Node& node, const Carrier& held) const {
    Ints axes = to_ints(graph_.constant(node, 1));
    for (std::int64_t& axis : axes) axis -= axis >= 0 ? 1 - held.axis : 0;
    std::ranges::sort(axes);
    return held.axis == -3 && axes == Ints{-2, -1};
  }

  [[nodiscard]] bool pads_pixels(const Node& node) const {
    const Ints pads = to_ints(graph_.constant(node, 1));
    return !node.has_input(3) && pads.size() > 4 && pads[1] == 0 && pads[pads.size() / 2 + 1] == 0;
  }

  std::optional<Carrier> through(const Node& node) {
    if (has_trait(node, kBinary)) return through_pair(node);
    const std::optional<Carrier> held = node.has_input(0) ? carrier(node.inputs[0]) : std::nullopt;
    if (!held || node.outputs.size() != 1) return std::nullopt;
    if (has_trait(node, kUnary)) return held;
    if (held->pooled && has_trait(node, kReshapes))
      return Carrier{held->group, Carrier::kAnyAxis, true};
    if (!held->is_map()) return std::nullopt;
    if (has_trait(node, kNormalizesChannels)) {
      for (std::size_t input = 1; input < node.inputs.size(); ++input)
        add_parameter(held->group, node, input, -1);
      return held;
    }
    if (has_trait(node, kPools) || node.op == "Resize" || (node.op == "Pad" && pads_pixels(node)))
      return Carrier{held->group, held->axis, false};
    if (has_trait(node, kPoolsGlobally)) return Carrier{held->group, held->axis, true};
    if (node.op == "ReduceMean" && averages_pixels(node, *held))
      return Carrier{held->group, node.integer("keepdims", 1) != 0 ? held->axis : -1, true};
    return std::nullopt;
  }

  const Graph& graph_;
  const Links links_;
  const TensorSet& fixed_;
  std::vector<Entry> entries_;
  std::map<std::string, Carrier> carriers_;
};

}  // namespace

std::vector<ChannelGroup> channel_groups(const Graph& graph, const TensorSet& fixed) {
  return GroupFinder(graph, fixed).run();
}

}  // namespace bitflock
