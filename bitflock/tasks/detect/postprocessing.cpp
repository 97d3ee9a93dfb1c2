#include "bitflock/tasks/detect/postprocessing.h"

#include "bitflock/exec/flow.h"
#include "bitflock/graph/builder.h"
#include "bitflock/graph/onnx_file.h"

namespace bitflock {
namespace {

constexpr std::int64_t kUsualBoxes = 300;
constexpr std::int64_t kMostBoxes = 100000;

// As few digits as give that float again.
double as_typed(float value) { return std::stod(fmt::format("{}", value)); }

double number_at_input(const Graph& graph, const Node& node, std::size_t input, double fallback) {
  const at::Tensor value = graph.constant(node, input);
  return value.defined() && value.numel() == 1 ? as_typed(value.item<float>()) : fallback;
}

std::optional<std::int64_t> declared_boxes(const Graph& graph) {
  const auto& shape = graph.outputs[0].shape;
  if (!shape || shape->size() != 3 || (*shape)[1].size < 1) return std::nullopt;
  return (*shape)[1].size;
}

// The best pairs of a candidate and a class, as rows of a box, a score, a class and the extras.
void choose_best_anew(Graph& graph, const Head& head, std::int64_t most) {
  const Flow flow(graph);
  std::erase_if(graph.nodes, [&](const Node& node) { return flow.in_postprocessing(node); });
  Builder builder(graph);
  const auto numbers = [&](const Ints& values) {
    return builder.constant("best.sizes", int_tensor(values));
  };
  const auto node = [&](const char* op, const Names& inputs, const Attributes& attributes = {}) {
    return builder.node(op, "best", inputs, attributes);
  };
  const auto axis = [](std::int64_t value) { return Attributes{{"axis", value}}; };
  std::string rows = graph.metadata.at(kCandidatesKey);
  if (head.layout == Head::Layout::columns)
    rows = node("Transpose", {rows}, {{"perm", Ints{0, 2, 1}}});
  const auto columns = [&](const std::string& of, std::int64_t first, std::int64_t count) {
    return node("Slice", {of, numbers({first}), numbers({first + count}), numbers({2})});
  };
  const auto best_of = [&](const std::string& values) {
    const Names outputs = {builder.fresh_name("best.scores"), builder.fresh_name("best.places")};
    graph.nodes.push_back({"TopK", "", {values, numbers({most})}, outputs, axis(1)});
    return std::pair(node("Unsqueeze", {outputs[0], numbers({2})}),
                     node("Unsqueeze", {outputs[1], numbers({2})}));
  };
  const std::int64_t width = head.values() + head.extras.count;
  const auto rows_at = [&](const std::string& of, const std::string& places) {
    return node("GatherElements", {of, node("Expand", {places, numbers({1, 1, width})})}, axis(1));
  };
  // Those pairs lie among the candidates with the best scores, which are far fewer to sort.
  const std::string tops = node("ReduceMax", {columns(rows, 4, head.classes), numbers({2})},
                                {{"keepdims", std::int64_t{0}}});
  rows = rows_at(rows, best_of(tops).second);
  const auto [scores, pairs] = best_of(node("Flatten", {columns(rows, 4, head.classes)}, axis(1)));
  rows = rows_at(rows, node("Div", {pairs, numbers({head.classes})}));
  Names parts = {columns(rows, 0, 4), scores,
                 node("Cast", {node("Mod", {pairs, numbers({head.classes})})},
                      {{"to", std::int64_t{onnx_type_of(at::kFloat)}}})};
  if (head.extras.count > 0) parts.push_back(columns(rows, head.values(), head.extras.count));
  Port& output = graph.outputs[0];
  graph.nodes.push_back({"Concat", "", parts, {output.name}, axis(2)});
  if (output.shape && output.shape->size() == 3) output.shape->back() = {6 + head.extras.count};
}

// The lengths of a Split's parts, or else the bounds of a Slice.
Ints moved_cuts(Ints sizes, bool are_lengths, const Head& before, std::int64_t added) {
  std::int64_t end = 0;
  for (std::int64_t& size : sizes) {
    end = are_lengths ? end + size : size;
    const bool ends_extras = !are_lengths && end == before.values() + before.extras.count;
    if (size > 0 && (end == before.values() || ends_extras)) size += added;
  }
  return sizes;
}

// Where the candidates are taken apart into boxes, classes and extras.
void move_cuts(Graph& graph, const Head& before, std::int64_t added) {
  Builder builder(graph);
  TensorSet whole = {graph.metadata.at(kCandidatesKey)};
  for (Node& node : graph.nodes) {
    if (node.inputs.empty() || !whole.contains(node.inputs[0])) continue;
    if (node.op == "Transpose") whole.insert(node.outputs[0]);
    for (std::size_t input = 1; input <= 2 && node.is_any_of({"Slice", "Split"}); ++input) {
      const Ints sizes = to_ints(graph.constant(node, input));
      if (sizes.empty()) continue;
      node.inputs[input] = builder.constant(
          "head.sizes", int_tensor(moved_cuts(sizes, node.op == "Split", before, added)));
    }
  }
}

}  // namespace

std::optional<Thresholds> built_in_thresholds(const Graph& graph) {
  if (!graph.metadata.contains(kCandidatesKey)) return std::nullopt;
  const Flow flow(graph);
  const Links links(graph);
  Thresholds found{0, 1, kMostBoxes, true};
  for (const Node& node : graph.nodes) {
    if (!flow.in_postprocessing(node)) continue;
    if (node.op == "ArgMax") found.all_classes_of_box = false;
    const auto take_count = [&](double count) {
      if (count >= 1) found.most = std::llround(std::min(count, static_cast<double>(found.most)));
    };
    if (node.op == "TopK") take_count(number_at_input(graph, node, 1, 0));
    if (node.op == "Greater") {
      // Rotated boxes are suppressed by the upper half of a table of overlaps.
      const Node* source = links.producer(node.inputs[0]);
      double& limit = source != nullptr && source->op == "Trilu" ? found.overlap : found.confidence;
      limit = std::clamp(number_at_input(graph, node, 1, limit), 0.0, 1.0);
    } else if (node.op == "NonMaxSuppression") {
      take_count(number_at_input(graph, node, 2, 0));
      found.overlap = number_at_input(graph, node, 3, 0);
      found.confidence = std::max(found.confidence, number_at_input(graph, node, 4, 0));
    } else if (node.attributes.contains("iou_threshold")) {  // TensorRT's plugin
      take_count(static_cast<double>(node.integer("max_output_boxes", 0)));
      found.overlap = as_typed(node.attribute<float>("iou_threshold"));
      found.confidence = as_typed(node.attribute<float>("score_threshold", 0.0F));
    }
  }
  found.most = declared_boxes(graph).value_or(found.most == kMostBoxes ? kUsualBoxes : found.most);
  found.across_classes =
      graph.metadata.contains("args") &&
      graph.metadata.at("args").find("'agnostic_nms': True") != std::string::npos;
  return found;
}

void refit_postprocessing(Graph& graph, const Head& before, const Head& after) {
  const std::optional<Thresholds> built_in = built_in_thresholds(graph);
  if (!built_in || (after.classes == before.classes && after.extras.count == before.extras.count))
    return;
  if (built_in->overlap == 1 && built_in->all_classes_of_box) {
    choose_best_anew(graph, after, built_in->most);
  } else if (after.extras.count == before.extras.count) {
    move_cuts(graph, before, after.classes - before.classes);
  } else {
    throw InputError("the model's own NMS cannot take other keypoints; export it without NMS");
  }
  prune(graph);
}

}  // namespace bitflock
