#pragma once

#include "bitflock/data/boxes/labels.h"
#include "bitflock/data/listing.h"
#include "bitflock/data/samples.h"

namespace bitflock {

/// Of one split. All boxes lie within their upright images.
struct BoxLabels {
  Annotations annotations;
  BoxClasses classes;
  /// Of a lone split: it is for training, and the dataset's other splits have no labels.
  bool is_for_training = false;
};

/// The detection dataset in a folder, or around a data.yaml or a JSON file. It has no splits if
/// there are no labels of boxes. Throws if those are malformed or in doubt. If it `skips_damaged`
/// images, they are listed without boxes, for the caller to leave out.
Listing list_boxes(const fs::path& root, bool skips_damaged = false, Shapes shapes = Shapes::none);

}  // namespace bitflock
