// Cross-layer equalization. A channel that is scaled by s where it is made, and by 1/s where it is
// read, gives the same result as long as all in between commutes with that.

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "bitflock/graph/builder.h"
#include "bitflock/quant/corrections.h"
#include "bitflock/quant/placement.h"
#include "bitflock/train/sweep.h"

namespace bitflock {
namespace {

constexpr std::int64_t kEqualizingImages = 128;
// Channels this much weaker than the strongest may only have been unlucky in the images.
constexpr double kFaintest = 1.0 / 64;

struct Link {
  const Node* source;
  std::string tensor;  // the source's result, after its activation
  std::int64_t axis;   // of its channels, from the end
  std::vector<const Node*> readers;
  float ceiling = INFINITY;  // of a Clip, which a scaled channel must stay under
  TensorSet scaled;
};

class LinkFinder {
 public:
  explicit LinkFinder(const Graph& graph)
      : graph_(graph),
        links_(graph),
        layers_(quantizable_layers(graph)),
        outputs_(graph.output_names()) {}

  [[nodiscard]] std::optional<Link> from(const Node& source) const {
    const bool is_norm = has_trait(source, kNormalizesRows) && source.integer("axis", -1) == -1;
    if ((!is_norm && !is_layer(source)) || !owns(source, 1)) return std::nullopt;
    const at::Tensor weights = graph_.constant(source, 1);
    const std::int64_t channels = weights.size(is_norm ? -1 : output_axis(source, weights));
    if (source.has_input(2) &&
        (!owns(source, 2) || graph_.constant(source, 2).sizes() != Ints{channels}))
      return std::nullopt;
    Link link{&source, after_activation(links_, source.outputs[0]),
              is_norm ? -1 : channel_axis(weights)};
    if (link.tensor != source.outputs[0]) {
      const std::optional<Bounds> bounds = bounds_of(graph_, links_.producer(link.tensor));
      if (!bounds || bounds->floor != 0) return std::nullopt;
      link.ceiling = bounds->ceiling;
    }
    const bool plain = channels > 1 && (!is_norm || weights.dim() == 1);
    return plain && follow(link.tensor, link.axis, link) && !link.readers.empty()
               ? std::optional(link)
               : std::nullopt;
  }

 private:
  [[nodiscard]] bool is_layer(const Node& node) const {
    return std::ranges::count(layers_, &node) > 0 && has_own_filters(node);
  }
  [[nodiscard]] bool owns(const Node& node, std::size_t input) const {
    return graph_.constant(node, input).defined() &&
           links_.sole_reader(node.inputs[input]) != nullptr;
  }

  [[nodiscard]] bool commutes(const Node& node, std::int64_t axis) const {
    if (has_trait(node, kHomogeneous)) return true;
    if (axis != -3) return false;
    if (node.op != "Pad") return has_trait(node, kPools | kPoolsGlobally);
    const Ints pads = to_ints(graph_.constant(node, 1));
    return keeps_values(graph_, node) && pads.size() == 8 && !node.has_input(3) && pads[1] == 0 &&
           pads[5] == 0;
  }

  // Whether all that reads the tensor, whose channels lie on `axis`, can undo its scaling.
  bool follow(const std::string& tensor, std::int64_t axis, Link& link, int depth = 0) const {
    constexpr int kLongestChain = 100;  // a file's own may be long enough to fill the stack
    if (depth == kLongestChain || std::ranges::count(outputs_, tensor) > 0) return false;
    link.scaled.insert(tensor);
    return std::ranges::all_of(links_.readers(tensor), [&](const Node* reader) {
      if (reader->op == "Shape") return true;
      if (std::ranges::count(reader->inputs, tensor) > 1) return false;
      // A gate, as in squeeze-and-excitation, passes the factor on unless it has that too.
      if (reader->op == "Mul")
        return !link.scaled.contains(reader->outputs[0]) &&
               follow(reader->outputs[0], axis, link, depth + 1);
      if (reader->inputs[0] != tensor) return false;
      const auto order = reader->attribute<Ints>("perm", Ints{});
      if (reader->op == "Transpose" && !order.empty())
        return follow(reader->outputs[0],
                      std::ranges::find(order, axis + std::ssize(order)) - order.end(), link,
                      depth + 1);
      if (!is_layer(*reader))
        return commutes(*reader, axis) && follow(reader->outputs[0], axis, link, depth + 1);
      link.readers.push_back(reader);
      return owns(*reader, 1) && channel_axis(graph_.constant(*reader, 1)) == axis &&
             reader->integer("transA", 0) == 0;
    });
  }

  const Graph& graph_;
  Links links_;
  std::vector<const Node*> layers_;
  Names outputs_;
};

// The largest magnitude of each channel of each link.
Tensors channel_peaks(const Model& model, const std::vector<Link>& links,
                      const CalibrationContext& context) {
  Names tensors;
  for (const Link& link : links) tensors.push_back(link.tensor);
  const FixedModel observed(model, context.fleet.threads(), tensors);
  at::Tensor peaks;
  sweep_samples(context.few(kEqualizingImages), context.fleet, context.progress, "equalizing",
                [&](const Batch<Slice>& batch) {
                  const auto measure = [&](const Slice& slice) {
                    Tensors rows = observed(slice.inputs);
                    for (std::size_t i = 0; i < rows.size(); ++i) {
                      const at::Tensor values = rows[i].movedim(links[i].axis, -1);
                      rows[i] = values.abs().reshape({-1, values.size(-1)}).amax(0);
                    }
                    return at::cat(rows);
                  };
                  const at::Tensor part = context.fleet.sum(batch, measure, Merge::max).cpu();
                  peaks = peaks.defined() ? peaks.maximum(part) : part;
                });
  Ints counts;
  for (const Link& link : links) {
    const at::Tensor weights = model.graph.constant(*link.source, 1);
    counts.push_back(weights.size(weights.dim() == 1 ? 0 : output_axis(*link.source, weights)));
  }
  return peaks.split_with_sizes(counts);
}

// A layer's weights as [groups, filters, channels, taps].
at::Tensor by_group(const Node& layer, const at::Tensor& weights) {
  return weights.movedim(output_axis(layer, weights), 0)
      .unsqueeze(-1)
      .flatten(2)
      .unflatten(0, {layer.integer("group", 1), -1});
}

at::Tensor relative(const at::Tensor& values) { return values / values.max().clamp_min(1e-30); }

// Balances how much of its scale's range a channel takes in front of the link and behind it.
at::Tensor gains_for(const Link& link, const Graph& graph, const at::Tensor& peaks,
                     bool per_channel) {
  at::Tensor load = relative(peaks);
  const at::Tensor own = graph.constant(*link.source, 1);
  if (!per_channel && own.dim() > 1)
    load = load.maximum(relative(by_group(*link.source, own).abs().amax({2, 3}).flatten()));
  // A bias that grew would need a coarser scale to fit its integer.
  const at::Tensor bias = graph.constant(*link.source, 2);
  const bool bounds_bias = !per_channel && own.dim() > 1 && bias.defined();
  at::Tensor later_load = at::zeros_like(load);
  for (const Node* reader : link.readers) {
    at::Tensor weights = by_group(*reader, graph.constant(*reader, 1)).abs();
    // A depthwise filter with a scale of its own takes any gain for free.
    if (per_channel && weights.size(2) == 1) continue;
    if (per_channel) weights = weights / weights.amax({2, 3}, true).clamp_min(1e-30);
    later_load = later_load.maximum(relative(weights.amax({1, 3}).flatten()));
  }
  load = load.clamp_min(kFaintest);
  const bool is_free = !(later_load > 0).any().item<bool>();
  at::Tensor gains = is_free ? 1 / load : (later_load.clamp_min(kFaintest) / load).sqrt();
  gains = gains / (gains * relative(peaks)).max().clamp_min(kFaintest);
  if (bounds_bias) gains = gains.minimum(1 / relative(bias.abs()));
  // A channel that reaches the Clip, or nearly, would be clipped elsewhere once it is scaled.
  const float limit = 0.9F * link.ceiling;
  return at::where(peaks >= limit, at::ones_like(gains), gains.minimum(limit / peaks));
}

void rescale(const Link& link, const at::Tensor& gains, const at::Tensor& later_gains,
             Graph& graph) {
  const Node& source = *link.source;
  at::Tensor& own = graph.initializers.at(source.inputs[1]);
  own = own * along_axis(gains, own, own.dim() == 1 ? 0 : output_axis(source, own));
  if (source.has_input(2))
    graph.initializers.at(source.inputs[2]) = graph.constant(source, 2) * gains;
  for (const Node* reader : link.readers) {
    at::Tensor& weights = graph.initializers.at(reader->inputs[1]);
    const std::int64_t axis = output_axis(*reader, weights);
    const at::Tensor grouped =
        by_group(*reader, weights) * later_gains.reshape({reader->integer("group", 1), 1, -1, 1});
    weights = grouped.reshape(weights.movedim(axis, 0).sizes()).movedim(0, axis).contiguous();
  }
}

// Weight decay leaves filters of next to nothing, which the next batch normalization answers with
// huge weights. Where such a filter gives only zeros, both can go.
void clear_dead_channels(const Link& link, const at::Tensor& peaks, Graph& graph) {
  constexpr double kNothing = 1e-4;
  const at::Tensor own = graph.constant(*link.source, 1);
  if (own.dim() == 1) return;
  const at::Tensor strength = relative(by_group(*link.source, own).abs().amax({2, 3}).flatten());
  const at::Tensor alive = ((strength > kNothing) | (peaks != 0)).to(at::kFloat);
  rescale(link, alive, alive, graph);
}

}  // namespace

std::optional<Graph> equalize(const Model& model, const CalibrationContext& context) {
  const LinkFinder finder(model.graph);
  std::vector<Link> links;
  for (const Node& node : model.graph.nodes) {
    if (const std::optional<Link> link = finder.from(node)) links.push_back(*link);
  }
  if (links.empty()) return std::nullopt;
  Tensors peaks = channel_peaks(model, links, context);
  Graph graph = model.graph;
  for (std::size_t i = 0; i < links.size(); ++i) clear_dead_channels(links[i], peaks[i], graph);
  constexpr int kRounds = 4;  // since neighbouring links share a layer
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t i = 0; i < links.size(); ++i) {
      if (!peaks[i].isfinite().all().item<bool>()) continue;  // calibration names the tensor
      const at::Tensor gains = gains_for(links[i], graph, peaks[i], context.options.per_channel);
      rescale(links[i], gains, 1 / gains, graph);
      peaks[i] = peaks[i] * gains;
    }
  }
  return graph;
}

}  // namespace bitflock
