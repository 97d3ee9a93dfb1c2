#pragma once

// From the boxes as their files give them to boxes within the upright images.

#include "bitflock/data/boxes/labels.h"
#include "bitflock/data/header.h"

namespace bitflock {

struct LabelledImage {
  const ImageLabels* labels;
  ImageHeader header;
  std::string split;
};

struct FittedBoxes {
  std::vector<Objects> objects;  // for each image
  std::vector<std::string> notes;
  std::string warning;  // may be empty
};

/// Throws if the boxes cannot be what their format says, or if their scale is in doubt.
FittedBoxes fit_boxes(const std::vector<LabelledImage>& images);

}  // namespace bitflock
