#pragma once

#include "bitflock/data/array_samples.h"
#include "bitflock/data/image_source.h"
#include "bitflock/data/preprocess.h"
#include "bitflock/data/tiles.h"

namespace bitflock {

struct MapSource;

/// For each image of a source.
struct Annotations {
  std::vector<ImageHeader> headers;
  std::vector<Objects> objects;
};

/// Images, tiles of them or arrays in a fixed order, with or without labels.
class Samples {
 public:
  Samples() = default;
  /// All of the source. `labels` is empty, or holds one class for each image.
  Samples(std::shared_ptr<const ImageSource> source, std::vector<std::int64_t> labels);
  Samples(std::shared_ptr<const ArraySamples> arrays, std::vector<std::int64_t> labels);
  static Samples annotated(std::shared_ptr<const ImageSource> source, Annotations annotations);
  static Samples mapped(std::shared_ptr<const ImageSource> source,
                        std::shared_ptr<const MapSource> maps);

  [[nodiscard]] std::int64_t size() const { return std::ssize(indices_); }
  [[nodiscard]] bool has_classes() const { return !labels_.empty(); }
  [[nodiscard]] bool has_objects() const { return annotations_ && size() > 0; }
  [[nodiscard]] bool labelled() const;
  /// Null unless the task is dense.
  [[nodiscard]] const MapSource* maps() const { return maps_.get(); }
  /// Null for images.
  [[nodiscard]] const ArraySamples* arrays() const { return arrays_.get(); }
  [[nodiscard]] std::int64_t place_in_source(std::int64_t index) const { return indices_[index]; }
  [[nodiscard]] std::int64_t label(std::int64_t index) const { return labels_[index]; }

  // These go by the whole image, also for a tile.
  [[nodiscard]] Image image(std::int64_t index) const { return source_->load(indices_[index]); }
  [[nodiscard]] Image window(std::int64_t index, Box box) const {
    return source_->load_window(indices_[index], box);
  }
  [[nodiscard]] ImageHeader header(std::int64_t index) const;
  [[nodiscard]] const Objects& objects(std::int64_t index) const;
  /// Null unless the samples have been cut.
  [[nodiscard]] const View* view(std::int64_t index) const {
    return views_.empty() ? nullptr : &views_[index];
  }

  /// `count` samples drawn by the key (all, if there are fewer), and the rest. Both keep their
  /// order.
  [[nodiscard]] std::pair<Samples, Samples> draw(std::int64_t count, Key key) const;
  /// A sample for each view of each image. What has been cut stays as it is.
  [[nodiscard]] Samples cut(const Tiling& tiling) const;
  /// The same samples, quicker to load for training: no larger than need be, and `cached`.
  [[nodiscard]] Samples quickened(const Preprocessing& how, std::int64_t cache_bytes) const;

 private:
  [[nodiscard]] Samples none() const;
  void add(const Samples& from, std::int64_t index, const View* view);

  std::shared_ptr<const ImageSource> source_;
  std::shared_ptr<const ArraySamples> arrays_;
  std::shared_ptr<const Annotations> annotations_;
  std::shared_ptr<const MapSource> maps_;
  std::vector<std::int64_t> indices_;
  std::vector<std::int64_t> labels_;
  std::vector<View> views_;
};

/// A tenth of the samples, and the rest. No seed takes part, so every command holds out the same.
std::pair<Samples, Samples> hold_out(const Samples& samples);

}  // namespace bitflock
