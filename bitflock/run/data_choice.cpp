#include "bitflock/run/data_choice.h"
#include "bitflock/run/damaged_images.h"

namespace bitflock {
namespace {

void add_validation_folder(Listing& listing, const Listing& other) {
  if (listing.arrays != other.arrays)
    throw InputError("data.val and --data must both hold images, or both arrays");
  for (const char* name : {"all", "val", "test", "train"}) {
    if (!other.splits.contains(name)) continue;
    listing.splits["val"] = other.splits.at(name);
    break;
  }
  if (listing.classes.empty()) listing.classes = other.classes;
  listing.tables.insert(other.tables.begin(), other.tables.end());
  if (listing.box_error.empty()) listing.box_error = other.box_error;
}

}  // namespace

Listing list_job_data(const Job& job, Sought sought, Inputs& inputs) {
  sought.skips_damaged = skips_damaged(job.settings);
  Listing listing = inputs.listing(job.data, sought);
  if (job.settings.has("data.val"))
    add_validation_folder(listing, inputs.listing(job.settings.text("data.val"), sought));
  return listing;
}

void settle_job_data(const Job& job, Sought sought, Inputs& inputs, Progress& progress) {
  sought.skips_damaged = skips_damaged(job.settings);
  const auto settle = [&](std::string_view role, const std::string& path) {
    inputs.vouch_for(role, path, sought);
    const Listing& listing = inputs.listing(path, sought);
    for (const std::string& note : listing.notes) progress.note("note: " + note);
    for (const std::string& warning : listing.warnings) progress.note("warning: " + warning);
    name_skipped(listing, progress);
  };
  settle("data folder", job.data);
  if (job.settings.has("data.val")) settle("data.val", job.settings.text("data.val"));
}

Dataset dataset_for(Subject& subject, const Listing& listing, const Job& job, Progress& progress) {
  Dataset dataset = open_dataset(listing, subject.classes, job.settings.text("task") == "classify",
                                 subject.model.graph, ReadingOptions::of(job.settings));
  if (dataset.classes.empty()) return dataset;
  // Labels that are numbers need not reach the last class.
  const auto has_folders = [](const auto& split) { return !split.second.folders.empty(); };
  if (listing.arrays && listing.classes.empty() &&
      std::ranges::none_of(listing.splits, has_folders) &&
      std::ssize(dataset.classes) < subject.class_count) {
    return dataset;
  }
  if (std::ssize(dataset.classes) != subject.class_count) {
    throw InputError(
        "the data in '{}' has {} classes, but the model scores {}; list the model's classes in "
        "classes.txt, {}",
        job.data, dataset.classes.size(), subject.class_count.value_or(0),
        job.command == "train" ? "or give it a new last layer with train.head=new"
                               : "or ignore the labels with task=distill");
  }
  if (!subject.classes.empty() && subject.classes != dataset.classes) {
    progress.note(
        "warning: the data's class names or their order differ from the model's; going by the "
        "data's");
  }
  subject.classes = dataset.classes;
  return dataset;
}

DataChoice choose_samples(const Dataset& dataset, Job& job, bool trains, Progress& progress) {
  Settings& settings = job.settings;
  const auto& splits = dataset.splits;
  const bool unsplit = splits.contains("all");
  DataChoice choice;
  if (unsplit || splits.contains("train")) choice.training = splits.at(unsplit ? "all" : "train");
  if (trains && choice.training.size() == 0) {
    throw InputError(
        "data folder '{}' has no training images; add train/, or give a split's own folder as "
        "--data",
        job.data);
  }

  if (splits.contains("val")) settings.fill("eval.split", "val");
  if (splits.contains("test")) settings.fill("eval.split", "test");
  settings.fill("eval.split", unsplit && !trains ? "train" : "holdout");
  const std::string split = settings.text("eval.split");
  const bool from_training = split == "holdout" || split == "train";
  if (from_training ? choice.training.size() == 0 : !splits.contains(split)) {
    throw InputError("eval.split={}, but data folder '{}' has no such images", split, job.data);
  }
  choice.scoring = from_training ? choice.training : splits.at(split);
  if (split == "holdout") {
    const std::int64_t all = choice.training.size();
    std::tie(choice.scoring, choice.training) = hold_out(Samples(choice.training));
    progress.note(fmt::format(
        "note: with no validation split, {} of the {} training images are held out for scoring",
        choice.scoring.size(), all));
  }

  if (choice.training.labelled() && choice.scoring.size() > 0 && !choice.scoring.labelled()) {
    progress.note(
        fmt::format("note: the {} images {}; eval.split=holdout would measure accuracy", split,
                    !choice.training.has_classes() ? "have no labels" : "lie in no class folders"));
  }
  settings.fill("eval.images", std::to_string(choice.scoring.size()));
  choice.scoring =
      choice.scoring.draw(settings.integer("eval.images"), Key(0).with(Purpose::subset)).first;
  return choice;
}

}  // namespace bitflock
