#include "bitflock/data/damaged_images.h"

#include "bitflock/data/boxes/box_listing.h"
#include "bitflock/data/each_image.h"

namespace bitflock {
namespace {

void read_through(const std::string& file) {
  constexpr std::int64_t kPixelsAtOnce = 1 << 26;
  const auto source = image_files(FileList({file}));
  const Size size = source->header(0).size;
  if (size.height * size.width <= kPixelsAtOnce) {
    std::ignore = source->load_reduced(0, {1, 1});
    return;
  }
  const std::int64_t rows = std::max<std::int64_t>(1, kPixelsAtOnce / size.width);
  for (std::int64_t top = 0; top < size.height; top += rows)
    std::ignore = source->load_window(0, {top, 0, std::min(rows, size.height - top), size.width});
}

// Empty if there is none. A failing disk is no InputError, and still ends the run.
std::string damage_of(const SplitListing& split, std::size_t sample) {
  try {
    read_through(split.files[sample]);
    for (const auto& [role, targets] : split.maps) {
      if (!targets[sample].empty()) read_through(targets[sample]);
    }
    return "";
  } catch (const InputError& error) {
    const std::string message = error.what();
    return message.substr(0, message.rfind("; replace or remove it"));
  }
}

template <class List>
auto whole_ones(const List& list, const Names& damage) {
  std::vector<std::remove_cvref_t<decltype(list[0])>> kept;
  for (std::size_t i = 0; i < list.size(); ++i) {
    if (damage[i].empty()) kept.push_back(list[i]);
  }
  return kept;
}

}  // namespace

void leave_out(SplitListing& split, const Names& reasons) {
  split.files = FileList(whole_ones(split.files, reasons));
  split.labels = whole_ones(split.labels, reasons);
  for (auto& [role, targets] : split.maps) targets = FileList(whole_ones(targets, reasons));
  if (!split.boxes) return;
  const auto& [headers, objects] = split.boxes->annotations;
  split.boxes = std::make_shared<BoxLabels>(
      BoxLabels{{whole_ones(headers, reasons), whole_ones(objects, reasons)},
                split.boxes->classes,
                split.boxes->is_for_training});
}

bool skips_damaged(const Settings& settings) { return settings.text("data.on_error") == "skip"; }

Listing without_damaged(Listing listing, Fleet& fleet) {
  fleet.require_same("the data", [&] {
    Facts counts;
    for (const auto& [name, split] : listing.splits)
      counts.add(fmt::format("the number of images ({})", name),
                 std::to_string(split.files.size()));
    return counts;
  });
  for (auto& [name, split] : listing.splits) {
    if (listing.arrays || split.files.empty()) continue;
    const Names damage = make_for_each(
        std::ssize(split.files), "trying the images",
        [&tried = split](std::int64_t sample) { return damage_of(tried, sample); }, fleet,
        fleet.voice());
    std::ranges::remove_copy(damage, std::back_inserter(listing.skipped), "");
    leave_out(split, damage);
    if (split.files.empty())
      throw InputError("no image of '{}' can be read; the first: {}", name, damage.front());
  }
  return listing;
}

void name_skipped(const Listing& listing, Progress& progress) {
  for (const std::string& reason : listing.skipped) progress.note("skipped: " + reason);
  if (!listing.skipped.empty())
    progress.note(fmt::format("warning: {} damaged image(s) are left out", listing.skipped.size()));
}

}  // namespace bitflock
