#include "bitflock/data/preprocess.h"

#include <array>
#include <cmath>

#include "bitflock/base/error.h"

namespace bitflock {
namespace {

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
  if (std::ssize(values) != channels)
    throw InputError("setting {} has {} values, but the model takes {} channel(s)", key,
                     values.size(), channels);
  return values;
}

std::int64_t nearest(double value) { return static_cast<std::int64_t>(std::nearbyint(value)); }

Image resize_and_crop(const Image& image, const Preprocessing& how, Random* random) {
  const Box place = how.place_of(image.size());
  Box kept = {-place.top, -place.left, how.height, how.width};
  if (random != nullptr) {
    kept.top = random->below(place.height - how.height + 1);
    kept.left = random->below(place.width - how.width + 1);
  }
  return resize(image, place.height, place.width, kept);
}

Placed fit(Image image, const Preprocessing& how, Random* random) {
  const bool fits = image.size() == how.size();
  if (!fits && how.resize == "crop") return {resize_and_crop(image, how, random)};
  const Box place = how.place_of(image.size());
  Placed placed{resize(std::move(image), {place.height, place.width}), place.top, place.left};
  if (!fits && how.resize == "letterbox") placed.fill = kLetterboxGray;
  if (random != nullptr) {
    // With nothing to spare around it, a random crop moves the image over its padding.
    const auto shift = [&](std::int64_t most) { return random->below(2 * most + 1) - most; };
    placed.top += shift(how.height / kShiftDivisor);
    placed.left += shift(how.width / kShiftDivisor);
  }
  return placed;
}

template <int Channels>
void normalize(const Placed& placed, const Preprocessing& how, bool flip, std::span<float> input) {
  const Image& image = placed.image;
  std::array<std::array<float, 256>, Channels> values{};
  std::array<std::int64_t, Channels> source{};
  for (int c = 0; c < Channels; ++c) {
    if (image.channels == 3) source[c] = how.channels == "bgr" ? 2 - c : c;
    const auto mean = static_cast<float>(how.mean[c]);
    const auto deviation = static_cast<float>(how.deviation[c]);
    for (int level = 0; level < 256; ++level)
      values[c][level] = (static_cast<float>(level) / 255 - mean) / deviation;
  }
  const std::array<std::uint8_t, 3> outside = {placed.fill, placed.fill, placed.fill};
  const std::int64_t begin = std::clamp<std::int64_t>(placed.left, 0, how.width);
  const std::int64_t end = std::clamp(placed.left + image.width, begin, how.width);
  const std::int64_t step = flip ? -Channels : Channels;
  for (std::int64_t row = 0; row < how.height; ++row) {
    std::int64_t at = (row * how.width + (flip ? how.width - 1 : 0)) * Channels;
    const auto write = [&](const std::uint8_t* pixel, std::int64_t stride, std::int64_t count) {
      for (; count > 0; --count, pixel += stride, at += step) {
#pragma GCC unroll 3
        for (int c = 0; c < Channels; ++c) input[at + c] = values[c][pixel[source[c]]];
      }
    };
    const std::int64_t y = row - placed.top;
    const std::int64_t inside = y >= 0 && y < image.height ? end - begin : 0;
    write(outside.data(), 0, begin);
    if (inside > 0)
      write(&image.pixels[(y * image.width + begin - placed.left) * image.channels], image.channels,
            inside);
    write(outside.data(), 0, how.width - begin - inside);
  }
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

Size Preprocessing::resized() const {
  if (resize == "none") return {};
  const double kept = resize == "crop" ? crop_ratio : 1;
  return {nearest(static_cast<double>(height) / kept), nearest(static_cast<double>(width) / kept)};
}

Box Preprocessing::place_of(Size image) const {
  if (image == size() || resize == "stretch") return size().whole();
  if (resize == "none")
    return {(height - image.height) / 2, (width - image.width) / 2, image.height, image.width};
  if (resize == "crop") {
    // Sizes and offsets are rounded as by torchvision's Resize and CenterCrop.
    Size full = resized();
    if (image.width * full.height >= image.height * full.width) {
      full.width = image.width * full.height / image.height;
    } else {
      full.height = image.height * full.width / image.width;
    }
    return {-nearest(static_cast<double>(full.height - height) / 2),
            -nearest(static_cast<double>(full.width - width) / 2), full.height, full.width};
  }
  const double scale = std::min(static_cast<double>(height) / static_cast<double>(image.height),
                                static_cast<double>(width) / static_cast<double>(image.width));
  const auto scaled = [&](std::int64_t side) {
    return std::max<std::int64_t>(1, nearest(static_cast<double>(side) * scale));
  };
  const Size inner = {scaled(image.height), scaled(image.width)};
  return {(height - inner.height) / 2, (width - inner.width) / 2, inner.height, inner.width};
}

Augmentation Augmentation::of(const Settings& settings) {
  const auto has = [chosen = settings.list<std::string>("data.augment")](const char* name) {
    return std::ranges::count(chosen, name) > 0;
  };
  return {has("crop"),
          has("flip"),
          has("vflip"),
          has("turn"),
          has("color"),
          has("mosaic"),
          has("affine"),
          settings.real("data.scale"),
          settings.real("data.rotation"),
          settings.real("data.shear"),
          settings.has("pose.flip") ? settings.list<std::int64_t>("pose.flip")
                                    : std::vector<std::int64_t>{}};
}

Image crop_in_own_scale(const Image& image, const Preprocessing& how, bool at_random, Key key) {
  Random random(key);
  const auto start = [&](std::int64_t side, std::int64_t wanted) {
    return side > wanted && at_random ? random.below(side - wanted + 1) : (side - wanted) / 2;
  };
  const std::int64_t top = start(image.height, how.height);
  const std::int64_t left = start(image.width, how.width);
  if (image.height >= how.height && image.width >= how.width)
    return cropped(image, {top, left, how.height, how.width});
  Image padded = Image::blank(how.height, how.width, image.channels);
  for (std::int64_t row = 0; row < how.height; ++row) {
    const std::int64_t from = std::clamp<std::int64_t>(top + row, 0, image.height - 1);
    for (std::int64_t column = 0; column < how.width; ++column)
      std::copy_n(image.at(from, std::clamp<std::int64_t>(left + column, 0, image.width - 1)),
                  image.channels, padded.at(row, column));
  }
  return padded;
}

void preprocess(Image image, const Preprocessing& how, const Augmentation& augmentation, Key key,
                std::span<float> input) {
  const std::int64_t channels = how.channel_count();
  if (channels == 1) image = to_gray(std::move(image));
  Random random(key);
  const bool flip = random.below(2) == 1 && augmentation.flip;
  const Placed placed =
      how.resize == "none"
          ? Placed{crop_in_own_scale(image, how, augmentation.crop, key.with(Purpose::subset))}
          : fit(std::move(image), how, augmentation.crop ? &random : nullptr);
  if (channels == 1) {
    normalize<1>(placed, how, flip, input);
  } else {
    normalize<3>(placed, how, flip, input);
  }
}

}  // namespace bitflock
