#include "bitflock/data/fingerprint.h"

#include <fmt/ranges.h>

#include <numeric>

#include "bitflock/base/digest.h"
#include "bitflock/data/boxes/box_listing.h"
#include "bitflock/data/maps/map_listing.h"

namespace bitflock {
namespace {

std::string described(std::uint64_t size, const std::string& content) {
  return fmt::format("{} bytes{}{}", size, content.empty() ? "" : ", digest ", content);
}

// A detection dataset may reach outside its folder, so its files are named within their split.
std::string name_in_split(const std::string& split, const FileList& files, std::size_t index) {
  const std::string first = files[0];
  const std::string last = files[files.size() - 1];
  const std::size_t shared = std::ranges::mismatch(first, last).in1 - first.begin();
  return fmt::format("'{}' ({})", files[index].substr(first.rfind('/', shared) + 1), split);
}

std::string described(const Objects& objects) {
  std::string text;
  for (const Object& object : objects) {
    const Rect& box = object.box;
    text += fmt::format("{} {} {} {} {} {}\n", object.label, box.left, box.top, box.right,
                        box.bottom, object.crowd);
    for (const Polygon& part : object.outline) {
      for (const auto [x, y] : part) text += fmt::format("{} {} ", x, y);
    }
    for (const auto& [at, score] : object.keypoints)
      text += fmt::format("{} {} {} ", at.x, at.y, score);
  }
  return fmt::format(", {} box(es), digest {}", objects.size(), digest(text));
}

std::vector<std::uint64_t> sizes_of_files(const Listing& listing) {
  std::vector<std::uint64_t> sizes;
  for (const auto& [name, split] : listing.splits) {
    for (std::size_t i = 0; i < split.files.size(); ++i)
      sizes.push_back(size_of_file(split.files[i], "image"));
  }
  return sizes;
}

void add_targets(const std::string& name, const SplitListing& split, std::size_t image, bool read,
                 Facts& facts) {
  for (const auto& [role, targets] : split.maps) {
    const std::string file = targets[image];
    if (file.empty()) continue;
    facts.add(fmt::format("the {} target of {}", role, name_in_split(name, split.files, image)),
              described(size_of_file(file, "image"), read ? digest_of_file(file, "image") : ""));
  }
}

void add_list(Facts& facts, const std::string& name, const auto& items) {
  facts.add(name, fmt::format("{} entries, digest {}", items.size(),
                              digest(fmt::format("{}", fmt::join(items, "\n")))));
}

void add_tables(const Listing& listing, Facts& facts) {
  for (const auto& [role, table] : listing.tables) {
    add_list(facts, fmt::format("the list of {} classes", role), table.names);
    add_list(facts, fmt::format("the list of {} colours", role), table.colours);
  }
}

}  // namespace

Facts fingerprint(const Listing& listing, const fs::path& root, ReadingBudget budget) {
  // Listed paths all start with the root as it was given.
  const auto name_of = [skipped = (root / "").native().size()](std::string_view file) {
    return fmt::format("'{}'", file.size() > skipped ? file.substr(skipped) : "the file");
  };
  const std::vector<std::uint64_t> sizes = sizes_of_files(listing);
  const std::uint64_t total = std::reduce(sizes.begin(), sizes.end());
  const std::uint64_t stride = 1 + std::max(total / budget.bytes, sizes.size() / budget.files);

  const bool named_from_root =
      !is_list_file(root) && std::ranges::all_of(listing.splits, [](const auto& split) {
        return split.second.maps.empty();
      });
  Facts facts;
  std::size_t index = 0;
  for (const auto& [name, split] : listing.splits) {
    for (std::size_t i = 0; i < split.files.size(); ++i, ++index) {
      const std::string file = split.files[i];
      add_targets(name, split, i, index % stride == 0, facts);
      facts.add(
          split.boxes || !named_from_root ? name_in_split(name, split.files, i) : name_of(file),
          described(sizes[index], index % stride == 0 ? digest_of_file(file, "image") : "") +
              (split.boxes ? described(split.boxes->annotations.objects[i]) : ""));
    }
  }
  for (const auto& [name, split] : listing.splits) {
    if (split.boxes) {
      add_list(facts, fmt::format("the list of classes ({})", name), split.boxes->classes.names);
      continue;
    }
    if (split.idx_file.empty()) {
      add_list(facts, fmt::format("the list of class folders ({})", name), split.folders);
      if (!split.table.empty()) add_list(facts, fmt::format("the labels ({})", name), split.labels);
      continue;
    }
    facts.add(name_of(split.idx_file), described(size_of_file(split.idx_file, "IDX file"),
                                                 digest_of_file(split.idx_file, "IDX file")));
    add_list(facts, "the label file of " + name_of(split.idx_file), split.labels);
  }
  add_tables(listing, facts);
  if (!listing.classes.empty()) add_list(facts, "'classes.txt'", listing.classes);
  return facts;
}

}  // namespace bitflock
