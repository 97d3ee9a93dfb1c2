#include "bitflock/workspace/workspace.h"

#include "bitflock/base/text.h"
#include "bitflock/tasks/metadata.h"
#include "bitflock/tasks/table.h"
#include "bitflock/workspace/label_trial.h"
#include "bitflock/workspace/open_model.h"

namespace bitflock {
namespace {

bool builds_model(const Job& job) {
  if (!job.role.teaches || !job.model.starts_with(kZooPrefix)) return false;
  // An architecture that does not depend on the data is read whole from its weights.
  return Architecture::named(job.model.substr(kZooPrefix.size())).build != nullptr ||
         !job.settings.has("zoo.weights");
}

std::optional<SourceModel> open_by_its_task(Job& job, const Graph& graph, Fleet& fleet) {
  for (const TaskRow& task : all_tasks()) {
    if (task.open == nullptr) continue;
    if (std::optional<SourceModel> source = task.open(job, graph, fleet)) return source;
  }
  return std::nullopt;
}

Sought sought_for(Job job, const Graph& graph, bool from_zoo) {
  if (from_zoo) {
    job.settings.set("task", Architecture::named(job.model.substr(kZooPrefix.size())).task);
  } else {
    fill_from_metadata(job.settings, graph);
  }
  for (const TaskRow& task : all_tasks()) {
    if (task.seeks == nullptr) continue;
    if (const auto sought = task.seeks(graph, job, job.settings.is("task", task.name)))
      return *sought;
  }
  return {.boxes = true};
}

std::optional<ArraySamples> arrays_in(const Listing& listing, const Graph& model) {
  if (!listing.arrays) return std::nullopt;
  Names files;
  for (const auto& [name, split] : listing.splits) {
    for (std::size_t i = 0; i < split.files.size(); ++i) files.push_back(split.files[i]);
  }
  return ArraySamples(FileList(files), model);
}

// Only the data's pixels are as a built-in model's weights had them. Its size and classes are new.
ExporterConfig config_for(const Job& job, const Graph& graph, bool from_zoo, Fleet& fleet) {
  if (graph.metadata.contains(kFormatKey)) return {};
  ExporterConfig config = exporter_config(job, fleet);
  if (!from_zoo) return config;
  for (const char* key : {"data.size", "data.resize", "data.crop_ratio"})
    config.settings.erase(key);
  config.classes.clear();
  return config;
}

// It learns whatever it is given.
void normalize_new_model(SourceModel& source, Settings& settings) {
  Normalization own =
      Normalization::named(source.handler->defaults().normalization, source.how.channels);
  if (settings.has("data.mean")) own.mean = source.how.mean;
  if (settings.has("data.std")) own.deviation = source.how.deviation;
  source.adopt(own, {Basis::Kind::own_file, "as a built-in model learns it"}, settings);
}

// A config's names are often not those of the folders, as with ImageNet's "tench" and n01440764.
void take_names(SourceModel& source, const Names& names, const Listing& listing) {
  if (!source.classes.empty() || std::ssize(names) != source.class_count) return;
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
    source.classes = names;
}

// For a model whose outputs turned out to be of no task that we know.
void require_use_for_labels(const Job& job, bool has_labels, Progress& progress) {
  if (job.settings.has("train.teacher")) return;
  constexpr const char* kKnown =
      "its outputs are not those of a classifier, a detector that bitflock decodes, or a "
      "dense model";
  if (job.role.teaches)
    throw InputError(
        "model '{}' cannot learn from labels: {}; calibrate and qat need none, and train can "
        "follow "
        "a train.teacher",
        job.model, kKnown);
  if (has_labels && job.role.scores)
    throw InputError(
        "model '{}' cannot be scored by labels: {}; train.teacher=FLOAT.onnx compares it with a "
        "float model",
        job.model, kKnown);
  if (has_labels)
    progress.note(fmt::format(
        "note: the model is compared with its float original and not with the labels, since {}",
        kKnown));
}

// Class folders could be labels only for a model that gives rows.
bool has_labels_for(const Graph& graph, const Listing& listing) {
  const auto gives_rows = [](const Port& port) { return port.shape && port.shape->size() <= 2; };
  return box_classes_in(listing) != nullptr || !roles_in(listing).empty() ||
         (has_class_folders(listing) && std::ranges::any_of(graph.outputs, gives_rows));
}

// What the model turns out to be may still change which labels are sought, and so the listing.
SourceModel open_for_data(Job& job, Graph& graph, bool from_zoo, Sought& sought, Listing& listing,
                          Inputs& inputs) {
  Names new_weights;
  if (from_zoo) graph = build_for_data(job, listing, inputs, new_weights);
  for (const TaskRow& task : all_tasks()) {
    if (!from_zoo && job.settings.is("train.head", "new") && task.replace_head != nullptr)
      new_weights = task.replace_head(graph, listing, job);
  }
  const std::optional<ArraySamples> arrays = arrays_in(listing, graph);
  const auto list_again = [&](bool with_maps) -> const Listing& {
    if (with_maps && !sought.maps) listing = list_job_data(job, sought = {.maps = true}, inputs);
    return listing;
  };
  const ExporterConfig config = config_for(job, graph, from_zoo, inputs.fleet());
  SourceModel source = open_model(graph, job.settings, inputs.fleet(), config,
                                  arrays ? &*arrays : nullptr, list_again, job.role);
  source.new_weights = new_weights;
  take_names(source, config.classes, listing);
  if (from_zoo && !source.basis.exists()) normalize_new_model(source, job.settings);
  if (arrays) source.caption = "input: arrays, as they are";
  return source;
}

}  // namespace

Workspace Workspace::open(Job request, Inputs& inputs, Progress& progress,
                          const std::optional<ModelFile>& earlier) {
  Fleet& fleet = inputs.fleet();
  Workspace work{std::move(request)};
  Job& job = work.job;
  SourceModel& source = work.source;

  // 1. The user's settings, and the defaults that are fixed.
  const Settings given = job.settings;
  const bool from_zoo = !earlier && builds_model(job);
  const bool new_head = given.is("train.head", "new") && !from_zoo;
  if (new_head && !job.role.teaches)
    throw InputError(
        "train.head=new works only with 'bitflock train'; run that first, and {} on its model",
        job.command);
  ModelFile file = earlier.value_or(ModelFile{});
  if (!earlier && !from_zoo) {
    file = inputs.model("model", model_source(job));
    require_trained(file.graph, job);
  }

  // 2. The model: its files, its task and its graph.
  const std::optional<SourceModel> own = open_by_its_task(job, file.graph, fleet);
  Sought sought = own ? Sought{} : sought_for(job, file.graph, from_zoo);
  Listing listing = list_job_data(job, sought, inputs);
  const bool had_labels = has_labels_for(file.graph, listing);
  source = own ? *own : open_for_data(job, file.graph, from_zoo, sought, listing, inputs);
  work.size_bytes =
      from_zoo ? std::ssize(serialize_onnx(own ? own->model.graph : file.graph)) : file.size_bytes;

  // 3. The data: its images, its labels and its splits.
  Progress silence;  // the first stage has said what there is to say of the data
  settle_job_data(job, sought, inputs, earlier ? silence : progress);
  const Matching matching{job, source, listing, given, fleet, progress};
  const Dataset dataset = source.handler->match_data(matching);
  if (new_head && source.new_weights.empty())
    throw InputError("train.head=new needs a classifier, or a detector whose head can be decoded");
  job.settings.fill("train.head", "keep");
  if (job.role.teaches) source.guesses_class_order = false;  // it learns the data's
  work.data = choose_samples(dataset, job, progress);
  source.handler->fit_to(work.data.training, matching);
  if (!given.has("task") && !task_of(job.settings).reads_outputs)
    require_use_for_labels(job, !earlier && (had_labels || !roles_in(listing).empty()), progress);
  work.task = source.handler->task(source, job.settings);

  // 4. A trial on the labels, for a normalization that nothing else has shown.
  if (!listing.arrays && !source.basis.exists()) choose_preprocessing(work, fleet);

  if (job.settings.has("train.teacher")) {
    const std::string path = job.settings.text("train.teacher");
    work.teacher = source.counterpart(inputs.model("train.teacher", path).graph, path, fleet);
  }
  progress.note(fmt::format("{}; {}", source.input_text(job.settings), fleet.describe()));
  return work;
}

SourceModel open_without_data(Job& job, const Graph& graph, Fleet& fleet, Progress& progress) {
  std::optional<SourceModel> source = open_by_its_task(job, graph, fleet);
  if (!source) {
    const ExporterConfig config = config_for(job, graph, false, fleet);
    source = open_model(graph, job.settings, fleet, config);
    take_names(*source, config.classes, {});
  }
  if (!source->basis.exists())
    ask_for_preprocessing(*source, job.settings, "predict has no labels to try it on");
  progress.note(source->input_text(job.settings));
  return *source;
}

void Workspace::require_images_to_score() const {
  if (data.scoring.size() == 0)
    throw InputError("there are no images to score; check eval.images and eval.split");
}

PlainSlices Workspace::drawn_slices(std::int64_t count) const {
  const Samples views = slices(data.training.size() > 0 ? data.training : data.scoring).samples;
  return slices(views.draw(count, Key(job.settings.integer("seed")).with(Purpose::subset)).first);
}

}  // namespace bitflock
