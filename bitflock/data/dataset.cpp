#include "bitflock/data/dataset.h"

#include <algorithm>
#include <set>

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/data/idx.h"

namespace bitflock {
namespace {

using ClassNames = std::vector<std::string>;

ClassNames choose_classes(const Listing& listing, const ClassNames& model_classes) {
  if (!listing.classes.empty()) return listing.classes;
  std::set<std::string> folders;
  std::int64_t numbered = 0;
  for (const auto& [name, split] : listing.splits) {
    for (const std::string& folder : split.folders) folders.insert(composed(folder));
    if (split.folders.empty() && !split.labels.empty())
      numbered = std::max(numbered, std::ranges::max(split.labels) + 1);
  }
  if (folders.empty()) {
    if (numbered == 0) return {};
    if (numbered == std::ssize(model_classes) || (listing.arrays && !model_classes.empty()))
      return model_classes;
    ClassNames numbers;
    for (std::int64_t label = 0; label < numbered; ++label)
      numbers.push_back(std::to_string(label));
    return numbers;
  }
  if (std::ranges::includes(std::set<std::string>(model_classes.begin(), model_classes.end()),
                            folders)) {
    return model_classes;
  }
  // One folder, such as images/, is no set of classes.
  return folders.size() == 1 ? ClassNames{} : ClassNames(folders.begin(), folders.end());
}

std::vector<std::int64_t> class_numbers(const SplitListing& split, const ClassNames& classes) {
  std::map<std::string, std::int64_t> numbers;
  for (const std::string& name : classes) numbers.emplace(name, std::ssize(numbers));
  std::vector<std::int64_t> labels;
  for (const std::int64_t label : split.labels) {
    if (split.folders.empty()) {
      if (label >= std::ssize(classes)) {
        throw InputError("'{}' has label {}, but there are only {} classes", split.idx_file, label,
                         classes.size());
      }
      labels.push_back(label);
      continue;
    }
    const auto found = numbers.find(composed(split.folders[label]));
    if (found == numbers.end()) {
      throw InputError(
          "class folder '{}' (with '{}') is not in classes.txt; add it there or remove it",
          split.folders[label], split.files[labels.size()]);
    }
    labels.push_back(found->second);
  }
  return labels;
}

// A file may hold many samples. Their labels are its folder's, else its own.
Dataset open_arrays(Listing listing, const ClassNames& model_classes, bool use_labels,
                    const Graph& model) {
  std::map<std::string, std::shared_ptr<const ArraySamples>> sources;
  for (auto& [name, split] : listing.splits) {
    const auto& source = sources[name] = std::make_shared<ArraySamples>(split.files, model);
    if (source->labels().empty()) continue;
    split = {.idx_file = split.files[0], .labels = source->labels()};
  }
  const ClassNames classes = use_labels ? choose_classes(listing, model_classes) : ClassNames{};
  Dataset dataset;
  for (const auto& [name, split] : listing.splits) {
    const ArraySamples& source = *sources[name];
    std::vector<std::int64_t> labels = classes.empty() ? Ints{} : class_numbers(split, classes);
    if (!labels.empty() && !split.folders.empty()) labels = source.for_each_sample(labels);
    if (!labels.empty()) dataset.classes = classes;
    dataset.splits[name] = Samples(sources[name], labels);
  }
  return dataset;
}

}  // namespace

Dataset open_dataset(const Listing& listing, const ClassNames& model_classes, bool use_labels,
                     const Graph& model, ReadingOptions reading) {
  if (listing.arrays) return open_arrays(listing, model_classes, use_labels, model);
  const ClassNames classes = use_labels ? choose_classes(listing, model_classes) : ClassNames{};
  Dataset dataset;
  for (const auto& [name, split] : listing.splits) {
    const auto source =
        split.idx_file.empty() ? image_files(split.files, reading) : idx_images(split.idx_file);
    const auto labels =
        classes.empty() ? std::vector<std::int64_t>{} : class_numbers(split, classes);
    if (!labels.empty() && std::ssize(labels) != source->size()) {
      throw InputError("'{}' holds {} images, but its label file {} labels", split.idx_file,
                       source->size(), labels.size());
    }
    if (!labels.empty()) dataset.classes = classes;
    dataset.splits[name] = Samples(source, labels);
  }
  return dataset;
}

}  // namespace bitflock
