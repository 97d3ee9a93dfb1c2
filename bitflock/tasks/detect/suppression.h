#pragma once

// From a model's candidates to one box for each object.

#include "bitflock/data/slices.h"
#include "bitflock/tasks/detect/head.h"

namespace bitflock {

struct Thresholds {
  double confidence;
  double overlap;
  std::int64_t most;
  bool all_classes_of_box = false;
  bool across_classes = false;

  static Thresholds of(const Settings& settings);
  [[nodiscard]] bool are_rivals(const Object& a, const Object& b) const {
    return across_classes || a.label == b.label;
  }
};

/// What was found in one view, in the pixels of its image, the best first.
struct Sighting {
  View view;
  Objects objects;
};

/// One for each of the scenes that gave these outputs.
std::vector<Sighting> sightings_in(const Head& head, const Tensors& outputs,
                                   const std::vector<Scene>& scenes, const Thresholds& thresholds);

/// An image's objects from those of all its views, the best first. A tile answers for the boxes
/// whose centre lies in its core. The parts of an object that no tile sees whole are joined.
Objects merge_sightings(const std::vector<Sighting>& sightings, const Thresholds& thresholds);

/// As numbers, which is how they travel between workers.
void append_sighting(std::vector<double>& numbers, const Sighting& sighting);
/// Takes one from the front.
Sighting take_sighting(std::span<const double>& numbers);

}  // namespace bitflock
