#include "bitflock/data/slices.h"

#include <ATen/ops/zeros.h>

#include "bitflock/data/collage.h"
#include "bitflock/data/maps/map_slices.h"
#include "bitflock/device/gpu.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

Framing framing_of(Box window, const Preprocessing& how) {
  return {Rect::of(window), Rect::of(how.place_of({window.height, window.width}))};
}

Box chip_of(const View& view, const Pick& pick) {
  constexpr double kFocusPlay = 0.7;  // of the chip's side
  const Rect window = Rect::of(view.window);
  const Rect centres = pick.focus
                           ? Rect::around(pick.focus->x(), pick.focus->y(),
                                          kFocusPlay * window.width(), kFocusPlay * window.height())
                           : view.core;
  Random random(pick.key.with(Purpose::subset));
  const double x = centres.left + random.uniform() * centres.width();
  return view.window_around(x, centres.top + random.uniform() * centres.height());
}

Piece piece_of(const Samples& samples, const Pick& pick, const Preprocessing& how) {
  const View* view = samples.view(pick.index);
  const bool is_chip = view != nullptr && !view->is_whole();
  Box window = is_chip ? chip_of(*view, pick) : Box{};
  Image image = is_chip ? samples.window(pick.index, window) : samples.image(pick.index);
  if (!is_chip) window = (view != nullptr ? view->image : image.size()).whole();
  const Box place = how.place_of({window.height, window.width});
  Piece piece{resize(std::move(image), {place.height, place.width})};
  const Framing framing{Rect::of(window), Rect::of(piece.image.size())};
  for (Object object : samples.objects(pick.index)) {
    if (object.box.within(framing.in_image).empty()) continue;
    framing.move_to_input(object);
    piece.objects.push_back(object);
  }
  return piece;
}

// `fill(sample, input, slice)` writes the values of one image.
template <class Fill>
Slice assemble(const Samples& samples, const Ints& indices, const Preprocessing& how, Fill fill) {
  Slice slice{.has_objects = samples.has_objects()};
  Ints labels;
  Ints places;
  for (const std::int64_t index : indices) {
    if (samples.has_classes()) labels.push_back(samples.label(index));
    places.push_back(samples.place_in_source(index));
  }
  if (samples.has_classes()) slice.labels = int_tensor(labels);
  if (samples.arrays() != nullptr) {
    slice.inputs = samples.arrays()->load(places);
    return slice;
  }
  auto* pixels =
      slice.inputs.emplace_back(blank_input(how, std::ssize(indices))).template data_ptr<float>();
  const std::size_t image_size = how.height * how.width * how.channel_count() * how.frames;
  for (std::size_t i = 0; i < indices.size(); ++i)
    fill(i, std::span(pixels + i * image_size, image_size), slice);
  return slice;
}

}  // namespace

std::int64_t Slice::images() const {
  return size() -
         std::ranges::count_if(scenes, [](const Scene& scene) { return !scene.view.is_first(); });
}

Slice Slice::to(at::Device device) const {
  Slice moved = *this;
  if (device.is_cpu()) return moved;
  if (labels.defined()) moved.labels = this_gpu()->prefetch(labels);
  for (auto* tensors : {&moved.inputs, &moved.targets}) {
    for (at::Tensor& tensor : *tensors) tensor = this_gpu()->prefetch(tensor);
  }
  return moved;
}

std::int64_t Slicing::count() const {
  const bool lone_remainder = images > slice_size && images % slice_size == 1;
  return (images + slice_size - 1) / slice_size - (lone_remainder ? 1 : 0);
}

at::Tensor blank_input(const Preprocessing& how, std::int64_t count) {
  const at::Tensor pixels =
      at::zeros({count, how.height, how.width, how.channel_count() * how.frames}, at::kFloat);
  return how.model_takes_nhwc ? pixels : pixels.permute({0, 3, 1, 2});
}

Slice load_slice(const Samples& samples, const std::vector<Pick>& picks, const Preprocessing& how,
                 const Augmentation& augmentation) {
  Ints indices;
  for (const Pick& pick : picks) indices.push_back(pick.index);
  return assemble(samples, indices, how, [&](std::size_t i, std::span<float> input, Slice& slice) {
    const Pick& pick = picks[i];
    if (samples.maps() != nullptr) {
      add_moved_maps(samples, pick, how, augmentation, static_cast<std::int64_t>(i), input, slice);
      return;
    }
    if (samples.view(pick.index) == nullptr && augmentation.is_simple()) {
      preprocess(samples.image(pick.index), how, augmentation, pick.key, input);
      return;
    }
    std::vector<Piece> pieces;
    pieces.push_back(how.resize == "none" ? Piece{crop_in_own_scale(samples.image(pick.index), how,
                                                                    augmentation.crop,
                                                                    pick.key.with(Purpose::subset))}
                                          : piece_of(samples, pick, how));
    for (const Pick& companion : pick.companions)
      pieces.push_back(piece_of(samples, companion, how));
    Piece made = collage(std::move(pieces), how.size(), augmentation, pick.key);
    preprocess(std::move(made.image), how, {}, pick.key, input);
    slice.scenes.push_back(
        {View::whole(how.size()), framing_of(how.size().whole(), how), std::move(made.objects)});
  });
}

Slice PlainSlices::load(std::int64_t slice) const {
  const Slicing slicing{samples.size(), slice_size};
  Ints indices;
  for (std::int64_t index = slicing.begin(slice); index < slicing.end(slice); ++index)
    indices.push_back(index);
  return assemble(samples, indices, how, [&](std::size_t i, std::span<float> input, Slice& made) {
    const std::int64_t index = indices[i];
    if (samples.maps() != nullptr) {
      add_plain_maps(samples, index, how, input, made);
      return;
    }
    const View* view = samples.view(index);
    const bool is_tile = view != nullptr && !view->is_whole();
    preprocess(is_tile ? samples.window(index, view->window) : samples.image(index), how, {},
               Key(0), input);
    if (view == nullptr) return;
    made.scenes.push_back({*view, framing_of(view->window, how),
                           view->is_first() ? samples.objects(index) : Objects{}});
  });
}

}  // namespace bitflock
