#include "bitflock/data/maps/roles.h"

#include <fmt/ranges.h>

#include <cctype>
#include <ranges>

#include "bitflock/base/text.h"
#include "bitflock/data/listing.h"

namespace bitflock {
namespace {

using Words = std::vector<std::string>;

// A word with a star in front may be a part of another, as in "trainannot".
struct Clue {
  const char* role;
  std::vector<std::string_view> words;
};

// The first that fits counts: "motion_masks" are no segmentation, nor "mask_images" inputs.
const std::vector<Clue>& clues() {
  static const std::vector<Clue> all = {
      {NamedFile::kUnused,
       {"*segmentationobject", "*instance", "*panoptic", "velodyne", "disparity", "rightimg8bit"}},
      {"previous", {"prev", "previous"}},
      {"motion", {"motion", "moving"}},
      {"depth", {"*depth"}},
      {"", {"unlabeled", "unlabelled"}},
      {"segmentation",
       {"*annot", "*mask", "*label", "*segmentation", "*semantic", "gtfine", "gtcoarse", "seg",
        "ann", "anns", "gt", "groundtruth"}},
      {"image", {"target", "targets", "hr", "clean", "sharp"}},
      {"",
       {"*image", "img", "imgs", "leftimg8bit", "rgb", "input", "inputs", "lr", "noisy", "blur",
        "frames"}},
  };
  return all;
}

Words words_in(std::string_view text) {
  Words words = split(lower_case(text), " _-.");
  std::erase(words, "");
  return words;
}

bool has(const Words& words, std::string_view word) { return std::ranges::count(words, word) > 0; }

// Within a file's name only whole words count, since a photograph may be called anything.
const char* role_in(const Words& words, bool whole_words) {
  const auto fits = [&](std::string_view clue) {
    if (!clue.starts_with('*')) return has(words, clue);
    clue.remove_prefix(1);
    return std::ranges::any_of(words, [&](const std::string& word) {
      return whole_words ? word == clue : word.find(clue) != std::string::npos;
    });
  };
  for (const Clue& clue : clues()) {
    if (std::ranges::any_of(clue.words, fits)) return clue.role;
  }
  return nullptr;
}

std::string split_in(std::string word) {
  if (const std::size_t rest = word.find("annot"); rest != std::string::npos) word.resize(rest);
  return std::string(split_named(word));
}

bool is_number(const std::string& word) {
  return std::ranges::all_of(word, [](unsigned char letter) { return std::isdigit(letter) != 0; });
}

// Without the words for its role, CamVid's "_L" and DIV2K's "x3".
std::string key_of(Words stem) {
  const Words whole = stem;
  std::erase_if(stem, [](const std::string& word) {
    return role_in({word}, true) != nullptr || word == "labelids" || word == "labeltrainids";
  });
  if (stem.size() > 1 && stem.back() == "l") stem.pop_back();
  if (stem.empty()) stem = whole;
  std::string key = fmt::format("{}", fmt::join(stem, "_"));
  const std::size_t factor = key.rfind('x');
  if (key.size() > 2 && factor == key.size() - 2 && is_number(key.substr(factor + 1)))
    key.resize(key.find_last_not_of('_', factor - 1) + 1);
  return key;
}

// The drive, the camera and the frame lie anywhere in KITTI's paths.
bool read_as_kitti(const fs::path& path, NamedFile& file) {
  std::string flat = path.native();
  std::ranges::replace(flat, '/', '_');
  const Words words = words_in(flat);
  std::string drive;
  std::string camera;
  std::string frame;
  for (std::size_t i = 0; i + 1 < words.size(); ++i) {
    if (words[i] == "drive" && i >= 3)
      drive = words[i - 3] + words[i - 2] + words[i - 1] + words[i + 1];
    if (words[i] == "image" && words[i + 1].size() == 2) camera = words[i + 1];
    if (words[i].size() == 10 && is_number(words[i])) frame = words[i];
  }
  if (drive.empty() || camera.empty() || frame.empty()) return false;
  file.key = fmt::format("{} {} {}", drive, camera, frame);
  file.role = has(words, "groundtruth") ? "depth" : "";
  if (has(words, "velodyne")) file.role = NamedFile::kUnused;
  return true;
}

void read_as_cityscapes(const Words& stem, NamedFile& file) {
  if (!has(stem, "gtfine") && !has(stem, "gtcoarse")) return;
  file.role =
      has(stem, "labelids") || has(stem, "labeltrainids") ? "segmentation" : NamedFile::kUnused;
  file.rank = (has(stem, "gtfine") ? 2 : 0) + (has(stem, "labelids") ? 1 : 0);
}

}  // namespace

NamedFile NamedFile::of(const fs::path& path, const Words& heads) {
  NamedFile file;
  bool folder_says = false;
  for (const fs::path& folder : path.parent_path()) {
    const Words words = words_in(folder.native());
    const auto head = std::ranges::find_if(heads, [&](const std::string& name) {
      return lower_case(name) == lower_case(folder.native());
    });
    if (const char* role = head != heads.end() ? head->c_str() : role_in(words, false)) {
      file.role = role;
      folder_says = true;
    }
    for (const std::string& word : words) {
      const std::string split = split_in(word);
      if (!split.empty()) file.split = split;
      if (split.empty() && role_in({word}, false) == nullptr) file.context.push_back(word);
    }
  }
  const Words stem = words_in(path.stem().native());
  if (stem.empty() || read_as_kitti(path, file)) return file;
  file.key = key_of(stem);
  const std::string extension = lower_case(path.extension().native());
  const char* own = role_in({stem.back()}, true);
  if (own == nullptr && !folder_says) own = role_in({stem.front()}, true);
  if (own != nullptr && file.role.empty() && !extension.starts_with(".j")) file.role = own;
  read_as_cityscapes(stem, file);
  if (extension.starts_with(".j")) --file.rank;
  return file;
}

}  // namespace bitflock
