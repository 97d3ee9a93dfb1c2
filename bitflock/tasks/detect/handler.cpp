#include <ATen/TensorOperators.h>

#include "bitflock/data/boxes/labels.h"
#include "bitflock/exec/flow.h"
#include "bitflock/graph/builder.h"
#include "bitflock/tasks/detect/detect.h"
#include "bitflock/tasks/detect/postprocessing.h"
#include "bitflock/tasks/detect/recognition.h"
#include "bitflock/tasks/metadata.h"
#include "bitflock/tasks/table.h"

namespace bitflock {
namespace {

const Names& scoring_settings() {
  static const Names keys = {"detect.classes_per_box", "detect.nms", "detect.max_boxes"};
  return keys;
}

// As each family's makers score it.
void fill_thresholds(const std::string& family, const char* confidence, Settings& settings) {
  static const std::map<std::string, Names> protocols = {
      {"yolov3", {"best", "0.45", "100"}}, {"yolov5", {"all", "0.7", "300"}},
      {"yolov7", {"all", "0.65", "300"}},  {"yolov8", {"all", "0.7", "300"}},
      {"yolo11", {"all", "0.7", "300"}},   {"yolox", {"best", "0.65", "100"}},
      {"yolov6", {"all", "0.65", "300"}},  {"yolov10", {"all", "1", "300"}},
      {"yolo26", {"all", "1", "300"}},     {"detr", {"best", "1", "100"}},
      {"rtdetr", {"all", "1", "300"}}};
  settings.fill("detect.confidence", confidence);
  for (std::size_t i = 0; const std::string& key : scoring_settings())
    settings.fill(key, protocols.at(family)[i++]);
}

// The file's own come first, since they decide what it gives.
void fill_built_in(const Graph& graph, double confidence, Settings& settings) {
  const std::optional<Thresholds> own = built_in_thresholds(graph);
  if (!own) return;
  settings.fill("detect.confidence", fmt::format("{}", std::max(confidence, own->confidence)));
  settings.fill("detect.classes_per_box", own->all_classes_of_box ? "all" : "best");
  settings.fill("detect.nms", fmt::format("{}", own->overlap));
  settings.fill("detect.max_boxes", std::to_string(own->most));
  if (own->across_classes) settings.set("detect.nms_within", "all");
}

class Detector : public TaskHandler {
 public:
  explicit Detector(Head head) : head_(std::move(head)) {}

  [[nodiscard]] TaskDefaults defaults() const override {
    return {.normalization = "unit",
            .batch = 16,
            .epochs = "100",
            .augment = may_flip_ ? "[mosaic,affine,flip,color]" : "[mosaic,affine,color]",
            .fine_tuning_rate = "0.002",
            .layerwise = "1",
            .average = "0.999",
            .new_head_rate = 1,
            .restores_batch_norm = true,
            .bfloat16_on_cpu = true,
            .is_watched = true,
            .labels = "boxes in YOLO, COCO, Pascal VOC, DOTA or xView form"};
  }

  Dataset match_data(const Matching& matching) override {
    Settings& settings = matching.job.settings;
    fill_built_in(matching.source.model.graph, 0.001, settings);
    for (const std::string& key : scoring_settings())
      fill_stored(settings, matching.source.model.graph, key);
    fill_thresholds(settings.text("detect.head"), "0.001", settings);
    Dataset dataset = match_boxes(head_, matching);
    may_flip_ = head_.extras.kind != Extras::Kind::keypoints || settings.has("pose.flip");
    return dataset;
  }
  void fit_to(const Samples& training, const Matching& matching) override {
    fit_to_boxes(head_, training, matching);
  }

  [[nodiscard]] std::unique_ptr<Task> task(const SourceModel& source,
                                           const Settings& settings) const override {
    return detect_task(head_, source.classes, Thresholds::of(settings));
  }
  [[nodiscard]] Samples views_of(const Samples& samples, const Settings& settings) const override {
    Tiling tiling = Tiling::of(settings, head_.input);
    // The parts of a mask or a pose that tiles see cannot be joined.
    if (head_.extras.kind == Extras::Kind::mask || head_.extras.kind == Extras::Kind::keypoints)
      tiling.above = INT64_MAX;
    return samples.cut(tiling);
  }
  [[nodiscard]] double chance(std::int64_t /*images*/) const override { return 1; }
  [[nodiscard]] std::string normalization_hint(const Settings& settings) const override {
    const char* usual = head_.family == Head::Family::yolox ? "raw" : "unit";
    if (settings.is("detect.head", "detr")) usual = "imagenet";
    return fmt::format("\n  models with its detect.head={} mostly take {}",
                       settings.text("detect.head"),
                       Normalization::named(usual, settings.text("data.channels")).words());
  }

  [[nodiscard]] std::string predict(const PredictRequest& request) const override {
    fill_built_in(request.source.model.graph, 0.25, request.settings);
    if (head_.one_to_one) request.settings.fill("detect.nms", "1");
    fill_thresholds("yolov3", "0.25", request.settings);
    fill_class_ids(head_, request.source.classes, request.settings);
    return predict_boxes(head_, request);
  }
  [[nodiscard]] Illustrations illustrate(const IllustrateRequest& request) const override {
    return illustrate_boxes(head_, request);
  }

 private:
  Head head_;
  bool may_flip_ = true;
};

// A right edge moves along the grid with the left one, as a width does not. The last layers are
// silenced, so that only the decoding shows: on a blank image they may give boxes of any shape.
bool gives_corners(const Head& head, SourceModel source, Graph graph, const Recognition& seen) {
  if (!head.decoded || head.layout == Head::Layout::queries ||
      head.extras.kind == Extras::Kind::angle)
    return false;
  // Without a grid, only the layers themselves spread the boxes.
  const TensorSet inner = head.levels.empty() ? TensorSet() : before_layers(graph);
  Builder builder(graph);
  for (const Node& node : builder.take_nodes()) {
    graph.nodes.push_back(node);
    if (!node.is_any_of({"Conv", "Gemm", "MatMul"}) || !inner.contains(node.inputs[0]) ||
        inner.contains(node.outputs[0]))
      continue;
    const std::string loud = graph.nodes.back().outputs[0] = builder.fresh_name(node.outputs[0]);
    graph.nodes.push_back({.op = "Sub", .inputs = {loud, loud}, .outputs = node.outputs});
  }
  const Tensors outputs =
      source.load(std::move(graph), runtime_for(seen.settings, seen.fleet), seen.fleet);
  const at::Tensor boxes = head.rows(outputs).cpu()[0].slice(
      0, 0, head.levels.empty() ? INT64_MAX : head.levels[0].cells());
  const at::Tensor starts = boxes.narrow(1, 0, 2) - boxes.narrow(1, 0, 2).mean(0);
  return (starts * (2 * boxes.narrow(1, 2, 2) - starts)).sum().item<double>() > 0;
}

// A model with post-processing is read from in front of that, and then stays marked so.
std::optional<Head> head_of(const Recognition& seen) {
  SourceModel source = seen.source;
  Graph graph = source.model.graph;
  const bool is_marked = seen.is_wanted && mark_candidates(graph);
  const Tensors outputs =
      is_marked ? source.load(graph, runtime_for(seen.settings, seen.fleet), seen.fleet)
                : seen.outputs;
  Evidence evidence{graph,
                    outputs,
                    source.how.size(),
                    std::ssize(seen.classes.empty() ? seen.config_classes : seen.classes),
                    seen.is_wanted,
                    extras_of(graph, outputs, seen.settings)};
  if (kind_of_extras(graph, seen.settings) != evidence.extras.kind) return std::nullopt;
  if (const auto own = built_in_thresholds(graph); own && own->overlap == 1)
    evidence.anchorless_name = graph.metadata["head"] == "v10Detect" ? "yolov10" : "yolo26";
  std::optional<Head> head = recognise_head(evidence, seen.settings);
  if (!head) return std::nullopt;
  head->as_corners = gives_corners(*head, source, graph, seen);
  declare_outputs(source.model.graph, outputs);
  if (const Extras& extras = head->extras; extras.kind == Extras::Kind::keypoints)
    source.model.graph.metadata[kKeypointShapeKey] =
        fmt::format("[{}, {}]", extras.keypoints(), extras.for_each_keypoint);
  seen.source = std::move(source);
  return head;
}

template <Extras::Kind Wanted>
std::unique_ptr<TaskHandler> recognise_detector(const Recognition& seen) {
  SourceModel& source = seen.source;
  Settings& settings = seen.settings;
  // Any of them can be asked for its boxes alone.
  const bool may_be = seen.takes_images &&
                      (seen.is_asked || kind_of_extras(source.model.graph, settings) == Wanted) &&
                      (seen.is_wanted || Wanted == Extras::Kind::none);
  std::optional<Head> head = may_be ? head_of(seen) : std::nullopt;
  if (seen.is_asked && (!head || (Wanted != Extras::Kind::none && head->extras.kind != Wanted)))
    throw InputError(
        "task {} needs images, and a head of that kind that can be decoded; name it with "
        "detect.head, or use task=distill",
        settings.text("task"));
  if (!head) return nullptr;
  head->extras.kind = Wanted;
  seen.take_classes(head->classes);
  if (seen.classes.empty() && std::ssize(seen.config_classes) == head->classes)
    source.classes = seen.config_classes;
  // A DETR must be told of any padding.
  settings.fill("data.resize", head->family == Head::Family::detr ? "stretch" : "letterbox");
  if (seen.is_wanted) {
    settings.fill("detect.tile", std::to_string(head->input.longest()));
    settings.fill("detect.tile_above", "0");
    if (head->family == Head::Family::yolox && source.how.channels == "rgb" &&
        !settings.has("data.channels"))
      source.how.channels = "bgr";  // OpenCV's, in which it is trained
  }
  return std::make_unique<Detector>(*head);
}

void describe_detector(Building& building) {
  const Listing& listing = building.listing;
  if (!listing.box_error.empty()) throw InputError("{}", listing.box_error);
  const BoxClasses* classes = box_classes_in(listing);
  if (classes == nullptr || classes->names.empty())
    throw InputError(
        "training a detector needs labelled boxes, but '{}' has none in YOLO, COCO, Pascal VOC or "
        "xView form",
        building.job.data);
  building.job.settings.fill("data.size", "416");
  building.job.settings.fill("data.channels", "rgb");
  building.request.classes = std::ssize(classes->names);
}

template <Extras::Kind Wanted>
TaskRow row_with_shapes(std::string_view name) {
  const auto seeks = [](const Graph& graph, const Job& job,
                        bool is_asked) -> std::optional<Sought> {
    if (!is_asked && (job.settings.has("task") || kind_of_extras(graph, job.settings) != Wanted))
      return std::nullopt;
    return Sought{
        .boxes = true,
        .shapes = Wanted == Extras::Kind::keypoints ? Shapes::keypoints : Shapes::outlines};
  };
  return {.name = name,
          .recognise = recognise_detector<Wanted>,
          .seeks = seeks,
          .scoring_settings = scoring_settings()};
}

}  // namespace

void declare_outputs(Graph& graph, const Tensors& outputs) {
  const auto& input = main_input(graph).shape;
  const bool is_fixed = input && input->size() == 4 && (*input)[2].size > 0;
  const Names names = network_outputs(graph);
  for (Port& port : graph.outputs) {
    const std::size_t index = std::ranges::find(names, port.name) - names.begin();
    if (index == names.size() || !port.shape) continue;
    std::vector<Dimension>& shape = *port.shape;
    if (std::ssize(shape) != outputs[index].dim()) continue;
    for (std::int64_t axis = 1; axis < outputs[index].dim(); ++axis) {
      Dimension& declared = shape[axis];
      if (declared.size > 0 || (is_fixed && declared.name.empty()))
        declared = {outputs[index].size(axis)};
    }
  }
}

TaskRow detect_row() {
  return {.name = "detect",
          .recognise = recognise_detector<Extras::Kind::none>,
          .describe_model = describe_detector,
          .scoring_settings = scoring_settings()};
}

TaskRow segment_row() { return row_with_shapes<Extras::Kind::mask>("segment"); }
TaskRow pose_row() { return row_with_shapes<Extras::Kind::keypoints>("pose"); }
TaskRow obb_row() { return row_with_shapes<Extras::Kind::angle>("obb"); }

}  // namespace bitflock
