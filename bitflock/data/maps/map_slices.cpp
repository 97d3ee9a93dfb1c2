#include "bitflock/data/maps/map_slices.h"

#include <ATen/ops/full.h>

#include "bitflock/data/collage.h"
#include "bitflock/data/maps/map_source.h"

namespace bitflock {
namespace {

// A pixel has the image's channels, and then those of the frame before it.
void write_frames(std::vector<Image> frames, const Preprocessing& how, std::span<float> input) {
  if (frames.size() == 1) {
    preprocess(std::move(frames[0]), how, {}, Key(0), input);
    return;
  }
  const std::size_t channels = how.channel_count();
  std::vector<float> one(input.size() / frames.size());
  for (std::size_t frame = 0; frame < frames.size(); ++frame) {
    preprocess(std::move(frames[frame]), how, {}, Key(0), one);
    for (std::size_t at = 0; at < one.size(); at += channels)
      std::copy_n(&one[at], channels, &input[at * frames.size() + frame * channels]);
  }
}

std::vector<Image> frames_of(const Samples& samples, std::int64_t index) {
  std::vector<Image> frames;
  frames.push_back(samples.image(index));
  if (const auto& previous = samples.maps()->previous)
    frames.push_back(resize(previous->load(samples.place_in_source(index)), frames[0].size()));
  return frames;
}

Affine scaling(Size from, Size to) {
  return {.xx = static_cast<double>(to.width) / static_cast<double>(from.width),
          .yy = static_cast<double>(to.height) / static_cast<double>(from.height)};
}

// Each pixel takes the value under its centre, so none is made up. Returns how many are known.
double sample_nearest(const at::Tensor& map, const Affine& to_map, const at::Tensor& target) {
  const auto from = map.accessor<float, 3>();
  auto to = target.accessor<float, 3>();
  const Rect inside = Rect::of(Size{from.size(1), from.size(2)});
  double known = 0;
  for (std::int64_t row = 0; row < to.size(1); ++row) {
    for (std::int64_t column = 0; column < to.size(2); ++column) {
      const auto [x, y] = to_map(static_cast<double>(column) + 0.5, static_cast<double>(row) + 0.5);
      if (x < 0 || y < 0 || x >= inside.right || y >= inside.bottom) continue;
      for (std::int64_t c = 0; c < to.size(0); ++c)
        to[c][row][column] = from[c][static_cast<std::int64_t>(y)][static_cast<std::int64_t>(x)];
      known += to[0][row][column] >= 0 ? 1 : 0;
    }
  }
  return known;
}

}  // namespace

void add_moved_maps(const Samples& samples, const Pick& pick, const Preprocessing& how,
                    const Augmentation& augmentation, std::int64_t row, std::span<float> input,
                    Slice& slice) {
  std::vector<Image> frames = frames_of(samples, pick.index);
  const Size image = frames[0].size();
  const Box place = how.place_of(image);
  const Size fitted = {place.height, place.width};
  Affine to_fitted;
  for (Image& frame : frames) {
    Piece made = collage({{resize(std::move(frame), fitted)}}, how.size(), augmentation, pick.key);
    frame = std::move(made.image);
    to_fitted = made.to_first_piece;
  }
  write_frames(std::move(frames), how, input);

  const std::vector<MapFiles>& heads = samples.maps()->heads;
  slice.known.resize(heads.size());
  for (std::size_t i = 0; i < heads.size(); ++i) {
    const MapFiles& head = heads[i];
    if (row == 0) {
      slice.targets.push_back(at::full(
          {slice.size(), head.channel_count(), head.grid.height, head.grid.width}, -1, at::kFloat));
    }
    const std::int64_t index = samples.place_in_source(pick.index);
    if (!head.has(index)) continue;
    const at::Tensor map =
        head.load(index, image,
                  Size{std::max<std::int64_t>(1, fitted.height * head.grid.height / how.height),
                       std::max<std::int64_t>(1, fitted.width * head.grid.width / how.width)});
    const Affine to_map = scaling(head.grid, how.size())
                              .then(to_fitted)
                              .then(scaling(fitted, {map.size(1), map.size(2)}));
    slice.known[i] += sample_nearest(map, to_map, slice.targets[i][row]);
  }
}

void add_plain_maps(const Samples& samples, std::int64_t index, const Preprocessing& how,
                    std::span<float> input, Slice& slice) {
  std::vector<Image> frames = frames_of(samples, index);
  const Size image = frames[0].size();
  write_frames(std::move(frames), how, input);
  Scene& scene = slice.scenes.emplace_back(View::whole(image),
                                           Framing{Rect::of(image), Rect::of(how.place_of(image))});
  const std::int64_t place = samples.place_in_source(index);
  for (const MapFiles& head : samples.maps()->heads)
    scene.maps.push_back(head.has(place) ? head.load(place, image) : at::Tensor());
}

}  // namespace bitflock
