#pragma once

// Samples as tensors, a slice at a time.

#include "bitflock/data/samples.h"

namespace bitflock {

/// What one of a slice's inputs shows. An augmented input is an image of its own.
struct Scene {
  View view;
  Framing framing;
  Objects objects;               // those of the whole image, with its first view
  std::vector<at::Tensor> maps;  // for each head, as `MapFiles` loads it, or undefined
};

/// What one thread computes on at a time.
struct Slice {
  std::vector<at::Tensor> inputs;   // the images, or an array for each input; a row for each sample
  at::Tensor labels;                // undefined if there are no classes
  Key key{0};                       // of the random numbers that computing on it needs
  std::vector<at::Tensor> targets;  // what a part of a model, or each dense head, is to give
  std::vector<double> known;        // for each dense head, at how many pixels that is known
  std::vector<Scene> scenes;        // for samples that have been cut, or have maps
  bool has_objects = false;         // whether those are known

  [[nodiscard]] std::int64_t size() const { return inputs.front().size(0); }
  /// An image in tiles counts once.
  [[nodiscard]] std::int64_t images() const;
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

/// One sample to train on, with the key of its augmentation.
struct Pick {
  std::int64_t index;
  Key key;
  std::optional<Rect> focus;     // what a chip of a large image is cut around, else its tile's core
  std::vector<Pick> companions;  // the other three of a mosaic
};

Slice load_slice(const Samples& samples, const std::vector<Pick>& picks, const Preprocessing& how,
                 const Augmentation& augmentation);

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
