#pragma once

#include "bitflock/data/slices.h"

namespace bitflock {

/// Draws objects so that each class comes up equally often.
class ClassBalance {
 public:
  /// The samples must have been cut.
  explicit ClassBalance(const Samples& samples);
  /// Some draws are of any sample instead, so that background is seen too.
  [[nodiscard]] Pick draw(Key key) const;

 private:
  std::int64_t samples_;
  std::vector<std::vector<std::pair<std::int64_t, Rect>>>
      by_class_;  // samples and boxes; none is empty
};

/// Which images each step trains on. Everything follows from the step's number.
struct TrainingBatches {
  Samples samples;
  Preprocessing how;
  Augmentation augmentation;
  Key key;
  std::int64_t batch_size;
  std::int64_t slice_size;
  std::shared_ptr<const ClassBalance> balance;  // else an epoch takes each sample once
  std::int64_t mosaic_steps = INT64_MAX;        // after which images are shown singly
  bool feeds_keys = false;  // a last input holds a key for each sample's random numbers

  [[nodiscard]] std::int64_t steps_per_epoch() const {
    return (samples.size() + batch_size - 1) / batch_size;
  }
  /// The images of all steps before this one. An epoch's last batch may be short.
  [[nodiscard]] std::int64_t images_before(std::int64_t step) const {
    return step / steps_per_epoch() * samples.size() + step % steps_per_epoch() * batch_size;
  }
  [[nodiscard]] Slicing slicing(std::int64_t step) const {
    return {images_before(step + 1) - images_before(step), slice_size};
  }
  [[nodiscard]] Slice load(std::int64_t step, std::int64_t slice) const;
};

}  // namespace bitflock
