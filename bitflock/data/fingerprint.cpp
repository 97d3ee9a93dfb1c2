#include "bitflock/data/fingerprint.h"

#include <fmt/ranges.h>

#include "bitflock/base/digest.h"
#include "bitflock/data/boxes/box_listing.h"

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
  for (const auto& [box, label, score, crowd] : objects)
    text +=
        fmt::format("{} {} {} {} {} {}\n", label, box.left, box.top, box.right, box.bottom, crowd);
  return fmt::format(", {} box(es), digest {}", objects.size(), digest(text));
}

}  // namespace

Facts fingerprint(const Listing& listing, const fs::path& root, ReadingBudget budget) {
  // Listed paths all start with the root as it was given.
  const auto name_of = [skipped = (root / "").native().size()](std::string_view file) {
    return fmt::format("'{}'", file.size() > skipped ? file.substr(skipped) : "the file");
  };
  std::vector<std::uint64_t> sizes;
  std::uint64_t total = 0;
  for (const auto& [name, split] : listing.splits) {
    for (std::size_t i = 0; i < split.files.size(); ++i)
      total += sizes.emplace_back(size_of_file(split.files[i], "image"));
  }
  const std::uint64_t stride = 1 + std::max(total / budget.bytes, sizes.size() / budget.files);

  Facts facts;
  std::size_t index = 0;
  for (const auto& [name, split] : listing.splits) {
    for (std::size_t i = 0; i < split.files.size(); ++i, ++index) {
      const std::string file = split.files[i];
      facts.add(split.boxes ? name_in_split(name, split.files, i) : name_of(file),
                described(sizes[index], index % stride == 0 ? digest_of_file(file, "image") : "") +
                    (split.boxes ? described(split.boxes->annotations.objects[i]) : ""));
    }
  }
  const auto add_list = [&](const std::string& name, const auto& items) {
    facts.add(name, fmt::format("{} entries, digest {}", items.size(),
                                digest(fmt::format("{}", fmt::join(items, "\n")))));
  };
  for (const auto& [name, split] : listing.splits) {
    if (split.boxes) {
      add_list(fmt::format("the list of classes ({})", name), split.boxes->classes.names);
      continue;
    }
    if (split.idx_file.empty()) {
      add_list(fmt::format("the list of class folders ({})", name), split.folders);
      continue;
    }
    facts.add(name_of(split.idx_file), described(size_of_file(split.idx_file, "IDX file"),
                                                 digest_of_file(split.idx_file, "IDX file")));
    add_list("the label file of " + name_of(split.idx_file), split.labels);
  }
  if (!listing.classes.empty()) add_list("'classes.txt'", listing.classes);
  return facts;
}

}  // namespace bitflock
