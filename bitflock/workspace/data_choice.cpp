#include "bitflock/workspace/data_choice.h"

#include "bitflock/data/class_names.h"
#include "bitflock/data/copies.h"
#include "bitflock/data/white_level.h"
#include "bitflock/tasks/table.h"

namespace bitflock {
namespace {

bool scores_training_images(const Settings& settings) {
  return settings.is("eval.split", "holdout") || settings.is("eval.split", "train");
}

// What scores on training images has no use for a folder such as eval/, and does not depend on it.
Sought sought_in(const std::string& path, const Job& job, Sought sought, Inputs& inputs) {
  sought.skips_damaged = skips_damaged(job.settings);
  sought.plain_splits =
      scores_training_images(job.settings) && inputs.listing(path, sought).has_hinted_split;
  return sought;
}

const Listing& listing_of(const std::string& path, const Job& job, const Sought& sought,
                          Inputs& inputs) {
  return inputs.listing(path, sought_in(path, job, sought, inputs));
}

void add_validation_folder(Listing& listing, const Listing& other, const Job& job) {
  if (listing.arrays != other.arrays)
    throw InputError("data.val and --data must both hold images, or both arrays");
  for (const std::string name : {"all", "val", "test", "train"}) {
    if (!other.splits.contains(name)) continue;
    if (name == "train" && !job.is_resumed)
      throw InputError(
          "data.val '{}' has only a training split; give the very folder or list to score on",
          job.settings.text("data.val"));
    listing.splits["val"] = other.splits.at(name);
    break;
  }
  if (listing.classes.empty()) listing.classes = other.classes;
  listing.tables.insert(other.tables.begin(), other.tables.end());
  if (listing.box_error.empty()) listing.box_error = other.box_error;
  if (listing.label_error.empty()) listing.label_error = other.label_error;
}

// They go from the scored side, so that what is learned stays the same.
void leave_out_copies(Listing& listing, const Job& job) {
  const Settings& settings = job.settings;
  auto& splits = listing.splits;
  std::string name = splits.contains("val") ? "val" : "test";
  if (settings.has("eval.split")) name = settings.text("eval.split");
  const char* training = splits.contains("all") ? "all" : "train";
  const std::int64_t wanted = settings.has("eval.images") ? settings.integer("eval.images") : -1;
  if (name == "train" || wanted == 0 || !splits.contains(name) || !splits.contains(training))
    return;
  set_activity("looking for copies of training images");
  SplitListing& scored = splits.at(name);
  const auto copies = find_copies(scored.files, splits.at(training).files);
  const std::int64_t rest = std::ssize(scored.files) - std::ssize(copies);
  // A run that began by scoring them goes on so.
  if (copies.empty() || (job.is_resumed && (rest == 0 || (!listing.arrays && wanted > rest))))
    return;
  // To `eval`, a folder without splits need not be training data.
  if (rest == 0 && job.role.scores && splits.contains("all")) return;
  Names reasons(scored.files.size());
  Names pairs;
  for (const auto& [index, original] : copies) {
    reasons[index] = original;
    pairs.push_back(fmt::format("'{}' is '{}'", scored.files[index], original));
  }
  // Small datasets, as Ultralytics' coco128 is, name one folder for both. That is no split.
  if (rest == 0 && !job.role.scores && !settings.has("data.val") && !settings.has("eval.split")) {
    splits.erase(name);
    leave_out_copies(listing, job);
    listing.copies = fmt::format(
        "all {} {} images are copies of training images, and are not scored: {}{}{}", copies.size(),
        name, first_names(pairs), listing.copies.empty() ? "" : "; ", listing.copies);
    return;
  }
  if (rest == 0)
    throw InputError(
        "all {} {} images are copies of training images ({}); give others with data.val, or "
        "eval.split=holdout to score on a tenth that is not trained on",
        copies.size(), name, pairs[0]);
  listing.copies =
      fmt::format("{} of the {} {} images are copies of training images, and are not scored: {}",
                  copies.size(), scored.files.size(), name, first_names(pairs));
  leave_out(scored, reasons);
}

FileList images_in(const Listing& listing) {
  constexpr std::size_t kEnough = 1000;
  Names files;
  for (const auto& [name, split] : listing.splits) {
    for (std::size_t i = 0; i < split.files.size(); i += 1 + split.files.size() / kEnough)
      files.push_back(split.files[i]);
  }
  return FileList(files);
}

// Training images stand in only where the data has no other, and never unasked for `eval`.
void require_no_split_is_meant(const Dataset& dataset, const Job& job) {
  const Listing& listing = dataset.listing;
  if (job.is_resumed || !job.role.reports_score()) return;
  if (!listing.split_error.empty())
    throw InputError(
        "{}; give the images to score on with data.val=FOLDER, or eval.split=holdout for a tenth "
        "of the training images",
        listing.split_error);
  if (!job.trains && !dataset.splits.contains("all"))
    throw InputError(
        "data folder '{}' has only training images; give others with data.val=FOLDER, "
        "eval.split=holdout for the tenth that a run on it held out, or eval.split=train for all",
        job.data);
}

}  // namespace

Listing list_job_data(const Job& job, const Sought& sought, Inputs& inputs) {
  Listing listing = listing_of(job.data, job, sought, inputs);
  if (job.settings.has("data.val"))
    add_validation_folder(listing, listing_of(job.settings.text("data.val"), job, sought, inputs),
                          job);
  if (job.is_resumed) listing.label_error.clear();
  if (sought.maps && !listing.label_error.empty() &&
      (!job.settings.has("task") || task_of(job.settings).reads_outputs))
    throw InputError("{}; or ignore the targets with task=distill", listing.label_error);
  leave_out_copies(listing, job);
  return listing;
}

void settle_job_data(Job& job, const Sought& sought, Inputs& inputs, Progress& progress) {
  const auto settle = [&](std::string_view role, const std::string& path) {
    inputs.vouch_for(role, path, sought_in(path, job, sought, inputs));
    const Listing& listing = listing_of(path, job, sought, inputs);
    for (const std::string& note : listing.notes) progress.note("note: " + note);
    for (const std::string& warning : listing.warnings) progress.note("warning: " + warning);
    name_skipped(listing, progress);
    if (!listing.arrays && !job.is_resumed)
      settle_white(images_in(listing), job.settings, progress);
  };
  settle("data folder", job.data);
  if (job.settings.has("data.val")) settle("data.val", job.settings.text("data.val"));
}

DataChoice choose_samples(const Dataset& dataset, Job& job, Progress& progress) {
  Settings& settings = job.settings;
  const auto& splits = dataset.splits;
  const bool unsplit = splits.contains("all");
  note_what_was_found(dataset, progress);
  DataChoice choice;
  if (unsplit || splits.contains("train")) choice.training = splits.at(unsplit ? "all" : "train");
  if (job.trains && choice.training.size() == 0)
    throw InputError(
        "data folder '{}' has no training images; add train/, or give a split's own folder as "
        "--data",
        job.data);

  if (splits.contains("val")) settings.fill("eval.split", "val");
  if (splits.contains("test")) settings.fill("eval.split", "test");
  if (!settings.has("eval.split")) require_no_split_is_meant(dataset, job);
  settings.fill("eval.split", unsplit && !job.trains ? "train" : "holdout");
  const std::string split = settings.text("eval.split");
  const bool from_training = scores_training_images(settings);
  if (from_training ? choice.training.size() == 0 : !splits.contains(split))
    throw InputError("eval.split={}, but data folder '{}' has no such images", split, job.data);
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
  const std::string count = std::to_string(choice.scoring.size());
  settings.fill("eval.images", count);
  // When the run is resumed, this tells that it began without the copies.
  if (!dataset.listing.copies.empty() && settings.integer("eval.images") > choice.scoring.size())
    settings.set("eval.images", count);
  choice.scoring =
      choice.scoring.draw(settings.integer("eval.images"), Key(0).with(Purpose::subset)).first;
  return choice;
}

}  // namespace bitflock
