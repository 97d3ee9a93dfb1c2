#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "bitflock/data/array_samples.h"
#include "bitflock/data/file_list.h"
#include "bitflock/data/preprocess.h"

namespace bitflock {

/// Images that are read when they are needed. Threads may load at once.
class ImageSource {
 public:
  virtual ~ImageSource() = default;
  [[nodiscard]] virtual std::int64_t size() const = 0;
  [[nodiscard]] virtual Image load(std::int64_t index) const = 0;
  /// May give a smaller image, down to `least`, where that is quicker.
  [[nodiscard]] virtual Image load_reduced(std::int64_t index, Size /*least*/) const {
    return load(index);
  }
};

std::shared_ptr<const ImageSource> image_files(FileList paths);

/// Images or arrays in a fixed order, with or without labels.
class Samples {
 public:
  Samples() = default;
  /// All of the source. `labels` is empty, or holds one class for each image.
  Samples(std::shared_ptr<const ImageSource> source, std::vector<std::int64_t> labels);
  Samples(std::shared_ptr<const ArraySamples> arrays, std::vector<std::int64_t> labels);

  [[nodiscard]] std::int64_t size() const { return std::ssize(indices_); }
  [[nodiscard]] bool labelled() const { return !labels_.empty(); }
  [[nodiscard]] Image image(std::int64_t index) const { return source_->load(indices_[index]); }
  /// Null for images.
  [[nodiscard]] const ArraySamples* arrays() const { return arrays_.get(); }
  [[nodiscard]] std::int64_t place_in_source(std::int64_t index) const { return indices_[index]; }
  [[nodiscard]] std::int64_t label(std::int64_t index) const { return labels_[index]; }

  /// `count` samples drawn by the key (all, if there are fewer), and the rest. Both keep their
  /// order.
  [[nodiscard]] std::pair<Samples, Samples> draw(std::int64_t count, Key key) const;
  /// The same samples, quicker to load for training: see `reduced_and_cached`.
  [[nodiscard]] Samples quickened(const Preprocessing& how, std::int64_t cache_bytes) const;

 private:
  std::shared_ptr<const ImageSource> source_;
  std::shared_ptr<const ArraySamples> arrays_;
  std::vector<std::int64_t> indices_;
  std::vector<std::int64_t> labels_;
};

/// A tenth of the samples, and the rest. No seed takes part, so every command holds out the same.
std::pair<Samples, Samples> hold_out(const Samples& samples);

/// What one lane computes on at a time.
struct Slice {
  std::vector<at::Tensor> inputs;   // the images, or an array for each input; a row for each sample
  at::Tensor labels;                // undefined if there are none
  Key key{0};                       // of the random numbers that computing on it needs
  std::vector<at::Tensor> targets;  // what a part of a model is to give for these inputs

  [[nodiscard]] std::int64_t size() const { return inputs.front().size(0); }
  [[nodiscard]] Slice to(at::Device device) const;
};

/// How `images` in a row are cut into slices. A remainder of one image joins the slice before it,
/// since batch normalization needs more than one.
struct Slicing {
  std::int64_t images;
  std::int64_t slice_size;

  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] std::int64_t begin(std::int64_t slice) const { return slice * slice_size; }
  [[nodiscard]] std::int64_t end(std::int64_t slice) const {
    return slice + 1 == count() ? images : begin(slice + 1);
  }
};

/// One sample of a slice, with the key of its augmentation.
struct Pick {
  std::int64_t index;
  Key key;
};

Slice load_slice(const Samples& samples, const std::vector<Pick>& picks, const Preprocessing& how,
                 Augmentation augmentation);

/// Samples as a model is shown them outside training: in order and without augmentation.
struct PlainSlices {
  Samples samples;
  Preprocessing how;
  std::int64_t slice_size;

  [[nodiscard]] std::int64_t count() const { return Slicing{samples.size(), slice_size}.count(); }
  [[nodiscard]] Slice load(std::int64_t slice) const;
};

/// An input of `count` images, as the model takes it, with all values zero.
at::Tensor blank_input(const Preprocessing& how, std::int64_t count);

}  // namespace bitflock
