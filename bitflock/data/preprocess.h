#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "bitflock/base/random.h"
#include "bitflock/base/settings.h"
#include "bitflock/data/image.h"

namespace bitflock {

/// How an image becomes a model's input.
struct Preprocessing {
  std::int64_t height;
  std::int64_t width;
  std::string channels = "rgb";
  std::string resize = "crop";
  double crop_ratio = 1;
  std::vector<double> mean;  // one for each channel
  std::vector<double> deviation;
  bool model_takes_nhwc = false;

  /// From the resolved `data.*` settings.
  static Preprocessing of(const Settings& settings);
  [[nodiscard]] std::int64_t channel_count() const { return channels == "gray" ? 1 : 3; }
  /// What a resized image covers, before any crop.
  [[nodiscard]] Size resized() const;
};

struct Augmentation {
  bool crop = false;
  bool flip = false;

  static Augmentation of(const Settings& settings);
};

/// Writes [height, width, channels] values. `key` draws the augmentation.
void preprocess(Image image, const Preprocessing& how, Augmentation augmentation, Key key,
                std::span<float> input);

}  // namespace bitflock
