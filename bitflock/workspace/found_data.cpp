#include "bitflock/workspace/data_choice.h"

#include <fmt/ranges.h>

#include "bitflock/data/boxes/box_listing.h"
#include "bitflock/data/class_names.h"
#include "bitflock/data/maps/kind.h"

namespace bitflock {
namespace {

std::string labels_in(const Samples& samples, const SplitListing& split) {
  if (!samples.labelled()) return "without labels";
  if (samples.has_classes()) {
    std::set<std::int64_t> classes;
    for (std::int64_t i = 0; i < samples.size(); ++i) classes.insert(samples.label(i));
    return fmt::format("of {} class(es){}", classes.size(),
                       split.table.empty() ? "" : fmt::format(" by '{}'", split.table));
  }
  if (samples.has_objects()) {
    std::size_t boxes = 0;
    std::size_t bare = 0;
    for (std::int64_t i = 0; i < samples.size(); ++i) {
      boxes += samples.objects(i).size();
      bare += samples.objects(i).empty() ? 1 : 0;
    }
    return fmt::format("with {} box(es){}", boxes,
                       bare == 0 ? "" : fmt::format(", {} with none", bare));
  }
  Names counts;
  for (const auto& [role, targets] : split.maps) {
    std::size_t count = 0;
    for (std::size_t i = 0; i < targets.size(); ++i) count += targets[i].empty() ? 0 : 1;
    if (role != kPreviousFrames) counts.push_back(fmt::format("{} {}", count, role));
  }
  return fmt::format("with {} targets", fmt::join(counts, ", "));
}

}  // namespace

void note_what_was_found(const Dataset& dataset, Progress& progress) {
  const Listing& listing = dataset.listing;
  Names classes = dataset.classes;
  Names parts;
  for (const std::string name : {"all", "train", "val", "test"}) {
    if (!dataset.splits.contains(name)) continue;
    const Samples& samples = dataset.splits.at(name);
    // A lone split of boxes may have turned out to be for training.
    const SplitListing& split = listing.splits.at(listing.splits.contains(name) ? name : "all");
    if (classes.empty() && samples.has_objects() && split.boxes)
      classes = split.boxes->classes.names;
    parts.push_back(fmt::format("{}{} {} {}", name == "all" ? "" : name + ": ", samples.size(),
                                listing.arrays ? "sample(s)" : "image(s)",
                                labels_in(samples, split)));
  }
  if (!classes.empty())
    parts.insert(parts.begin(),
                 fmt::format("{} class(es) ({})", classes.size(), first_names(classes)));
  progress.note(fmt::format("data: {}", fmt::join(parts, "; ")));
  if (!listing.copies.empty()) progress.note("warning: " + listing.copies);
}

}  // namespace bitflock
