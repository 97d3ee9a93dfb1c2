#include "bitflock/data/class_names.h"
#include "bitflock/tasks/classify/classify.h"

namespace bitflock {
namespace {

bool has_names(const Names& classes) { return classes != numbered_names(std::ssize(classes)); }

// ImageNet's folders are called as n01440764, and models list those classes in the same order.
bool is_wordnet_id(const std::string& name) {
  return name.size() == 9 && name[0] == 'n' &&
         name.find_first_not_of("0123456789", 1) == std::string::npos;
}

void require_no_unread_classes(const SourceModel& source, const Dataset& dataset) {
  for (const auto& [name, split] : dataset.listing.splits) {
    if (dataset.splits.at(name).has_classes() || split.inner_folders.size() < 2) continue;
    Names folders;
    for (const fs::path folder : split.inner_folders) folders.push_back(folder.filename());
    const Names& known = source.classes.empty() ? dataset.classes : source.classes;
    if (std::ssize(folders) != source.class_count &&
        std::ranges::count(places_among(known, folders), -1) > 0)
      continue;
    throw InputError(
        "the folders in '{}' ({}) look like the model's classes, but class folders must lie "
        "directly in --data or in a split, and hold most of its images; give that folder or move "
        "them, or ignore them with task=distill",
        fs::path(split.inner_folders[0]).parent_path().string(), first_names(folders));
  }
}

}  // namespace

void fit_classes(SourceModel& source, const Dataset& dataset, const Job& job) {
  if (!job.is_resumed) require_no_unread_classes(source, dataset);
  const Names& classes = dataset.classes;
  if (classes.empty() || classes == source.classes) return;
  // Labels that are numbers need not reach the last class.
  const Listing& listing = dataset.listing;
  const auto has_folders = [](const auto& split) { return !split.second.folders.empty(); };
  const bool only_numbers =
      listing.classes.empty() && std::ranges::none_of(listing.splits, has_folders);
  if (listing.arrays && only_numbers && std::ssize(classes) < source.class_count) return;
  const bool trains = job.role.teaches;
  const char* other_way = trains ? "or give it a new last layer with train.head=new"
                                 : "or ignore the labels with task=distill";
  const bool fits = std::ssize(classes) == source.class_count;
  if (has_names(source.classes) && !job.is_resumed && has_names(classes) &&
      !(fits && std::ranges::all_of(classes, is_wordnet_id))) {
    const Ints places = places_among(source.classes, classes);
    throw InputError(
        "the data in '{}' has the class '{}', which is not among the model's {} ({}); rename it, "
        "{}",
        job.data, classes[std::ranges::find(places, -1) - places.begin()], source.classes.size(),
        first_names(source.classes), other_way);
  }
  if (!fits)
    throw InputError(
        "the data in '{}' has {} classes, but the model scores {}; list the model's classes in "
        "classes.txt, {}",
        job.data, classes.size(), source.class_count.value_or(0), other_way);
  const bool is_other_set = has_names(classes) && !is_wordnet_id(classes[0]);
  if (!has_names(source.classes) || is_other_set) {
    source.classes = classes;
  } else if (trains && !has_names(classes) && !job.is_resumed) {
    throw InputError(
        "the class folders in '{}' are numbers, but the model's classes have names ({}); rename "
        "them, {}",
        job.data, first_names(source.classes), other_way);
  }
}

}  // namespace bitflock
