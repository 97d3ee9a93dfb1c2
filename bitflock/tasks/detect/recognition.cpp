#include "bitflock/tasks/detect/recognition.h"

#include <fmt/ranges.h>

#include <cmath>

namespace bitflock {
namespace {

using Family = Head::Family;
using Layout = Head::Layout;

constexpr std::int64_t kUsualAnchors = 3;
constexpr std::int64_t kFinestStride = 4;

Family family_named(const std::string& name) {
  if (name == "yolov3") return Family::yolov3;
  if (name == "yolov5" || name == "yolov7") return Family::yolov5;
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

std::optional<Head> one_output_as(Family family, bool named, const Evidence& evidence) {
  const at::Tensor& output = evidence.outputs[0];
  if (output.dim() != 3) return std::nullopt;
  std::optional<Head> without_grids;
  for (const Layout layout : {Layout::rows, Layout::columns}) {
    Head head{family, layout, evidence.input};
    const at::Tensor rows = head.rows(evidence.outputs);
    head.classes = rows.size(2) - head.first_class();
    if (head.classes < 1 || (evidence.classes > 0 && head.classes != evidence.classes)) continue;
    const bool is_usual = (layout == Layout::columns) == (family == Family::yolov8);
    if (!named && !is_usual && evidence.classes == 0) continue;
    const at::Tensor scores = rows.narrow(2, 4, rows.size(2) - 4);
    constexpr double kRounding = 0.05;
    if (scores.min().item<double>() < -kRounding || scores.max().item<double>() > 1 + kRounding)
      continue;
    head.levels =
        levels_behind(rows.size(1), head.has_anchors() ? kUsualAnchors : 1, evidence.input);
    head.decoded =
        rows.select(2, 0).max().item<double>() > static_cast<double>(evidence.input.width) / 2;
    if (!head.decoded && (family != Family::yolox || head.levels.empty())) continue;
    if (!head.levels.empty()) return head;
    if (named && rows.size(1) > rows.size(2)) without_grids = head;
  }
  return without_grids;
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
  if (const char* usual = usual_anchors(settings.text("detect.head"), head.levels.size());
      usual != nullptr && each == kUsualAnchors)
    settings.fill("detect.anchors", usual);
  settings.fill("detect.grid_scale", head.family == Family::yolov3 ? "1" : "2");
  const auto sides = settings.has("detect.anchors") ? settings.list<double>("detect.anchors")
                                                    : std::vector<double>{};
  const auto scales = settings.list<double>("detect.grid_scale");
  if (sides.size() != 2 * each * head.levels.size()) {
    throw InputError(
        "the model has {} grid(s) of {} anchor(s), so detect.anchors needs {} numbers, not {}",
        head.levels.size(), each, 2 * each * head.levels.size(), sides.size());
  }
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

std::optional<Head> head_of_levels(const Evidence& evidence, Settings& settings) {
  const bool named = settings.has("detect.head");
  if (!named && (evidence.outputs.size() < 2 || evidence.outputs.size() > 4)) return std::nullopt;
  for (const Layout layout : {Layout::channels_first, Layout::channels_last, Layout::cells}) {
    std::optional<Head> head = level_outputs_as(layout, evidence, settings);
    if (!head) continue;
    // Shapes cannot tell these apart. YOLOv7 is exported in cells, its tiny form with YOLOv5's
    // anchors and without SiLU.
    const bool has_silu = evidence.graph.uses("Sigmoid");
    if (layout == Layout::cells) settings.fill("detect.head", has_silu ? "yolov7" : "yolov5");
    settings.fill("detect.head", has_silu ? "yolov5" : "yolov3");
    head->family = family_named(settings.text("detect.head"));
    if (!head->has_anchors()) return std::nullopt;
    place_anchors(*head, settings);
    return head;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Head> recognise_head(const Evidence& evidence, Settings& settings) {
  const bool named = settings.has("detect.head");
  // Ultralytics' other models have outputs like a detector's. Older YOLOv5 files give their grids
  // too.
  const auto task = evidence.graph.metadata.find("task");
  const bool is_plain = (task == evidence.graph.metadata.end() || task->second == "detect") &&
                        std::all_of(evidence.outputs.begin() + 1, evidence.outputs.end(),
                                    [](const at::Tensor& output) { return output.dim() == 5; });
  for (const std::string& name :
       named ? Names{settings.text("detect.head")} : Names{"yolov5", "yolov8", "yolox"}) {
    std::optional<Head> head =
        named || is_plain ? one_output_as(family_named(name), named, evidence) : std::nullopt;
    if (!head) continue;
    settings.fill("detect.head", name);
    return head;
  }
  std::optional<Head> head = head_of_levels(evidence, settings);
  if (head || !named) return head;
  std::vector<Ints> sizes;
  for (const at::Tensor& output : evidence.outputs) sizes.push_back(output.sizes().vec());
  throw InputError(
      "detect.head={}{} does not fit the model's outputs {}; task=distill quantizes any detector",
      settings.text("detect.head"),
      settings.has("detect.anchors") ? " with these detect.anchors" : "", sizes);
}

std::string spelled_anchors(const std::vector<Anchor>& anchors) {
  std::vector<double> sides;
  for (const Anchor& anchor : anchors) sides.insert(sides.end(), {anchor.width, anchor.height});
  return fmt::format("[{}]", fmt::join(sides, ","));
}

}  // namespace bitflock
