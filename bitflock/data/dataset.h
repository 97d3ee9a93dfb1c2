#pragma once

#include "bitflock/data/listing.h"
#include "bitflock/data/samples.h"

namespace bitflock {

struct Dataset {
  std::map<std::string, Samples> splits;  // named as in Listing
  std::vector<std::string> classes;       // empty without labels
  Listing listing;                        // that it was opened from
};

/// Turns class folders into class numbers. Their order is that of `model_classes`, if it has them
/// all; else that of classes.txt; else alphabetical, as in torchvision. Arrays must fit the
/// `model`'s inputs.
Dataset open_dataset(const Listing& listed, const std::vector<std::string>& model_classes,
                     bool use_labels, const Graph& model = {}, ReadingOptions reading = {});

}  // namespace bitflock
