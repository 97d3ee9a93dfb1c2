#pragma once

// A convolution and its input's gradient have one form: each result is a sum over taps that lie at
// fixed distances from a start in a padded source. With strides, the gradient's results fall into
// phases that use different taps.

#include <span>
#include <vector>

#include "bitflock/kernels/buffer.h"
#include "bitflock/kernels/conv_shape.h"

namespace bitflock::kernels {

class Gather {
 public:
  /// All distances count pixels.
  struct Tap {
    std::int64_t index;
    std::int64_t offset;
  };
  struct Place {
    std::int32_t source;
    std::int32_t result;
  };
  struct Phase {
    std::vector<Tap> taps;
    std::vector<Place> places;  // image by image
  };

  /// From the input to the output.
  static Gather forward(const ConvShape& shape);
  /// From the output's gradient to the input's.
  static Gather backward(const ConvShape& shape);

  [[nodiscard]] std::int64_t source_pixels() const { return rows_.source * columns_.source; }
  [[nodiscard]] std::int64_t padded_pixels() const { return rows_.padded * columns_.padded; }
  [[nodiscard]] std::int64_t result_pixels() const { return rows_.results * columns_.results; }
  [[nodiscard]] std::vector<Phase> phases(std::int64_t images) const;

  /// Room for so many padded images and a vector beyond them, with `fill` in the padding.
  [[nodiscard]] Buffer<std::byte> padded_room(std::int64_t images, std::int64_t pixel_bytes,
                                              int fill) const;
  /// Where a row of a source image lies in that room, in pixels.
  [[nodiscard]] std::int64_t padded_row(std::int64_t image, std::int64_t row) const {
    return (image * rows_.padded + rows_.before + row) * columns_.padded + columns_.before;
  }
  void pad(const void* source, std::int64_t images, std::int64_t pixel_bytes,
           std::byte* room) const;

  /// Calls use(index, padded image) for each image of the source.
  template <class Stored, class Use>
  void for_each_image(std::span<const Stored> source, std::int64_t channels, int fill,
                      Use use) const {
    const std::int64_t pixel_bytes = channels * std::int64_t{sizeof(Stored)};
    const std::int64_t image_size = source_pixels() * channels;
    const Buffer<std::byte> room = padded_room(1, pixel_bytes, fill);
    for (std::int64_t image = 0; image * image_size < std::ssize(source); ++image) {
      pad(&source[image * image_size], 1, pixel_bytes, room.get());
      use(image, reinterpret_cast<const Stored*>(room.get()));
    }
  }

 private:
  struct Axis {
    struct Part {
      std::int64_t first;  // of its results
      std::vector<Tap> taps;
    };
    std::int64_t source;
    std::int64_t results;
    std::int64_t kernel;
    std::int64_t source_step = 1;
    std::int64_t result_step = 1;
    std::int64_t before = 0;
    std::int64_t padded = 0;
    std::vector<Part> parts;

    static Axis forward(const Sweep& sweep);
    static Axis backward(const Sweep& sweep);
  };

  Gather(Axis rows, Axis columns);
  [[nodiscard]] Phase phase(const Axis::Part& down, const Axis::Part& across,
                            std::int64_t images) const;

  Axis rows_;
  Axis columns_;
};

}  // namespace bitflock::kernels
