#pragma once

// What the readers of label files give, before that is matched with images.

#include "bitflock/base/files.h"
#include "bitflock/base/text.h"
#include "bitflock/data/objects.h"

namespace bitflock {

struct BoxClasses {
  std::vector<std::string> names;  // numbers, where the data names none
  std::vector<std::int64_t> ids;   // as COCO and xView files number them; empty in other formats
  bool named = true;
  /// If only the highest label says how many there are: its file and line.
  std::string highest_origin;
  bool only_ids = false;       // the files have no names, which come from the format's own table
  std::int64_t keypoints = 0;  // of each object, if they are read
  std::vector<std::int64_t> flipped_keypoints;  // empty unless the data says
};

struct ImageLabels {
  fs::path file;                   // that holds them
  std::vector<std::string> names;  // by which the image may be known, the likeliest first
  std::optional<Size> declared;    // what the boxes are measured in; 1 x 1 for fractions
  Objects objects;
};

struct LabelSet {
  std::vector<ImageLabels> images;
  BoxClasses classes;
  bool file_for_each = false;  // else a file holds many images, and its name may tell their split
  bool lists_background = false;  // else an image that it does not mention has no objects
  bool withholds_val = false;     // the format's own dataset has no labels for val
  std::vector<std::string> notes;
};

using Paths = std::vector<fs::path>;

/// An error in a label file, at a line counted from 1.
[[noreturn]] void refuse_label(const fs::path& file, std::int64_t line, std::string_view problem);
class ClassLists;

// Each reader passes over files that are of another kind.

LabelSet read_coco(const Paths& files, Shapes shapes);
LabelSet read_dota(const Paths& files, const ClassLists& lists, Shapes shapes);
LabelSet read_voc(const Paths& files, const ClassLists& lists);
LabelSet read_xview(const Paths& files);
LabelSet read_yolo(const Paths& files, const ClassLists& lists, Shapes shapes);
/// Whether a text file starts as YOLO's labels do.
bool starts_with_box(const fs::path& file);
bool starts_as_dota(const fs::path& file);

}  // namespace bitflock
