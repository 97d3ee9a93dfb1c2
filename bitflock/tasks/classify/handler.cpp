#include "bitflock/base/text.h"
#include "bitflock/data/maps/map_listing.h"
#include "bitflock/tasks/classify/classify.h"
#include "bitflock/tasks/metadata.h"
#include "bitflock/tasks/table.h"

namespace bitflock {
namespace {

class Classifier : public TaskHandler {
 public:
  explicit Classifier(std::int64_t classes) : classes_(classes) {}

  [[nodiscard]] TaskDefaults defaults() const override {
    // Its own loss is not relative, and is far larger than the errors inside.
    return {.layerwise_for_codebooks = "30",
            .layerwise_for_pruning = "250",
            .against_mosaic = "would mix the classes of task classify"};
  }

  Dataset match_data(const Matching& matching) override {
    SourceModel& source = matching.source;
    const Listing& listing = matching.listing;
    source.guesses_class_order =
        source.classes.empty() && listing.classes.empty() && has_class_folders(listing);
    Dataset dataset = open_dataset(listing, source.classes, true, source.model.graph,
                                   ReadingOptions::of(matching.job.settings));
    fit_classes(source, dataset, matching.job);
    return dataset;
  }

  [[nodiscard]] std::unique_ptr<Task> task(const SourceModel& source,
                                           const Settings& /*settings*/) const override {
    return classify_task(source.model.graph);
  }

  [[nodiscard]] double chance(std::int64_t images) const override {
    const double share = 1 / static_cast<double>(classes_);
    return 100 * share +
           std::max(2.0, 200 * std::sqrt(share * (1 - share) / static_cast<double>(images)));
  }

  [[nodiscard]] std::string predict(const PredictRequest& request) const override {
    const FixedModel model(request.source.model, request.fleet.threads());
    const ClassReader read = class_reader(request.source.model.graph, request.source.classes);
    request.fleet.once([&] { request.out.claim({kPredictionsFile}, request.files); });
    Json predictions = Json::array();
    std::string lines;
    const auto take = [&](const std::string& file, const Json& seen) {
      predictions.emplace_back(Json{{"image", as_utf8(file)}}).update(seen);
      lines += fmt::format("{}: {} ({:.1f}%)\n", file, seen["name"].get<std::string>(),
                           100 * seen["probability"].get<double>());
    };
    request.sweep([&](const Slice& slice) { return read(model(slice.inputs)); }, take);
    return request.fleet.once([&] { return lines + request.write_list(predictions); });
  }

  [[nodiscard]] Illustrations illustrate(const IllustrateRequest& request) const override {
    constexpr std::int64_t kSide = IllustrateRequest::kSide / 2;
    const ClassReader read = class_reader(request.source.model.graph, request.source.classes);
    const Samples& samples = request.slices.samples;
    return request.draw_each([&](std::int64_t index, const Slice&, const Tensors& outputs) {
      const Json seen = read(outputs).front();
      std::string caption = seen["name"];
      if (const double probability = seen["probability"]; std::isfinite(probability))
        caption += fmt::format(" {:.0f}%", 100 * probability);
      if (samples.has_classes())
        caption += seen["class"] == samples.label(index)
                       ? "\n\u2713"
                       : "\n\u2717 " + request.class_name(samples.label(index));
      const Image image = samples.image(index);
      const bool is_tiny = image.size().longest() < kSide;
      return std::vector<Picture>{
          {is_tiny ? to_rgb(image) : IllustrateRequest::thumbnail(image, kSide - 6), caption,
           is_tiny}};
    });
  }

 private:
  std::int64_t classes_;
};

// One number may or may not choose between two classes.
bool has_two_classes(const Recognition& seen) {
  if (seen.is_asked || seen.classes.size() == 2) return true;
  const Listing& listing = seen.listing(false);
  return seen.is_wanted && !listing.splits.empty() &&
         open_dataset(listing, {}, true, seen.source.model.graph).classes.size() == 2;
}

std::optional<std::int64_t> classes_scored(const Recognition& seen) {
  const at::Tensor& scores = seen.outputs[0];
  if (seen.outputs.size() != 1 || !scores.is_floating_point() || scores.dim() == 0)
    return std::nullopt;
  if (scores.numel() == 1) return has_two_classes(seen) ? std::optional(2) : std::nullopt;
  return scores.dim() > 1 && scores.squeeze().dim() == 1 ? std::optional(scores.numel())
                                                         : std::nullopt;
}

std::unique_ptr<TaskHandler> recognise_classifier(const Recognition& seen) {
  if (const std::optional<std::int64_t> count = classes_scored(seen)) {
    seen.source.class_count = count;
    seen.take_classes(*count);
    return std::make_unique<Classifier>(*count);
  }
  if (!seen.is_asked) return nullptr;
  const std::vector<Port>& outputs = seen.source.model.graph.outputs;
  throw InputError(
      "task classify needs one output with a score for each class, but the model has {}, the first "
      "being '{}' {}; use task=distill",
      outputs.size(), outputs[0].name, outputs[0].shape_text());
}

// A classifier's folders are not searched for boxes.
std::optional<Sought> seek_classes(const Graph& graph, const Job& job, bool is_asked) {
  if (is_list_file(job.data)) return std::nullopt;
  if (is_asked) return Sought{};
  if (graph.outputs.size() != 1) return std::nullopt;
  const std::vector<Dimension> shape = graph.outputs[0].shape.value_or(std::vector<Dimension>{});
  const auto is_long = [](const Dimension& axis) { return axis.size != 1; };
  if (shape.empty() || std::count_if(shape.begin() + 1, shape.end(), is_long) > 1)
    return std::nullopt;
  return Sought{};
}

Dataset labelled_dataset(const Listing& listing, const Job& job, const Graph& model) {
  Dataset dataset = open_dataset(listing, {}, true, model);
  if (dataset.classes.size() < 2)
    throw InputError("training a classifier needs labels, but '{}' has no two class folders",
                     job.data);
  return dataset;
}

Size size_for_small_classifier(Size first, bool alike) {
  return alike && first.longest() <= 128 ? first : Size{64, 64};
}

Size size_for_encoder(Size /*first*/, bool /*alike*/) { return {224, 224}; }

void describe_classifier(Building& building) {
  const Dataset dataset = labelled_dataset(building.listing, building.job, {});
  building.fill_from_images(
      dataset, building.architecture.is_encoder ? size_for_encoder : size_for_small_classifier);
  building.request.classes = std::ssize(dataset.classes);
}

Names replace_classifier_head(Graph& graph, const Listing& listing, const Job& job) {
  if (box_classes_in(listing) != nullptr || !listing.box_error.empty()) return {};
  const Names classes = labelled_dataset(listing, job, graph).classes;
  write_classes(graph, classes);
  return replace_last_layer(graph, std::ssize(classes), initial_key(job.settings));
}

}  // namespace

TaskRow classify_row() {
  return {.name = "classify",
          .recognise = recognise_classifier,
          .seeks = seek_classes,
          .describe_model = describe_classifier,
          .replace_head = replace_classifier_head};
}

}  // namespace bitflock
