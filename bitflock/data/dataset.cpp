#include "bitflock/data/dataset.h"

#include <numeric>

#include "bitflock/base/text.h"
#include "bitflock/data/class_folders.h"
#include "bitflock/data/class_names.h"
#include "bitflock/data/idx.h"

namespace bitflock {
namespace {

using ClassNames = std::vector<std::string>;

// The data's classes, and the numbers that they get.
struct Classes {
  ClassNames own;
  ClassNames names;  // those, or the model's
  Ints numbers;      // of each of `own` in `names`
};

bool is_complete(const Ints& places) { return std::ranges::count(places, -1) == 0; }

// A lone folder such as val/images is no class, unless there is one of that name.
void drop_plain_folders(Listing& listing, ClassNames known) {
  known.insert(known.end(), listing.classes.begin(), listing.classes.end());
  for (const auto& [name, split] : listing.splits) {
    if (split.folders.size() > 1)
      known.insert(known.end(), split.folders.begin(), split.folders.end());
  }
  const ClassNames plain = {"images",  "img",       "imgs",       "data",
                            "unknown", "unlabeled", "unlabelled", "all"};
  for (auto& [name, split] : listing.splits) {
    if (split.folders.size() != 1 || is_complete(places_among(known, split.folders))) continue;
    if (split_meant(split.folders[0]).empty() && !is_complete(places_among(plain, split.folders)))
      continue;
    split.folders.clear();
    split.labels.clear();
  }
}

// One split's `Red` is another's `red`, but a split may have both, as those of letters do.
ClassNames folder_names(const Listing& listing) {
  ClassNames known;
  for (const char* name : {"train", "all", "val", "test"}) {
    if (!listing.splits.contains(name)) continue;
    const ClassNames& folders = listing.splits.at(name).folders;
    const Ints places = places_among(known, folders);
    for (std::size_t i = 0; i < folders.size(); ++i) {
      if (places[i] < 0) known.push_back(composed(folders[i]));
    }
  }
  std::ranges::sort(known);
  known.erase(std::ranges::unique(known).begin(), known.end());
  return known;
}

ClassNames own_classes(const Listing& listing, const ClassNames& model) {
  if (!listing.classes.empty()) return listing.classes;
  ClassNames folders = folder_names(listing);
  std::int64_t numbered = 0;
  for (const auto& [name, split] : listing.splits) {
    if (split.folders.empty() && !split.labels.empty())
      numbered = std::max(numbered, std::ranges::max(split.labels) + 1);
  }
  if (folders.empty()) {
    const bool fits = numbered == std::ssize(model) || (listing.arrays && !model.empty());
    return numbered > 0 && fits ? model : numbered_names(numbered);
  }
  if (is_complete(places_among(model, folders))) return folders;
  // Folders that only number the model's classes go by their numbers, and not by their bytes.
  if (ClassNames numbers = numbered_names(std::ssize(model));
      folders.size() == model.size() && is_complete(places_among(numbers, folders)))
    return numbers;
  // One folder, such as photos/, is no set of classes.
  if (folders.size() == 1) folders.clear();
  return folders;
}

Classes choose_classes(const Listing& listing, const ClassNames& known) {
  const ClassNames names = own_classes(listing, known);
  for (const std::string& name : names) {
    if (as_utf8(name) != name)
      throw InputError(
          "the name of class '{}' is not UTF-8; rename its folder, or save its table "
          "as UTF-8",
          as_utf8(name));
  }
  Classes classes{names, known, places_among(known, names)};
  if (!names.empty() && names != known && is_complete(classes.numbers)) return classes;
  classes.names = names;
  std::iota(classes.numbers.begin(), classes.numbers.end(), 0);
  return classes;
}

Ints class_numbers(const SplitListing& split, const Classes& classes) {
  if (classes.own.empty()) return {};
  const Ints places = places_among(classes.own, split.folders);
  Ints labels;
  for (const std::int64_t label : split.labels) {
    if (split.folders.empty() && label >= std::ssize(classes.own))
      throw InputError("'{}' has label {}, but there are only {} classes",
                       split.table.empty() ? split.idx_file : split.table, label,
                       classes.own.size());
    if (!split.folders.empty() && places[label] < 0)
      throw InputError("{} '{}' (with '{}') is not in classes.txt; add it there or remove it",
                       split.table.empty() ? "class folder" : "label",
                       as_utf8(split.folders[label]), split.files[labels.size()]);
    labels.push_back(classes.numbers[split.folders.empty() ? label : places[label]]);
  }
  return labels;
}

// Else the labels of the others would be lost.
void require_labels_in_all_or_none(const FileList& files, const Graph& model) {
  std::map<bool, std::string> examples;
  for (std::size_t i = 0; i < files.size() && examples.size() < 2; ++i) {
    const std::vector<StoredArray> arrays = StoredArray::all_in(files[i]);
    examples.emplace(labels_among(arrays, model) != nullptr, files[i]);
  }
  if (examples.size() == 2)
    throw InputError(
        "'{}' has labels, but '{}' has none; add them, or ignore all with task=distill",
        examples[true], examples[false]);
}

// A file may hold many samples. Their labels are its folder's, else its own.
Dataset open_arrays(Listing listing, const ClassNames& model_classes, bool use_labels,
                    const Graph& model) {
  std::map<std::string, std::shared_ptr<const ArraySamples>> sources;
  for (auto& [name, split] : listing.splits) {
    const auto& source = sources[name] = std::make_shared<ArraySamples>(split.files, model);
    if (!source->labels().empty()) {
      split = {.idx_file = split.files[0], .labels = source->labels()};
    } else if (use_labels && split.folders.size() < 2) {
      require_labels_in_all_or_none(split.files, model);
    }
  }
  const Classes classes = use_labels ? choose_classes(listing, model_classes) : Classes{};
  Dataset dataset{.listing = listing};
  for (const auto& [name, split] : listing.splits) {
    Ints labels = class_numbers(split, classes);
    if (!labels.empty() && !split.folders.empty()) labels = sources[name]->for_each_sample(labels);
    if (!labels.empty()) dataset.classes = classes.names;
    dataset.splits[name] = Samples(sources[name], labels);
  }
  return dataset;
}

}  // namespace

Dataset open_dataset(const Listing& listed, const ClassNames& model_classes, bool use_labels,
                     const Graph& model, ReadingOptions reading) {
  Dataset dataset{.listing = listed};
  Listing& listing = dataset.listing;
  if (use_labels && !listing.label_error.empty())
    throw InputError("{}; or ignore the labels with task=distill", listing.label_error);
  drop_plain_folders(listing, model_classes);
  if (listing.arrays) return open_arrays(listing, model_classes, use_labels, model);
  const Classes classes = use_labels ? choose_classes(listing, model_classes) : Classes{};
  for (const auto& [name, split] : listing.splits) {
    const auto source =
        split.idx_file.empty() ? image_files(split.files, reading) : idx_images(split.idx_file);
    const Ints labels = class_numbers(split, classes);
    if (!labels.empty() && std::ssize(labels) != source->size())
      throw InputError("'{}' holds {} images, but its label file {} labels", split.idx_file,
                       source->size(), labels.size());
    if (!labels.empty()) dataset.classes = classes.names;
    dataset.splits[name] = Samples(source, labels);
  }
  return dataset;
}

}  // namespace bitflock
