#pragma once

// A detection dataset in a scratch folder. Its images are 100 pixels wide and 50 high.

#include <fmt/ranges.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>

#include "bitflock/data/boxes/box_listing.h"
#include "bitflock/data/raster.h"
#include "tests/support.h"

namespace bitflock {

class BoxData : public testing::Test {
 protected:
  static constexpr const char* kRow = "0 0.5 0.5 0.2 0.4\n";

  void TearDown() override { clear(); }
  void clear() const { fs::remove_all(root); }

  void write(const std::string& name, std::string_view content) const {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << content;
  }

  /// No two are alike.
  void image(const std::string& name) {
    const std::vector<std::uint8_t> pixels(5000, ++shade);
    write(name, encode_png({50, 100}, 1, 8, pixels.data()));
  }

  /// Images 0.png, 1.png and so on, with a box each unless `labels` is empty.
  void yolo(const std::string& images, const std::string& labels, int count, int first = 0) {
    for (int i = first; i < first + count; ++i) {
      image(fmt::format("{}/{}.png", images, i));
      if (!labels.empty()) write(fmt::format("{}/{}.txt", labels, i), kRow);
    }
  }

  static std::string voc(const Names& names, const Rect& box = {40, 15, 60, 35},
                         Size size = {50, 100}) {
    std::string text = fmt::format("<annotation><size><width>{}</width><height>{}</height></size>",
                                   size.width, size.height);
    for (const std::string& name : names) {
      text += fmt::format(
          "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax>"
          "<ymax>{}</ymax></bndbox></object>",
          name, box.left, box.top, box.right, box.bottom);
    }
    return text + "</annotation>";
  }

  /// Each image has a box of category 1.
  static std::string coco(const Names& images,
                          std::string_view categories = R"({"id": 1, "name": "cat"})",
                          std::string_view box = "40, 15, 20, 20") {
    Names entries;
    Names boxes;
    for (const std::string& name : images) {
      entries.push_back(fmt::format(R"({{"id": {}, "file_name": "{}"}})", boxes.size(), name));
      boxes.push_back(
          fmt::format(R"({{"image_id": {}, "category_id": 1, "bbox": [{}]}})", boxes.size(), box));
    }
    return fmt::format(R"({{"images": [{}], "annotations": [{}], "categories": [{}]}})",
                       fmt::join(entries, ","), fmt::join(boxes, ","), categories);
  }

  /// Each split's images and boxes, as in "train 3/2, val 1/1"; or else the error.
  [[nodiscard]] std::string counts() const {
    return described([](const std::string& name, const SplitListing& split, Names& parts) {
      std::size_t boxes = 0;
      for (std::size_t i = 0; split.boxes && i < split.files.size(); ++i)
        boxes += split.boxes->annotations.objects[i].size();
      parts.push_back(fmt::format("{} {}/{}", name, split.files.size(), boxes));
    });
  }

  /// Each box, as in "cat 40 15 60 35"; or else the error.
  [[nodiscard]] std::string boxes() const {
    return described([](const std::string& /*name*/, const SplitListing& split, Names& parts) {
      for (const Objects& objects : split.boxes->annotations.objects) {
        for (const Object& object : objects)
          parts.push_back(fmt::format("{} {:.0f} {:.0f} {:.0f} {:.0f}",
                                      split.boxes->classes.names[object.label], object.box.left,
                                      object.box.top, object.box.right, object.box.bottom));
      }
    });
  }

  [[nodiscard]] Names classes() const {
    return list_boxes(root).splits.begin()->second.boxes->classes.names;
  }
  [[nodiscard]] std::string notes() const { return fmt::format("{}", list_boxes(root).notes); }

  const fs::path root = fs::path(testing::TempDir()) / fmt::format("boxes-{}", ::getpid());
  std::uint8_t shade = 0;

 private:
  [[nodiscard]] std::string described(void (*add)(const std::string&, const SplitListing&,
                                                  Names&)) const {
    Names parts;
    const std::string error = error_of([&] {
      for (const auto& [name, split] : list_boxes(root).splits) add(name, split, parts);
    });
    return error == "no error" ? fmt::format("{}", fmt::join(parts, ", ")) : error;
  }
};

}  // namespace bitflock
