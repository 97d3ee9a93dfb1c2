#pragma once

#include "bitflock/base/random.h"
#include "bitflock/base/settings.h"
#include "bitflock/data/image.h"

namespace bitflock {

inline constexpr std::uint8_t kLetterboxGray = 114;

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
  std::int64_t frames = 1;  // in one input, each with these channels

  /// From the resolved `data.*` settings.
  static Preprocessing of(const Settings& settings);
  [[nodiscard]] std::int64_t channel_count() const { return channels == "gray" ? 1 : 3; }
  /// What a resized image covers, before any crop.
  [[nodiscard]] Size resized() const;
  [[nodiscard]] Size size() const { return {height, width}; }
  /// Where an image of this size lies in the input. One that is cropped reaches beyond it.
  [[nodiscard]] Box place_of(Size image) const;
};

struct Augmentation {
  bool crop = false;
  bool flip = false;
  bool vflip = false;
  bool turn = false;
  bool color = false;
  bool mosaic = false;
  bool affine = false;
  double scale = 0;  // these three belong to `affine`
  double rotation = 0;
  double shear = 0;
  std::vector<std::int64_t> flipped_keypoints;  // which each one is in a mirror; else itself

  static Augmentation of(const Settings& settings);
  /// Whether `preprocess` does all of it. The rest takes a collage.
  [[nodiscard]] bool is_simple() const { return !(vflip || turn || color || mosaic || affine); }
};

/// Of the input's size. Where the image is too small, its edges go on.
Image crop_in_own_scale(const Image& image, const Preprocessing& how, bool at_random, Key key);

/// Writes [height, width, channels] values. `key` draws the augmentation.
void preprocess(Image image, const Preprocessing& how, const Augmentation& augmentation, Key key,
                std::span<float> input);

}  // namespace bitflock
