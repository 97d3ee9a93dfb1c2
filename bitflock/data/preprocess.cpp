#include "bitflock/data/preprocess.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

constexpr std::uint8_t kLetterboxGray = 114;
constexpr std::int64_t kShiftDivisor = 8;  // 4 pixels at 32, as CIFAR models are trained

// An image, and where its corner lies in the input.
struct Placed {
  Image image;
  std::int64_t top = 0;
  std::int64_t left = 0;
  std::uint8_t fill = 0;
};

std::vector<double> per_channel(const Settings& settings, std::string_view key,
                                std::int64_t channels) {
  std::vector<double> values = settings.list<double>(key);
  if (values.size() == 1) values.resize(channels, double{values[0]});
  if (std::ssize(values) != channels) {
    throw InputError("setting {} has {} values, but the model takes {} channel(s)", key,
                     values.size(), channels);
  }
  return values;
}

std::int64_t nearest(double value) { return static_cast<std::int64_t>(std::nearbyint(value)); }

// Sizes and offsets are rounded as by torchvision's Resize and CenterCrop.
Image resize_and_crop(const Image& image, const Preprocessing& how, Random* random) {
  std::int64_t height = nearest(static_cast<double>(how.height) / how.crop_ratio);
  std::int64_t width = nearest(static_cast<double>(how.width) / how.crop_ratio);
  if (image.width * height >= image.height * width) {
    width = image.width * height / image.height;
  } else {
    height = image.height * width / image.width;
  }
  const auto offset = [&](std::int64_t slack) {
    return random != nullptr ? random->below(slack + 1) : nearest(static_cast<double>(slack) / 2);
  };
  return resize(image, height, width,
                {offset(height - how.height), offset(width - how.width), how.height, how.width});
}

Placed letterbox(const Image& image, const Preprocessing& how) {
  const double scale = std::min(static_cast<double>(how.height) / static_cast<double>(image.height),
                                static_cast<double>(how.width) / static_cast<double>(image.width));
  const std::int64_t height =
      std::max<std::int64_t>(1, nearest(static_cast<double>(image.height) * scale));
  const std::int64_t width =
      std::max<std::int64_t>(1, nearest(static_cast<double>(image.width) * scale));
  return {resize(image, height, width, {0, 0, height, width}), (how.height - height) / 2,
          (how.width - width) / 2, kLetterboxGray};
}

Placed fit(Image image, const Preprocessing& how, Random* random) {
  Placed placed;
  if (image.height == how.height && image.width == how.width) {
    placed = {std::move(image)};
  } else if (how.resize == "crop") {
    return {resize_and_crop(image, how, random)};
  } else if (how.resize == "stretch") {
    placed = {resize(image, how.height, how.width, {0, 0, how.height, how.width})};
  } else {
    placed = letterbox(image, how);
  }
  if (random != nullptr) {
    // With nothing to spare around it, a random crop moves the image over its padding.
    const auto shift = [&](std::int64_t most) { return random->below(2 * most + 1) - most; };
    placed.top += shift(how.height / kShiftDivisor);
    placed.left += shift(how.width / kShiftDivisor);
  }
  return placed;
}

}  // namespace

Preprocessing Preprocessing::of(const Settings& settings) {
  const auto size = settings.list<std::int64_t>("data.size");
  if (size.size() > 2)
    throw InputError("setting data.size must be [height,width], not {}",
                     settings.spelled("data.size"));
  Preprocessing how{size.front(), size.back(), settings.text("data.channels"),
                    settings.text("data.resize"), settings.real("data.crop_ratio")};
  how.mean = per_channel(settings, "data.mean", how.channel_count());
  how.deviation = per_channel(settings, "data.std", how.channel_count());
  return how;
}

Augmentation Augmentation::of(const Settings& settings) {
  const auto chosen = settings.list<std::string>("data.augment");
  return {std::ranges::count(chosen, "crop") > 0, std::ranges::count(chosen, "flip") > 0};
}

void preprocess(Image image, const Preprocessing& how, Augmentation augmentation, Key key,
                std::span<float> input) {
  const std::int64_t channels = how.channel_count();
  if (channels == 1) image = to_gray(std::move(image));
  Random random(key);
  const bool flip = random.below(2) == 1 && augmentation.flip;
  const Placed placed = fit(std::move(image), how, augmentation.crop ? &random : nullptr);
  const Image& fitted = placed.image;

  std::array<std::array<float, 256>, 3> normalized{};
  std::array<std::int64_t, 3> source_channel{};
  for (std::int64_t c = 0; c < channels; ++c) {
    if (fitted.channels == 3) source_channel[c] = how.channels == "bgr" ? 2 - c : c;
    for (std::size_t level = 0; level < normalized[c].size(); ++level) {
      normalized[c][level] = (static_cast<float>(level) / 255 - static_cast<float>(how.mean[c])) /
                             static_cast<float>(how.deviation[c]);
    }
  }
  const std::array<std::uint8_t, 3> outside = {placed.fill, placed.fill, placed.fill};
  auto written = input.begin();
  for (std::int64_t y = -placed.top; y < how.height - placed.top; ++y) {
    for (std::int64_t column = 0; column < how.width; ++column) {
      const std::int64_t x = (flip ? how.width - 1 - column : column) - placed.left;
      const bool inside = y >= 0 && y < fitted.height && x >= 0 && x < fitted.width;
      const std::uint8_t* pixel =
          inside ? &fitted.pixels[(y * fitted.width + x) * fitted.channels] : outside.data();
      for (std::int64_t c = 0; c < channels; ++c)
        *written++ = normalized[c][pixel[source_channel[c]]];
    }
  }
}

}  // namespace bitflock
