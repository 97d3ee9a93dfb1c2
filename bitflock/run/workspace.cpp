#include "bitflock/run/workspace.h"

#include "bitflock/base/text.h"
#include "bitflock/codec/layout.h"
#include "bitflock/data/maps/map_listing.h"
#include "bitflock/run/box_classes.h"
#include "bitflock/run/codec.h"
#include "bitflock/run/dense.h"
#include "bitflock/run/detector.h"
#include "bitflock/run/preprocessing_choice.h"
#include "bitflock/run/zoo_models.h"
#include "bitflock/tasks/dense/map_recognition.h"
#include "bitflock/tasks/tasks.h"
#include "bitflock/train/evaluate.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

// As far as shows before it runs. A classifier's folders are then not searched for boxes.
bool is_classifier(const Graph& graph, const Settings& settings) {
  if (settings.find("task") == Settings::Value("classify")) return true;
  if (graph.outputs.size() != 1) return false;
  const std::vector<Dimension> shape = graph.outputs[0].shape.value_or(std::vector<Dimension>{});
  if (shape.empty()) return false;
  return std::count_if(shape.begin() + 1, shape.end(),
                       [](const Dimension& axis) { return axis.size != 1; }) <= 1;
}

Sought sought_for(const Job& job, const Graph& graph, bool from_zoo) {
  Settings settings = job.settings;
  if (from_zoo) {
    settings.set("task", Architecture::named(job.model.substr(kZooPrefix.size())).task);
  } else {
    fill_from_metadata(settings, graph);
  }
  if (settings.find("task") != Settings::Value("dense") && !is_list_file(job.data))
    return {.boxes = !is_classifier(graph, from_zoo ? settings : job.settings)};
  Sought sought{.maps = true};
  for (const DenseHead& head : listed_heads(settings)) {
    if (head.name != name_of(head.kind)) sought.heads.push_back(head.name);
  }
  return sought;
}

std::optional<ArraySamples> arrays_in(const Listing& listing, const Graph& model) {
  if (!listing.arrays) return std::nullopt;
  Names files;
  for (const auto& [name, split] : listing.splits) {
    for (std::size_t i = 0; i < split.files.size(); ++i) files.push_back(split.files[i]);
  }
  return ArraySamples(FileList(files), model);
}

// A codec's pretrained weights are all of it, and are read as a file.
bool builds_model(const Job& job) {
  return job.command == "train" && job.model.starts_with(kZooPrefix) &&
         (!names_zoo_codec(job.model) || !job.settings.has("zoo.weights"));
}

bool is_for_codec(const Job& job, const Graph& graph) {
  return is_codec(graph) || names_zoo_codec(job.model);
}

bool has_class_folders(const Listing& listing) {
  return std::ranges::any_of(listing.splits,
                             [](const auto& split) { return split.second.folders.size() > 1; });
}

// Only then could class folders be its labels.
bool gives_rows(const Graph& graph) {
  return std::ranges::any_of(
      graph.outputs, [](const Port& port) { return port.shape && port.shape->size() <= 2; });
}

// Only the data's pixels are as a built-in model's weights had them. Its size and classes are new.
ExporterConfig config_for(const Job& job, const Graph& graph, bool from_zoo, Fleet& fleet) {
  if (graph.metadata.contains("bitflock.format")) return {};
  ExporterConfig config = exporter_config(job, fleet);
  if (!from_zoo) return config;
  for (const char* key : {"data.size", "data.resize", "data.crop_ratio"})
    config.settings.erase(key);
  config.classes.clear();
  return config;
}

// It learns whatever it is given.
void normalize_new_model(Subject& subject, Settings& settings) {
  Normalization own =
      Normalization::named(subject.head ? "unit" : "imagenet", subject.how.channels);
  if (settings.has("data.mean")) own.mean = subject.how.mean;
  if (settings.has("data.std")) own.deviation = subject.how.deviation;
  subject.adopt(own, {Basis::Kind::own_file, "as a built-in model learns it"}, settings);
}

// A config's names are often not those of the folders, as with ImageNet's "tench" and n01440764.
void take_names(Subject& subject, const Names& names, const Listing& listing) {
  if (!subject.classes.empty() || std::ssize(names) != subject.class_count) return;
  std::set<std::string> known;
  for (const std::string& name : names) known.insert(lower_case(name));
  const auto are_known = [&](const Names& own) {
    return std::ranges::all_of(own,
                               [&](const auto& name) { return known.contains(lower_case(name)); });
  };
  if (known.size() == names.size() && are_known(listing.classes) &&
      std::ranges::all_of(listing.splits, [&](const auto& split) {
        return split.second.folders.size() < 2 || are_known(split.second.folders);
      }))
    subject.classes = names;
}

// For a model that neither has boxes nor maps.
void open_classes(Workspace& work, const Listing& listing, const Settings& given, bool trains,
                  Progress& progress) {
  Subject& subject = work.subject;
  if (subject.gives_one_value && !subject.class_count && !given.has("task") &&
      open_dataset(listing, {}, true, subject.model.graph).classes.size() == 2) {
    subject.class_count = 2;
    work.job.settings.set("task", "classify");
  }
  const bool is_named = !subject.classes.empty() || !listing.classes.empty();
  work.data =
      choose_samples(dataset_for(subject, listing, work.job, progress), work.job, trains, progress);
  work.guesses_class_order = !is_named && has_class_folders(listing);
}

// For a model whose outputs turned out to be of no task that we know.
void require_use_for_labels(const Job& job, bool has_labels, Progress& progress) {
  if (job.settings.has("train.teacher")) return;
  constexpr const char* kKnown =
      "its outputs are not those of a classifier, a YOLO detector that bitflock decodes, or a "
      "dense model";
  if (job.command == "train")
    throw InputError(
        "model '{}' cannot learn from labels: {}; calibrate and qat need none, and train can "
        "follow "
        "a train.teacher",
        job.model, kKnown);
  if (has_labels && job.command == "eval")
    throw InputError(
        "model '{}' cannot be scored by labels: {}; train.teacher=FLOAT.onnx compares it with a "
        "float model",
        job.model, kKnown);
  if (has_labels)
    progress.note(fmt::format(
        "note: the model is compared with its float original and not with the labels, since {}",
        kKnown));
}

bool has_boxes_or_classes(const Listing& listing, const Graph& graph) {
  return classes_of(listing) != nullptr || (has_class_folders(listing) && gives_rows(graph));
}

// Fits the model and its data to each other.
void open_task(Workspace& work, const Listing& listing, const Settings& given, bool new_head,
               bool trains, Fleet& fleet, Progress& progress) {
  if (work.subject.head) {
    open_detection(work, listing, given, trains, fleet, progress);
  } else {
    if (new_head && work.new_weights.empty())
      throw InputError(
          "train.head=new needs a classifier, or a detector whose head can be decoded");
    work.job.settings.fill("train.head", "keep");
    if (work.subject.maps.empty()) {
      open_classes(work, listing, given, trains, progress);
    } else {
      open_dense(work, listing, trains, progress);
    }
  }
  // Training teaches the model the data's order.
  if (work.job.command == "train") work.guesses_class_order = false;
}

ModelFile model_of(const Job& job, bool from_zoo, Inputs& inputs) {
  ModelFile file = from_zoo ? ModelFile{} : inputs.model("model", model_source(job));
  require_trained(file.graph, job);
  return file;
}

}  // namespace

Workspace Workspace::open(Job job, bool trains, Inputs& inputs, Progress& progress,
                          const std::optional<ModelFile>& earlier) {
  Fleet& fleet = inputs.fleet();
  const bool from_zoo = !earlier && builds_model(job);
  const Settings given = job.settings;
  const bool new_head = given.find("train.head") == Settings::Value("new") && !from_zoo;
  if (new_head && job.command != "train") {
    throw InputError(
        "train.head=new works only with 'bitflock train'; run that first, and {} on its model",
        job.command);
  }
  ModelFile file = earlier ? *earlier : model_of(job, from_zoo, inputs);
  if (is_for_codec(job, file.graph))
    return open_codec(std::move(job), std::move(file), trains, inputs, progress);
  // What the model turns out to be may still change which labels are read.
  Sought sought = sought_for(job, file.graph, from_zoo);
  Listing listing = list_job_data(job, sought, inputs);
  const bool has_labels = has_boxes_or_classes(listing, file.graph);
  Workspace work;
  if (from_zoo) file = build_for_data(job, listing, inputs, work.new_weights);
  work.size_bytes = file.size_bytes;
  if (new_head && classes_of(listing) == nullptr && listing.box_error.empty()) {
    const Names classes = labelled_dataset(listing, job, file.graph).classes;
    work.new_weights = replace_head(file.graph, std::ssize(classes), initial_key(job));
    write_classes(file.graph, classes);
  }
  const std::optional<ArraySamples> arrays = arrays_in(listing, file.graph);
  const auto find_targets = [&] {
    if (!sought.maps) listing = list_job_data(job, sought = {.maps = true}, inputs);
    return roles_in(listing);
  };
  const ExporterConfig config = config_for(job, file.graph, from_zoo, fleet);
  work.subject = Subject::open(std::move(file.graph), job.settings, fleet,
                               arrays ? &*arrays : nullptr, find_targets, config);
  take_names(work.subject, config.classes, listing);
  if (from_zoo && !work.subject.basis.exists()) normalize_new_model(work.subject, job.settings);
  Progress silence;  // the first stage has said what there is to say of the data
  settle_job_data(job, sought, inputs, earlier ? silence : progress);
  work.job = std::move(job);
  const Settings& settings = work.job.settings;
  open_task(work, listing, given, new_head, trains, fleet, progress);
  if (!given.has("task") && settings.text("task") == "distill")
    require_use_for_labels(work.job, !earlier && (has_labels || !roles_in(listing).empty()),
                           progress);
  work.task = work.subject.task(settings);
  if (!arrays && !work.subject.basis.exists()) choose_preprocessing(work, trains, fleet);
  if (settings.has("train.teacher")) {
    const std::string path = settings.text("train.teacher");
    work.teacher = work.subject.counterpart(inputs.model("train.teacher", path).graph, path, fleet);
  }
  progress.note(fmt::format(
      "input: {}; {}", listing.arrays ? "arrays, as they are" : work.subject.input_text(settings),
      fleet.describe()));
  return work;
}

Subject open_without_data(const Job& job, Graph graph, Settings& settings, Fleet& fleet,
                          Progress& progress) {
  const ExporterConfig config = config_for(job, graph, false, fleet);
  Subject subject = Subject::open(std::move(graph), settings, fleet, nullptr, {}, config);
  take_names(subject, config.classes, {});
  if (!subject.basis.exists())
    ask_for_preprocessing(subject, settings, "predict has no labels to try it on");
  progress.note("input: " + subject.input_text(settings));
  return subject;
}

void Workspace::require_images_to_score() const {
  if (data.scoring.size() == 0)
    throw InputError("there are no images to score; check eval.images and eval.split");
}

Metrics Workspace::score(const Model& model, const std::optional<Model>& original, Fleet& fleet,
                         Progress& progress) const {
  if (is_codec(model.graph)) return score_codec(model, data.scoring, false, fleet, progress);
  if (!data.scoring.labelled() && !original) {
    progress.note(
        "note: without labels there is no accuracy; train.teacher=FLOAT.onnx compares with a float "
        "model");
  }
  return evaluate({model}, original, *task, slices(data.scoring), fleet, progress).models.front();
}

}  // namespace bitflock
