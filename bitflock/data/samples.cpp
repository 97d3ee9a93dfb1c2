#include "bitflock/data/samples.h"

#include <numeric>

#include "bitflock/data/image_cache.h"
#include "bitflock/data/maps/map_source.h"

namespace bitflock {

Samples::Samples(std::shared_ptr<const ImageSource> source, std::vector<std::int64_t> labels)
    : source_(std::move(source)), indices_(source_->size()), labels_(std::move(labels)) {
  std::iota(indices_.begin(), indices_.end(), 0);
}

Samples::Samples(std::shared_ptr<const ArraySamples> arrays, std::vector<std::int64_t> labels)
    : arrays_(std::move(arrays)), indices_(arrays_->size()), labels_(std::move(labels)) {
  std::iota(indices_.begin(), indices_.end(), 0);
}

Samples Samples::annotated(std::shared_ptr<const ImageSource> source, Annotations annotations) {
  Samples samples(std::move(source), {});
  samples.annotations_ = std::make_shared<const Annotations>(std::move(annotations));
  return samples;
}

Samples Samples::mapped(std::shared_ptr<const ImageSource> source,
                        std::shared_ptr<const MapSource> maps) {
  Samples samples(std::move(source), {});
  samples.maps_ = std::move(maps);
  return samples;
}

bool Samples::labelled() const {
  return has_classes() || has_objects() || (maps_ && size() > 0 && maps_->has_targets());
}

ImageHeader Samples::header(std::int64_t index) const {
  return annotations_ ? annotations_->headers[indices_[index]] : source_->header(indices_[index]);
}

const Objects& Samples::objects(std::int64_t index) const {
  static const Objects unknown;
  return annotations_ ? annotations_->objects[indices_[index]] : unknown;
}

Samples Samples::none() const {
  Samples empty;
  empty.source_ = source_;
  empty.arrays_ = arrays_;
  empty.annotations_ = annotations_;
  empty.maps_ = maps_;
  return empty;
}

void Samples::add(const Samples& from, std::int64_t index, const View* view) {
  indices_.push_back(from.indices_[index]);
  if (from.has_classes()) labels_.push_back(from.labels_[index]);
  if (view != nullptr) views_.push_back(*view);
}

std::pair<Samples, Samples> Samples::draw(std::int64_t count, Key key) const {
  std::vector<bool> drawn(indices_.size());
  for (std::int64_t i = 0; i < std::min(count, size()); ++i) drawn[permuted(key, size(), i)] = true;
  std::pair parts{none(), none()};
  for (std::int64_t i = 0; i < size(); ++i)
    (drawn[i] ? parts.first : parts.second).add(*this, i, view(i));
  return parts;
}

Samples Samples::cut(const Tiling& tiling) const {
  if (!source_ || !views_.empty()) return *this;
  Samples tiles = none();
  for (std::int64_t i = 0; i < size(); ++i) {
    for (const View& view : tiling.views(header(i))) tiles.add(*this, i, &view);
  }
  return tiles;
}

Samples Samples::quickened(const Preprocessing& how, std::int64_t cache_bytes) const {
  if (!source_) return *this;
  const auto load = [source = source_, annotations = annotations_, how](std::int64_t index) {
    if (!annotations) return source->load_reduced(index, how.resized());
    const Box place = how.place_of(annotations->headers[index].size);
    const Size fitted = {place.height, place.width};
    return resize(source->load_reduced(index, fitted), fitted);
  };
  Samples quick = *this;
  quick.source_ = cached(source_, load, cache_bytes);
  return quick;
}

std::pair<Samples, Samples> hold_out(const Samples& samples) {
  constexpr std::int64_t kMost = 5000;
  const std::int64_t count =
      samples.size() < 2 ? 0 : std::clamp<std::int64_t>(samples.size() / 10, 1, kMost);
  return samples.draw(count, Key(0).with(Purpose::holdout));
}

}  // namespace bitflock
