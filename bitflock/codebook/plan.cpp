#include "bitflock/codebook/plan.h"

#include <fmt/ranges.h>

#include <bit>
#include <regex>
#include <unordered_map>

#include "bitflock/base/text.h"
#include "bitflock/exec/flow.h"
#include "bitflock/graph/builder.h"
#include "bitflock/graph/codebooks.h"
#include "bitflock/passes/lookups.h"
#include "bitflock/passes/passes.h"
#include "bitflock/quant/corrections.h"
#include "bitflock/quant/precision.h"
#include "bitflock/train/trainable.h"

namespace bitflock {
namespace {

constexpr std::int64_t kLongestBlock = 64;
constexpr std::int64_t kMostCodewords = 4096;
constexpr std::int64_t kLookupBytes = 200;  // about what its nodes take

// Parts that the entry leaves open are 0.
struct Override {
  std::string pattern;
  bool to_float = false;
  CodebookSize size;

  static Override parse(const std::string& entry) {
    const std::size_t equals = entry.rfind('=');
    const std::string value =
        equals == std::string::npos ? "" : lower_case(trimmed(entry.substr(equals + 1)));
    Override parsed{std::string(trimmed(entry.substr(0, equals))), value == "float"};
    if (parsed.to_float) return parsed;
    constexpr std::size_t kLongest = 14;
    std::smatch parts;
    if (value.empty() || value.size() > kLongest ||
        !std::regex_match(value, parts, std::regex(R"((?:d(\d{1,6}))?(?:k(\d{1,6}))?)"))) {
      throw InputError(
          "codebook.layers: '{}' must be a name or pattern, then =float, =d8, =k128 or =d8k128",
          entry);
    }
    const auto number = [&](int part, std::int64_t most) -> std::int64_t {
      if (!parts[part].matched) return 0;
      const std::int64_t given = std::stoll(parts[part]);
      if (given >= 1 && given <= most) return given;
      throw InputError("codebook.layers '{}': d is from 1 to {}, and k from 1 to {}", entry,
                       kLongestBlock, kMostCodewords);
    };
    parsed.size = {number(1, kLongestBlock), number(2, kMostCodewords)};
    return parsed;
  }
};

// The longest block, up to `most`, that cuts a filter evenly. Whole windows are best.
std::int64_t longest_block(const PlannedLayer& layer, std::int64_t most) {
  const auto longest = [&](std::int64_t step) {
    std::int64_t length = most / step * step;
    while (length > 0 && layer.filter_length % length != 0) length -= step;
    return length;
  };
  return longest(layer.taps) > 0 ? longest(layer.taps) : longest(1);
}

// Nothing if it has more than so many distinct blocks.
std::optional<Codebook> distinct_blocks(const at::Tensor& weights, const PlannedLayer& layer,
                                        std::int64_t most) {
  const at::Tensor blocks = filters_of(weights, layer.axis).add(0).view({-1, layer.size.length});
  const std::span<const float> values = elements<const float>(blocks);
  std::unordered_map<std::string_view, std::int64_t> seen;
  Ints firsts;
  Ints indices;
  for (std::int64_t i = 0; i < blocks.size(0); ++i) {
    const std::string_view bytes(reinterpret_cast<const char*>(&values[i * layer.size.length]),
                                 layer.size.length * sizeof(float));
    const auto [entry, is_new] = seen.try_emplace(bytes, std::ssize(firsts));
    if (is_new) firsts.push_back(i);
    if (std::ssize(firsts) > most) return std::nullopt;
    indices.push_back(entry->second);
  }
  return Codebook{blocks.index_select(0, int_tensor(firsts)), int_tensor(indices), {}, layer.axis};
}

class Planner {
 public:
  Planner(const Graph& model, const Settings& settings)
      : model_(model),
        settings_(settings),
        graph_(with_own_biases(fold_batch_norm(model))),
        flow_(graph_),
        inner_(before_layers(graph_)),
        plan_{graph_} {
    plan_.graph.codebooks.clear();
    TensorSet taken;
    for (const Node* node : quantizable_layers(graph_)) {
      if (!taken.insert(node->inputs[1]).second) continue;
      nodes_.push_back(node);
      const at::Tensor weights = graph_.constant(*node, 1);
      total_ += weights.numel();
      if (node->op == "Conv" && weights.numel() == weights.size(0) * weights.size(1))
        pointwise_ += weights.numel();
    }
    if (nodes_.empty())
      throw InputError("the model has no Conv, Gemm or MatMul with constant weights to compress");
  }

  CodebookPlan run() {
    for (const Node* node : nodes_) plan_.layers.push_back(usual(*node));
    for (const std::string& entry : settings_.list<std::string>("codebook.layers")) apply(entry);
    for (PlannedLayer& layer : plan_.layers) {
      if (layer.size.count == 0 || take_if_exact(layer)) continue;
      layer.size.count = layer.is_delicate && !layer.is_given
                             ? 0
                             : std::min(layer.size.count, layer.most_codewords(layer.size.length));
      if (layer.bytes_at(layer.size) >= layer.bytes_at({})) layer.size.count = 0;
    }
    return plan_;
  }

 private:
  // The sizes of "And the Bit Goes Down", by rules that hold for any model.
  [[nodiscard]] CodebookSize usual_size(const Node& node, const PlannedLayer& layer) const {
    constexpr std::int64_t kWideClassifier = 1 << 20;
    const bool large = settings_.text("codebook.blocks") == "large";
    if (layer.taps > 1) return {longest_block(layer, large ? 18 : 9), 256};
    if (node.op != "Conv" && !inner_.contains(node.outputs[0]))
      return {longest_block(layer, 4), layer.elements() > kWideClassifier ? 1024 : 2048};
    const bool saves_little = node.op == "Conv" && 10 * pointwise_ < total_;
    return {longest_block(layer, large && !saves_little ? 8 : 4), 256};
  }

  [[nodiscard]] PlannedLayer usual(const Node& node) const {
    const at::Tensor weights = graph_.constant(node, 1);
    const auto largest = weights.abs().max().item<float>();
    if (!std::isfinite(largest))
      throw InputError("the weights of '{}' are infinite or NaN", node.label());
    PlannedLayer layer{node.label(), node.outputs[0], node.inputs[1], output_axis(node, weights)};
    layer.filters = weights.size(layer.axis);
    layer.filter_length = weights.numel() / layer.filters;
    layer.taps = weights.numel() / weights.size(0) / weights.size(1);
    // A gain also brings weights into the range of 16-bit floats.
    layer.has_gain = weights.dim() > 2 || largest < 0x1p-8F || largest > 0x1p12F;
    constexpr std::int64_t kSmallStem = 1 << 16;
    layer.is_delicate = (node.op == "Conv" && !flow_.follows_layer(node.inputs[0]) &&
                         weights.numel() <= kSmallStem) ||
                        (!inner_.contains(node.outputs[0]) && 200 * weights.numel() < total_);
    layer.size = usual_size(node, layer);
    return layer;
  }

  void apply(const std::string& entry) {
    const Override change = Override::parse(entry);
    bool matched = false;
    for (std::size_t i = 0; i < nodes_.size(); ++i) {
      PlannedLayer& layer = plan_.layers[i];
      if (!names_layer(change.pattern, *nodes_[i], layer.weights)) continue;
      matched = layer.is_given = true;
      if (layer.size.count == 0) layer.size = usual_size(*nodes_[i], layer);
      if (change.size.length > 0) layer.size.length = change.size.length;
      if (change.size.count > 0 || change.to_float) layer.size.count = change.size.count;
      if (layer.filter_length % layer.size.length == 0) continue;
      throw InputError(
          "codebook.layers '{}': the filters of '{}' have {} weights, which blocks of {} do not "
          "divide",
          entry, layer.label, layer.filter_length, layer.size.length);
    }
    if (matched) return;
    throw InputError(
        "codebook.layers: '{}' matches no weight or layer; 'bitflock inspect' lists the layers",
        change.pattern);
  }

  // By its weights from before folding, which gives each filter a factor of its own.
  bool take_if_exact(PlannedLayer& layer) {
    const at::Tensor& folded = graph_.initializers.at(layer.weights);
    const auto own = model_.initializers.find(layer.weights);
    const bool was_there =
        own != model_.initializers.end() && own->second.sizes() == folded.sizes();
    const std::optional<Codebook> distinct =
        distinct_blocks(was_there ? own->second : folded, layer,
                        std::min(layer.size.count, layer.elements() / layer.size.length / 2));
    if (!distinct) return false;
    plan_.graph.codebooks[layer.weights] = *distinct;
    std::optional<Codebook> codebook = codebook_of(plan_.graph, layer.weights);
    plan_.graph.codebooks.erase(layer.weights);
    if (!codebook) return false;
    layer.is_exact = true;
    layer.has_gain = codebook->gain.defined();
    layer.size.count = codebook->codewords.size(0);
    codebook->codewords = rounded_to_halves(codebook->codewords);
    if (layer.bytes_at(layer.size) < layer.bytes_at({})) {
      set_codebook(plan_.graph, layer.weights, *codebook);
    } else {
      layer.size.count = 0;
    }
    return true;
  }

  const Graph& model_;
  const Settings& settings_;
  const Graph graph_;
  const Flow flow_;
  const TensorSet inner_;
  CodebookPlan plan_;
  std::vector<const Node*> nodes_;
  std::int64_t total_ = 0;
  std::int64_t pointwise_ = 0;
};

void note_layers(CodebookPlan& plan, std::string_view what, bool (*chosen)(const PlannedLayer&)) {
  constexpr std::size_t kMostNamed = 6;
  Names labels;
  for (const PlannedLayer& layer : plan.layers) {
    if (chosen(layer)) labels.push_back(layer.label);
  }
  if (labels.empty()) return;
  const auto named = std::span(labels).first(std::min(labels.size(), kMostNamed));
  const std::size_t more = labels.size() - named.size();
  plan.notes.push_back(fmt::format("note: {}: '{}'{}", what, fmt::join(named, "', '"),
                                   more > 0 ? fmt::format(" and {} more", more) : ""));
}

}  // namespace

std::int64_t PlannedLayer::most_codewords(std::int64_t length) const {
  const auto below_a_quarter = static_cast<std::uint64_t>((elements() / length - 1) / 4);
  // One codeword would make all filters alike.
  return below_a_quarter < 2 ? 0 : static_cast<std::int64_t>(std::bit_floor(below_a_quarter));
}

std::int64_t PlannedLayer::bytes_at(CodebookSize other) const {
  if (other.count == 0) return 4 * elements();
  return stored_index_bytes(elements() / other.length, other.count) +
         2 * other.count * other.length + (has_gain ? 4 * filters : 0) + kLookupBytes;
}

std::vector<PlannedLayer> CodebookPlan::clustered() const {
  std::vector<PlannedLayer> found;
  std::ranges::copy_if(layers, std::back_inserter(found), &PlannedLayer::is_clustered);
  return found;
}

CodebookPlan plan_codebooks(const Graph& model, const Settings& settings,
                            const FileSize& file_size) {
  CodebookPlan plan = Planner(model, settings).run();
  if (settings.has("codebook.size")) fit_budget(plan, settings.integer("codebook.size"), file_size);
  note_layers(plan, "these first and last layers are small, and stay in float",
              [](const PlannedLayer& layer) {
                return layer.size.count == 0 && layer.is_delicate && !layer.is_given;
              });
  note_layers(plan, "these layers would not shrink, and stay in float",
              [](const PlannedLayer& layer) {
                return layer.size.count == 0 && !layer.is_delicate && !layer.is_given;
              });
  note_layers(plan, "these layers have few distinct blocks, and keep them",
              [](const PlannedLayer& layer) { return layer.is_exact && layer.size.count > 0; });
  return plan;
}

}  // namespace bitflock
