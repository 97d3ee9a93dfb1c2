#pragma once

// Which class of a detector each class of a dataset is.

#include "bitflock/data/boxes/labels.h"
#include "bitflock/data/dataset.h"

namespace bitflock {

struct ClassMatch {
  Ints labels;               // the model's, for each class of the data
  bool is_doubtful = false;  // both have names, and those differ
};

/// By names in any case, else by places if the counts allow.
std::optional<ClassMatch> match_classes(const BoxClasses& data, const BoxClasses& model);

/// For each class of the data, that of the model with its name, or -1.
Ints classes_by_name(const BoxClasses& data, const BoxClasses& model);

/// The listing's splits, labelled with the model's classes. Throws if some do not match, or only by
/// their order although both have names.
Dataset open_boxes(const Listing& listing, const BoxClasses& model, ReadingOptions reading);

/// The numbers that COCO gives its 80 classes, for a model that seems to have those; else 0, 1, ...
Ints usual_class_ids(const Names& names, std::int64_t classes);

}  // namespace bitflock
