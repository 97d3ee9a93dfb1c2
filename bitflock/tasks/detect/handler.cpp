#include "bitflock/data/boxes/labels.h"
#include "bitflock/exec/flow.h"
#include "bitflock/tasks/detect/detect.h"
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
      {"yolo11", {"all", "0.7", "300"}},   {"yolox", {"best", "0.65", "100"}}};
  settings.fill("detect.confidence", confidence);
  for (std::size_t i = 0; const std::string& key : scoring_settings())
    settings.fill(key, protocols.at(family)[i++]);
}

class Detector : public TaskHandler {
 public:
  explicit Detector(Head head) : head_(std::move(head)) {}

  [[nodiscard]] TaskDefaults defaults() const override {
    return {.normalization = "unit",
            .batch = 16,
            .epochs = "100",
            .augment = "[mosaic,affine,flip,color]",
            .fine_tuning_rate = "0.002",
            .layerwise = "1",
            .average = "0.999",
            .new_head_rate = 1,
            .restores_batch_norm = true,
            .labels = "boxes in YOLO, COCO, Pascal VOC or xView form"};
  }

  Dataset match_data(const Matching& matching) override {
    Settings& settings = matching.job.settings;
    for (const std::string& key : scoring_settings())
      fill_stored(settings, matching.source.model.graph, key);
    fill_thresholds(settings.text("detect.head"), "0.001", settings);
    return match_boxes(head_, matching);
  }
  void fit_to(const Samples& training, const Matching& matching) override {
    fit_to_boxes(head_, training, matching);
  }

  [[nodiscard]] std::unique_ptr<Task> task(const SourceModel& source,
                                           const Settings& settings) const override {
    return detect_task(head_, source.classes, Thresholds::of(settings));
  }
  [[nodiscard]] Samples views_of(const Samples& samples, const Settings& settings) const override {
    return samples.cut(Tiling::of(settings, head_.input));
  }
  [[nodiscard]] double chance(std::int64_t /*images*/) const override { return 1; }
  [[nodiscard]] std::string normalization_hint(const Settings& settings) const override {
    const char* usual = head_.family == Head::Family::yolox ? "raw" : "unit";
    return fmt::format("\n  models with its detect.head={} mostly take {}",
                       settings.text("detect.head"),
                       Normalization::named(usual, settings.text("data.channels")).words());
  }

  [[nodiscard]] std::string predict(const PredictRequest& request) const override {
    fill_thresholds("yolov3", "0.25", request.settings);
    fill_class_ids(head_, request.source.classes, request.settings);
    return predict_boxes(head_, request);
  }
  [[nodiscard]] Illustrations illustrate(const IllustrateRequest& request) const override {
    return illustrate_boxes(head_, request);
  }

 private:
  Head head_;
};

std::unique_ptr<TaskHandler> recognise_detector(const Recognition& seen) {
  SourceModel& source = seen.source;
  Settings& settings = seen.settings;
  const Evidence evidence{source.model.graph, seen.outputs, source.how.size(),
                          std::ssize(seen.classes), seen.is_wanted};
  const std::optional<Head> head =
      seen.takes_images ? recognise_head(evidence, settings) : std::nullopt;
  if (!head && seen.is_asked)
    throw InputError(
        "task detect needs images, and a YOLO head that can be decoded; name it with detect.head, "
        "or use task=distill");
  if (!head) return nullptr;
  seen.take_classes(head->classes);
  declare_outputs(source.model.graph, seen.outputs);
  settings.fill("data.resize", "letterbox");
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
          .recognise = recognise_detector,
          .describe_model = describe_detector,
          .scoring_settings = scoring_settings()};
}

}  // namespace bitflock
