#include "bitflock/tasks/detect/recognition.h"

#include <fmt/ranges.h>

#include <ATen/ops/arange.h>
#include "bitflock/exec/flow.h"
#include "bitflock/tasks/detect/queries.h"
#include "bitflock/tasks/metadata.h"
#include "bitflock/train/trainable.h"

namespace bitflock {
namespace {

using Family = Head::Family;
using Layout = Head::Layout;

constexpr std::int64_t kUsualAnchors = 3;
constexpr std::int64_t kFinestStride = 4;

Family family_named(const std::string& name) {
  if (name == "yolov3") return Family::yolov3;
  if (name == "yolov5" || name == "yolov7") return Family::yolov5;
  if (name == "yolov6") return Family::yolov6;
  return name == "yolox" ? Family::yolox : Family::yolov8;
}

// Those of the COCO models.
const char* usual_anchors(const std::string& head, std::size_t levels) {
  if (levels == 2) return "[10,14,23,27,37,58,81,82,135,169,344,319]";
  if (levels == 4)
    return "[19,27,44,40,38,94,96,68,86,152,180,137,140,301,303,264,238,542,436,615,739,380,925,"
           "792]";
  if (levels != 3) return nullptr;
  return head == "yolov7" ? "[12,16,19,36,40,28,36,75,76,55,72,146,142,110,192,243,459,401]"
                          : "[10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326]";
}

// The usual grids that give so many candidates.
std::vector<Level> levels_behind(std::int64_t candidates, std::int64_t anchors, Size input) {
  for (const Ints& strides : {Ints{8, 16, 32}, {8, 16, 32, 64}, {4, 8, 16, 32}, {16, 32}}) {
    std::vector<Level> levels;
    std::int64_t count = 0;
    for (const std::int64_t stride : strides) {
      const auto side = static_cast<double>(stride);
      levels.push_back(
          {.grid = {(input.height + stride - 1) / stride, (input.width + stride - 1) / stride},
           .anchors = std::vector(anchors, Anchor{side, side}),
           .grid_scale = 2});
      count += anchors * levels.back().cells();
    }
    if (count == candidates) return levels;
  }
  return {};
}

// Whether the centres of some grid's boxes lie on its cells, if 1 is the input's width.
bool follows_grid(const at::Tensor& across, const std::vector<Level>& levels) {
  constexpr double kNear = 0.15;
  std::int64_t first = 0;
  for (const Level& level : levels) {
    const at::Tensor own = across.narrow(0, first, level.cells()).view({-1, level.grid.width});
    const at::Tensor cells = (at::arange(level.grid.width, at::kFloat) + 0.5) / level.grid.width;
    if ((own - cells).abs().mean().item<double>() < kNear) return true;
    first += level.cells() * std::ssize(level.anchors);
  }
  return levels.empty();
}

bool has_column_of_ones(const at::Tensor& output, Layout layout) {
  const std::int64_t axis = layout == Layout::rows ? 2 : 1;
  return output.size(axis) > 5 && output.select(axis, 4).eq(1).all().item<bool>();
}

std::optional<Head> one_output_as(Family family, Layout layout, const Evidence& evidence) {
  if (evidence.outputs[0].dim() != 3) return std::nullopt;
  Head head{family, layout, evidence.input};
  head.extras = evidence.extras;
  if (family == Family::yolov6 && !has_column_of_ones(evidence.outputs[0], layout))
    return std::nullopt;
  const at::Tensor rows = head.rows(evidence.outputs).cpu()[0];
  head.classes = rows.size(1) - head.first_class() - head.extras.count;
  if (head.classes < 1 || rows.size(0) == 0 ||
      (evidence.classes > 0 && head.classes != evidence.classes))
    return std::nullopt;
  const at::Tensor scores = rows.slice(1, 4, head.values());
  constexpr double kRounding = 0.05;
  if (scores.min().item<double>() < -kRounding || scores.max().item<double>() > 1 + kRounding)
    return std::nullopt;
  head.levels = levels_behind(rows.size(0), head.has_anchors() ? kUsualAnchors : 1, evidence.input);
  const at::Tensor across = rows.select(1, 0).contiguous();
  const auto furthest = across.max().item<double>();
  const bool in_pixels = furthest > static_cast<double>(evidence.input.width) / 2;
  head.in_fractions =
      !in_pixels && furthest > 0.5 && furthest < 2 && follows_grid(across, head.levels);
  head.decoded = in_pixels || head.in_fractions;
  if (!head.decoded && (family != Family::yolox || head.levels.empty())) return std::nullopt;
  if (head.levels.empty() && rows.size(0) <= rows.size(1)) return std::nullopt;
  return head;
}

// Shapes cannot tell an objectness from one more class, but the last layers' filters can.
bool fits_last_layers(const Head& head, const Graph& graph) {
  const TensorSet inner = before_layers(graph);
  std::set<std::int64_t> filters;
  for (const LayerWeight& weight : layer_weights(graph)) {
    const at::Tensor& values = graph.initializers.at(weight.name);
    if (!inner.contains(weight.layer->outputs[0]) && values.dim() > 1)
      filters.insert(values.size(output_axis(*weight.layer, values)));
  }
  if (head.has_anchors())
    return filters.contains(kUsualAnchors * (head.values() + head.extras.count));
  if (head.has_objectness()) return filters.contains(head.classes) && filters.contains(1);
  const std::int64_t fewer = head.classes - 1;
  const bool may_be_boxes = fewer == 4 || fewer == 64;
  return filters.contains(head.classes) && (may_be_boxes || !filters.contains(fewer));
}

std::optional<Head> head_of_one_output(const Evidence& evidence, Settings& settings) {
  const bool named = settings.has("detect.head");
  Names possible;
  std::optional<Head> without_grids;
  for (const std::string& name :
       named ? Names{settings.text("detect.head")}
             : Names{"yolov6", "yolov5", evidence.anchorless_name, "yolox"}) {
    for (const Layout layout : {Layout::rows, Layout::columns}) {
      std::optional<Head> head = one_output_as(family_named(name), layout, evidence);
      if (head && head->levels.empty() && named) without_grids = head;
      if (!head || head->levels.empty()) continue;
      if (named || evidence.classes > 0 || name == "yolov6" ||
          fits_last_layers(*head, evidence.graph)) {
        settings.fill("detect.head", name);
        return head;
      }
      possible.push_back(fmt::format("detect.head={} for {} classes{}", name, head->classes,
                                     head->has_objectness() ? " and an objectness" : ""));
    }
  }
  if (possible.empty() || !evidence.may_ask) return without_grids;
  throw InputError(
      "the model's output {} is a YOLO head's, but nothing shows of which kind; add {}, or "
      "task=distill to leave it undecoded",
      evidence.outputs[0].sizes().vec(), fmt::join(possible, ", or "));
}

// With its family and anchors still to be decided.
std::optional<Head> level_outputs_as(Layout layout, const Evidence& evidence,
                                     const Settings& settings) {
  const Tensors& outputs = evidence.outputs;
  std::int64_t anchors = kUsualAnchors;
  if (settings.has("detect.anchors"))
    anchors = std::ssize(settings.list<double>("detect.anchors")) / 2 / std::ssize(outputs);
  Head head{Family::yolov3, layout, evidence.input, 0, false};
  for (const at::Tensor& output : outputs) {
    if (output.dim() != (layout == Layout::cells ? 5 : 4) || !output.is_floating_point())
      return std::nullopt;
    if (layout == Layout::cells) anchors = output.size(1);
    const std::int64_t first_axis = layout == Layout::channels_last ? 1 : 2;
    const Size grid = {output.size(first_axis), output.size(first_axis + 1)};
    if (anchors < 1 || output.numel() == 0) return std::nullopt;
    const std::int64_t channels = output.numel() / (grid.height * grid.width);
    const std::int64_t stride = evidence.input.height / grid.height;
    const std::int64_t classes = channels / anchors - head.first_class();
    if (stride < kFinestStride ||
        evidence.input != Size{grid.height * stride, grid.width * stride} ||
        channels % anchors != 0 || classes < 1 || (head.classes > 0 && classes != head.classes) ||
        std::ranges::count(head.levels, grid, &Level::grid) > 0)
      return std::nullopt;
    head.classes = classes;
    head.levels.push_back({grid, head.levels.size(), std::vector<Anchor>(anchors)});
  }
  std::ranges::sort(head.levels, std::greater{}, &Level::cells);
  return head;
}

void place_anchors(Head& head, Settings& settings) {
  const std::size_t each = head.levels[0].anchors.size();
  settings.fill("detect.grid_scale", head.family == Family::yolov3 ? "1" : "2");
  const auto sides = settings.list<double>("detect.anchors");
  const auto scales = settings.list<double>("detect.grid_scale");
  if (sides.size() != 2 * each * head.levels.size())
    throw InputError(
        "the model has {} grid(s) of {} anchor(s), so detect.anchors needs {} numbers, not {}",
        head.levels.size(), each, 2 * each * head.levels.size(), sides.size());
  if (scales.size() != 1 && scales.size() != head.levels.size())
    throw InputError("detect.grid_scale needs one number, or one for each of the model's {} grids",
                     head.levels.size());
  for (std::size_t level = 0; level < head.levels.size(); ++level) {
    head.levels[level].grid_scale = scales[level % scales.size()];
    for (std::size_t i = 0; i < each; ++i)
      head.levels[level].anchors[i] = {sides[2 * (level * each + i)],
                                       sides[2 * (level * each + i) + 1]};
  }
}

[[noreturn]] void ask_for_decoding(const Head& head, const Graph& graph, const Settings& settings) {
  // YOLOv7 is exported in cells, its tiny form with YOLOv5's anchors and without SiLU.
  const bool has_silu = graph.uses("Sigmoid");
  std::string likely = has_silu ? "yolov5" : "yolov3";
  if (head.layout == Layout::cells) likely = has_silu ? "yolov7" : "yolov5";
  if (settings.has("detect.head")) likely = settings.text("detect.head");
  const std::size_t each = head.levels[0].anchors.size();
  const char* usual = each == kUsualAnchors ? usual_anchors(likely, head.levels.size()) : nullptr;
  std::string example;
  if (settings.has("detect.anchors")) {
    example = fmt::format(", such as detect.head={}", likely);
  } else if (usual != nullptr) {
    example =
        fmt::format("; the COCO model's are detect.head={} 'detect.anchors={}'", likely, usual);
  }
  throw InputError(
      "the model gives {} raw grid(s) of {} anchor(s), and does not say how they are decoded; add "
      "task=distill to leave them so, or else the detect.head and detect.anchors that it was "
      "trained with{}",
      head.levels.size(), each, example);
}

std::optional<Head> head_of_levels(const Evidence& evidence, Settings& settings) {
  const bool named = settings.has("detect.head");
  if (!named && (evidence.outputs.size() < 2 || evidence.outputs.size() > 4)) return std::nullopt;
  for (const Layout layout : {Layout::channels_first, Layout::channels_last, Layout::cells}) {
    std::optional<Head> head = level_outputs_as(layout, evidence, settings);
    if (!head) continue;
    if (named) head->family = family_named(settings.text("detect.head"));
    if (!head->has_anchors()) return std::nullopt;
    if (!named || !settings.has("detect.anchors")) {
      if (!evidence.may_ask) return std::nullopt;
      ask_for_decoding(*head, evidence.graph, settings);
    }
    place_anchors(*head, settings);
    return head;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Head> recognise_head(const Evidence& evidence, Settings& settings) {
  const bool named = settings.has("detect.head");
  // Old YOLOv5 files add their grids.
  const bool is_plain = evidence.extras.count > 0 ||
                        std::all_of(evidence.outputs.begin() + 1, evidence.outputs.end(),
                                    [](const at::Tensor& output) { return output.dim() == 5; });
  std::optional<Head> head;
  if (!named || names_queries(settings)) head = head_of_queries(evidence, settings);
  if (head) return head;
  if (!names_queries(settings)) {
    if (named || is_plain) head = head_of_one_output(evidence, settings);
    if (!head && evidence.extras.count == 0) head = head_of_levels(evidence, settings);
  }
  if (head) {
    head->output_count = evidence.outputs.size();
    head->one_to_one =
        settings.is("detect.head", "yolov10") || settings.is("detect.head", "yolo26");
    head->has_distributions = std::ranges::any_of(evidence.graph.nodes, [&](const Node& node) {
      return takes_expectation(evidence.graph, node);
    });
  }
  if (head || !named || !evidence.may_ask) return head;
  std::vector<Ints> sizes;
  for (const at::Tensor& output : evidence.outputs) sizes.push_back(output.sizes().vec());
  throw InputError(
      "detect.head={}{} does not fit the model's outputs {}; task=distill quantizes any detector",
      settings.text("detect.head"),
      settings.has("detect.anchors") ? " with these detect.anchors" : "", sizes);
}

Extras::Kind kind_of_extras(const Graph& graph, const Settings& settings) {
  const auto says = [&](const char* task) {
    return settings.is("task", task) ||
           (graph.metadata.contains("task") && graph.metadata.at("task") == task);
  };
  const auto has_rank = [&](std::size_t output, std::size_t rank) {
    return graph.outputs[output].shape.value_or(std::vector<Dimension>{}).size() == rank;
  };
  if (says("obb")) return Extras::Kind::angle;
  if (says("pose") || settings.has("pose.shape")) return Extras::Kind::keypoints;
  const bool has_prototypes = graph.outputs.size() == 2 && has_rank(0, 3) && has_rank(1, 4);
  return says("segment") || has_prototypes ? Extras::Kind::mask : Extras::Kind::none;
}

Extras extras_of(const Graph& graph, const Tensors& outputs, const Settings& settings) {
  const Extras::Kind kind = kind_of_extras(graph, settings);
  if (kind == Extras::Kind::angle) return {kind, 1};
  if (kind == Extras::Kind::mask && outputs.size() == 2 && outputs[1].dim() == 4)
    return {kind, outputs[1].size(1)};
  if (kind != Extras::Kind::keypoints) return {};
  Ints shape = keypoint_shape_in_metadata(graph);
  if (shape.empty() && settings.has("pose.shape"))
    shape = settings.list<std::int64_t>("pose.shape");
  if (shape.size() != 2 || shape[0] < 1 || shape[0] > 1000 || (shape[1] != 2 && shape[1] != 3))
    throw InputError(
        "a pose model needs the count of its keypoints and of each one's 2 or 3 numbers; add them, "
        "as "
        "in 'pose.shape=[17,3]'");
  return {kind, shape[0] * shape[1], shape[1]};
}

std::string spelled_anchors(const std::vector<Anchor>& anchors) {
  std::vector<double> sides;
  for (const Anchor& anchor : anchors) sides.insert(sides.end(), {anchor.width, anchor.height});
  return fmt::format("[{}]", fmt::join(sides, ","));
}

}  // namespace bitflock
