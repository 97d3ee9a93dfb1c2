// One file of a dataset with a single image. The first byte says which.

#include <array>

#include "bitflock/data/boxes/box_listing.h"
#include "bitflock/data/maps/class_table.h"
#include "bitflock/data/raster.h"
#include "fuzz/harness.h"

namespace bitflock::fuzz {
namespace {

// tools/fuzz_seeds.py counts on this order.
constexpr std::array<std::string_view, 8> kFiles = {"a.txt",         "a.xml",       "coco.json",
                                                    "xview.geojson", "classes.txt", "data.yaml",
                                                    "train.txt",     "colours.csv"};

// The paths in a data.yaml or a list are followed, and must not lead the fuzzer out of its folder.
bool may_name_other_folders(std::string_view text) {
  // A zero byte may be UTF-16's, between two dots.
  return text.find_first_of({"/\\\0", 3}) != std::string_view::npos ||
         text.find("..") != std::string_view::npos;
}

fs::path fresh_dataset() {
  const std::vector<std::uint8_t> black(8 * 6);
  return written("set/a.png", encode_png({6, 8}, 1, 8, black.data())).parent_path();
}

}  // namespace

void parse(std::string_view input) {
  if (input.empty()) return;
  const std::string_view name = kFiles[static_cast<std::uint8_t>(input[0]) % kFiles.size()];
  input.remove_prefix(1);
  if (name == "colours.csv") {
    ClassTable::read(written(name, input));
    return;
  }
  if ((name == "data.yaml" || name == "train.txt") && may_name_other_folders(input)) return;
  static const fs::path root = fresh_dataset();
  static fs::path last;
  fs::remove(last);
  written(root / "a.txt", "0 0.5 0.5 0.5 0.5\n");
  last = written(root / name, input);
  list_boxes(root);
}

}  // namespace bitflock::fuzz
