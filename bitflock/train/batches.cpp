#include "bitflock/train/batches.h"

namespace bitflock {

Slice TrainingBatches::load(std::int64_t step, std::int64_t slice) const {
  const Key order = key.with(Purpose::shuffle).with(step / steps_per_epoch());
  const std::int64_t first = step % steps_per_epoch() * batch_size;
  const Slicing cut = slicing(step);
  std::vector<Pick> picks;
  for (std::int64_t place = cut.begin(slice); place < cut.end(slice); ++place) {
    picks.push_back({permuted(order, samples.size(), first + place),
                     key.with(Purpose::augment).with(step).with(place)});
  }
  Slice loaded = load_slice(samples, picks, how, augmentation);
  loaded.key = key.with(Purpose::compute).with(step).with(cut.begin(slice));
  return loaded;
}

}  // namespace bitflock
