#include "bitflock/train/batches.h"

#include "bitflock/graph/builder.h"

namespace bitflock {

ClassBalance::ClassBalance(const Samples& samples) : samples_(samples.size()) {
  std::map<std::int64_t, std::vector<std::pair<std::int64_t, Rect>>> found;
  for (std::int64_t index = 0; index < samples.size(); ++index) {
    for (const Object& object : samples.objects(index)) {
      if (!object.crowd && samples.view(index)->core.holds_centre_of(object.box))
        found[object.label].emplace_back(index, object.box);
    }
  }
  for (auto& [label, objects] : found) by_class_.push_back(std::move(objects));
}

Pick ClassBalance::draw(Key key) const {
  constexpr std::int64_t kOneUniformIn = 4;
  Random random(key.with(Purpose::shuffle));
  if (by_class_.empty() || random.below(kOneUniformIn) == 0) return {random.below(samples_), key};
  const auto& objects = by_class_[random.below(std::ssize(by_class_))];
  const auto& [index, box] = objects[random.below(std::ssize(objects))];
  return {index, key, box};
}

Slice TrainingBatches::load(std::int64_t step, std::int64_t slice) const {
  constexpr std::int64_t kCompanions = 3;
  const Key order = key.with(Purpose::shuffle).with(step / steps_per_epoch());
  const std::int64_t first = step % steps_per_epoch() * batch_size;
  const Slicing cut = slicing(step);
  std::vector<Pick> picks;
  for (std::int64_t place = cut.begin(slice); place < cut.end(slice); ++place) {
    const Key own = key.with(Purpose::augment).with(step).with(place);
    picks.push_back(balance ? balance->draw(own)
                            : Pick{permuted(order, samples.size(), first + place), own});
    for (std::int64_t i = 0; i < kCompanions && augmentation.mosaic && step < mosaic_steps; ++i) {
      const Key other = own.with(Purpose::augment).with(i);
      picks.back().companions.push_back(balance ? balance->draw(other)
                                                : Pick{Random(other).below(samples.size()), other});
    }
  }
  Slice loaded = load_slice(samples, picks, how, augmentation);
  loaded.key = key.with(Purpose::compute).with(step).with(cut.begin(slice));
  if (!feeds_keys) return loaded;
  Ints keys;
  for (const Pick& pick : picks)
    keys.push_back(static_cast<std::int64_t>(pick.key.with(Purpose::compute).bits()));
  loaded.inputs.push_back(int_tensor(keys));
  return loaded;
}

}  // namespace bitflock
