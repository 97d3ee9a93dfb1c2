#include "bitflock/run/workspace.h"

#include "bitflock/graph/onnx_file.h"
#include "bitflock/run/box_classes.h"
#include "bitflock/run/detector.h"
#include "bitflock/tasks/tasks.h"
#include "bitflock/train/evaluate.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

Key initial_key(const Job& job) {
  return Key(job.settings.integer("seed")).with(Purpose::initialize);
}

Dataset labelled_dataset(const Listing& listing, const Job& job, const Graph& model = {}) {
  Dataset dataset = open_dataset(listing, {}, true, model);
  if (dataset.classes.size() < 2) {
    throw InputError("training a classifier needs labels, but '{}' has no two class folders",
                     job.data);
  }
  return dataset;
}

// A built-in model takes its channels and size from the first few images, unless they are set.
void fill_from_images(Settings& settings, const Samples& samples, Fleet& fleet) {
  const std::string found = fleet.once([&] {
    constexpr std::int64_t kLooks = 16;
    constexpr std::int64_t kLargestKept = 128;
    const Samples some = samples.draw(kLooks, Key(0).with(Purpose::probe)).first;
    const Image first = some.image(0);
    bool gray = true;
    bool keep_size = std::max(first.height, first.width) <= kLargestKept;
    for (std::int64_t index = 0; index < some.size(); ++index) {
      const Image image = some.image(index);
      gray &= image.channels == 1;
      keep_size &= image.height == first.height && image.width == first.width;
    }
    return fmt::format("{} [{},{}]", gray ? "gray" : "rgb", keep_size ? first.height : 64,
                       keep_size ? first.width : 64);
  });
  settings.fill("data.channels", found.substr(0, found.find(' ')));
  settings.fill("data.size", found.substr(found.find(' ')));
}

ModelFile build_for_data(Job& job, const Listing& listing, Fleet& fleet) {
  if (listing.arrays)
    throw InputError("{} is built for a folder of images, but '{}' holds arrays", job.model,
                     job.data);
  const Dataset dataset = labelled_dataset(listing, job);
  fill_from_images(job.settings,
                   dataset.splits.contains("train") ? dataset.splits.at("train")
                                                    : dataset.splits.begin()->second,
                   fleet);
  const auto size = job.settings.list<std::int64_t>("data.size");
  const Graph graph =
      build_zoo_model(job.model.substr(kZooPrefix.size()),
                      {job.settings.text("data.channels") == "gray" ? 1 : 3, size.front(),
                       size.back(), std::ssize(dataset.classes), initial_key(job)});
  return {graph, std::ssize(serialize_onnx(graph))};
}

ModelFile build_detector_for_data(Job& job, const Listing& listing) {
  if (!listing.box_error.empty()) throw InputError("{}", listing.box_error);
  const BoxClasses* classes = classes_of(listing);
  if (classes == nullptr || classes->names.empty())
    throw InputError(
        "training a detector needs labelled boxes, but '{}' has none in YOLO, COCO, Pascal VOC or "
        "xView form",
        job.data);
  job.settings.fill("data.size", "416");
  job.settings.fill("data.channels", "rgb");
  const auto size = job.settings.list<std::int64_t>("data.size");
  const Graph graph =
      build_zoo_model(job.model.substr(kZooPrefix.size()),
                      {job.settings.text("data.channels") == "gray" ? 1 : 3, size.front(),
                       size.back(), std::ssize(classes->names), initial_key(job)});
  return {graph, std::ssize(serialize_onnx(graph))};
}

// As far as shows before it runs. A classifier's folders are then not searched for boxes.
bool is_classifier(const Graph& graph, const Settings& settings) {
  if (settings.find("task") == Settings::Value("classify")) return true;
  if (graph.outputs.size() != 1 || !graph.outputs[0].shape || graph.outputs[0].shape->empty())
    return false;
  const std::vector<Dimension>& shape = *graph.outputs[0].shape;
  return std::count_if(shape.begin() + 1, shape.end(),
                       [](const Dimension& axis) { return axis.size != 1; }) <= 1;
}

std::string preprocessing_text(const Settings& settings) {
  return fmt::format("{} {}, mean {}, std {}", settings.spelled("data.size"),
                     settings.text("data.channels"), settings.spelled("data.mean"),
                     settings.spelled("data.std"));
}

}  // namespace

Workspace Workspace::open(Job job, bool trains, Inputs& inputs, Progress& progress,
                          const std::optional<ModelFile>& earlier) {
  Fleet& fleet = inputs.fleet();
  const bool from_zoo = !earlier && job.command == "train" && job.model.starts_with(kZooPrefix);
  const Settings given = job.settings;
  const bool new_head = given.find("train.head") == Settings::Value("new") && !from_zoo;
  if (new_head && job.command != "train") {
    throw InputError(
        "train.head=new works only with 'bitflock train'; run that first, and {} on its model",
        job.command);
  }
  ModelFile file = earlier.value_or(ModelFile{});
  if (!earlier && !from_zoo) file = inputs.model("model", job.model);
  require_trained(file.graph, job);
  const bool boxes = from_zoo ? zoo_model_detects(job.model.substr(kZooPrefix.size()))
                              : !is_classifier(file.graph, given);
  Progress silence;  // the first stage has said what there is to say of the data
  const Listing listing = list_job_data(job, boxes, inputs, earlier ? silence : progress);
  if (from_zoo)
    file = boxes ? build_detector_for_data(job, listing) : build_for_data(job, listing, fleet);

  Workspace work{.size_bytes = file.size_bytes};
  if (new_head && classes_of(listing) == nullptr && listing.box_error.empty()) {
    const Names classes = labelled_dataset(listing, job, file.graph).classes;
    work.new_weights = replace_head(file.graph, std::ssize(classes), initial_key(job));
    write_classes(file.graph, classes);
  }
  std::optional<ArraySamples> arrays;
  if (listing.arrays) {
    Names files;
    for (const auto& [name, split] : listing.splits) {
      for (std::size_t i = 0; i < split.files.size(); ++i) files.push_back(split.files[i]);
    }
    arrays.emplace(FileList(files), file.graph);
  }
  work.subject =
      Subject::open(std::move(file.graph), job.settings, fleet, arrays ? &*arrays : nullptr);
  work.job = std::move(job);
  Settings& settings = work.job.settings;
  if (work.subject.head) {
    open_detection(work, listing, given, trains, fleet, progress);
  } else {
    if (new_head && work.new_weights.empty())
      throw InputError(
          "train.head=new needs a classifier, or a detector whose head can be decoded");
    settings.fill("train.head", "keep");
    work.data = choose_samples(dataset_for(work.subject, listing, work.job, progress), work.job,
                               trains, progress);
  }
  work.task = work.subject.task(settings);
  if (settings.has("train.teacher")) {
    const std::string path = settings.text("train.teacher");
    work.teacher = work.subject.counterpart(inputs.model("train.teacher", path).graph, path, fleet);
  }
  progress.note(fmt::format("input: {}; {}",
                            listing.arrays ? "arrays, as they are" : preprocessing_text(settings),
                            fleet.describe()));
  return work;
}

void Workspace::require_images_to_score() const {
  if (data.scoring.size() == 0)
    throw InputError("there are no images to score; check eval.images and eval.split");
}

Metrics Workspace::score(const Model& model, const std::optional<Model>& original, Fleet& fleet,
                         Progress& progress) const {
  if (!data.scoring.labelled() && !original) {
    progress.note(
        "note: without labels there is no accuracy; train.teacher=FLOAT.onnx compares with a float "
        "model");
  }
  return evaluate({model}, original, *task, slices(data.scoring), fleet, progress).models.front();
}

}  // namespace bitflock
