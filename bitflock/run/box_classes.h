#pragma once

// Which class of a detector each class of a dataset is.

#include <optional>

#include "bitflock/data/boxes/box_listing.h"
#include "bitflock/data/dataset.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// Those of the training split, else of the first that has labels; null if none has.
const BoxClasses* classes_of(const Listing& listing);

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
