#pragma once

// Which labels belong to which image.

#include "bitflock/data/boxes/folder.h"

namespace bitflock {

/// Points into the label set that it was made of.
struct Matches {
  /// By image, then by the split that a file of many images is named for, which may be empty.
  std::map<std::size_t, std::map<std::string, const ImageLabels*>> labels;
  std::vector<const ImageLabels*> without_image;
  std::vector<const ImageLabels*> outdone;    // their image has nearer labels
  std::map<std::size_t, std::string> doubts;  // by image: an error, if that is used

  /// Null if the image has none.
  [[nodiscard]] const ImageLabels* of(std::size_t image, const std::string& split) const;
};

Matches match_images(const LabelSet& set, const BoxFolder& folder);

/// Throws if labels without an image seem to be meant for images without labels.
void require_no_misnamed(const LabelSet& set, const Matches& matches, const BoxFolder& folder);

}  // namespace bitflock
