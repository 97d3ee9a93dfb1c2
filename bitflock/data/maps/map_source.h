#pragma once

#include <ATen/core/Tensor.h>

#include "bitflock/data/image_source.h"
#include "bitflock/data/maps/kind.h"
#include "bitflock/data/maps/masks.h"

namespace bitflock {

/// One head's targets for the images of a source.
struct MapFiles {
  MapKind kind;
  FileList files;  // empty, or one for each image; an empty path where it lacks one
  Size grid;       // of the targets in training
  MaskCoding coding;
  double depth_scale = 1;
  std::string channels;  // of an image, as data.channels
  ReadingOptions reading;

  [[nodiscard]] bool has(std::int64_t index) const {
    return !files.empty() && !files[index].empty();
  }
  [[nodiscard]] std::int64_t channel_count() const {
    return kind == MapKind::image && channels != "gray" ? 3 : 1;
  }
  /// [channels, height, width] in float32, and negative where nothing is known. It must have the
  /// proportions of its `image`. One of kind image is resized, if `wanted` is given.
  [[nodiscard]] at::Tensor load(std::int64_t index, Size image,
                                std::optional<Size> wanted = {}) const;
  /// Of the known values, in some of the files.
  [[nodiscard]] double mean_depth() const;
  /// Likewise: how many pixels each class has.
  [[nodiscard]] std::vector<double> class_counts(std::int64_t classes) const;
};

struct MapSource {
  std::vector<MapFiles> heads;
  std::shared_ptr<const ImageSource> previous;  // frames, for a model that takes two

  [[nodiscard]] bool has_targets() const {
    return std::ranges::any_of(heads, [](const MapFiles& head) { return !head.files.empty(); });
  }
};

}  // namespace bitflock
