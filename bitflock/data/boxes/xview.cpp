// xView's GeoJSON: a feature for each object, with its box in pixels among its properties.

#include <fmt/format.h>

#include <map>

#include "bitflock/base/activity.h"
#include "bitflock/data/boxes/json_records.h"

namespace bitflock {
namespace {

const std::map<std::int64_t, const char*>& xview_classes() {
  // clang-format off
  static const std::map<std::int64_t, const char*> classes = {
    {11, "Fixed-wing Aircraft"}, {12, "Small Aircraft"}, {13, "Cargo Plane"}, {15, "Helicopter"},
    {17, "Passenger Vehicle"}, {18, "Small Car"}, {19, "Bus"}, {20, "Pickup Truck"},
    {21, "Utility Truck"}, {23, "Truck"}, {24, "Cargo Truck"}, {25, "Truck w/Box"},
    {26, "Truck Tractor"}, {27, "Trailer"}, {28, "Truck w/Flatbed"}, {29, "Truck w/Liquid"},
    {32, "Crane Truck"}, {33, "Railway Vehicle"}, {34, "Passenger Car"}, {35, "Cargo Car"},
    {36, "Flat Car"}, {37, "Tank car"}, {38, "Locomotive"}, {40, "Maritime Vessel"},
    {41, "Motorboat"}, {42, "Sailboat"}, {44, "Tugboat"}, {45, "Barge"}, {47, "Fishing Vessel"},
    {49, "Ferry"}, {50, "Yacht"}, {51, "Container Ship"}, {52, "Oil Tanker"},
    {53, "Engineering Vehicle"}, {54, "Tower crane"}, {55, "Container Crane"},
    {56, "Reach Stacker"}, {57, "Straddle Carrier"}, {59, "Mobile Crane"}, {60, "Dump Truck"},
    {61, "Haul Truck"}, {62, "Scraper/Tractor"}, {63, "Front loader/Bulldozer"},
    {64, "Excavator"}, {65, "Cement Mixer"}, {66, "Ground Grader"}, {71, "Hut/Tent"},
    {72, "Shed"}, {73, "Building"}, {74, "Aircraft Hangar"}, {76, "Damaged Building"},
    {77, "Facility"}, {79, "Construction Site"}, {83, "Vehicle Lot"}, {84, "Helipad"},
    {86, "Storage Tank"}, {89, "Shipping container lot"}, {91, "Shipping Container"},
    {93, "Pylon"}, {94, "Tower"}};
  // clang-format on
  return classes;
}

// The published labels hold a few objects of these ids, which name no class.
bool is_stray(std::int64_t id) { return id == 75 || id == 82; }

}  // namespace

LabelSet read_xview(const Paths& files) {
  LabelSet set{.withholds_val = true};
  std::map<std::int64_t, std::int64_t> labels;  // by id
  for (const fs::path& file : files) {
    const UsingFile use("reading", file);
    const std::string text = decode_text(read_file(file, "label file"));
    if (text.find("\"bounds_imcoords\"") == std::string::npos) continue;
    std::map<std::string, Objects> images;
    for_each_record(file, text, [&](const JsonRecord& feature) {
      if (feature.list != "features") return;
      if (!feature.has("properties")) feature.refuse("the feature has no \"properties\"");
      const JsonRecord record{file, feature.line, feature.list, feature.value.at("properties")};
      const auto [left, top, right, bottom] = record.four_numbers("bounds_imcoords");
      images[record.text("image_id")].push_back(
          {{left, top, right, bottom}, record.integer("type_id")});
      labels[record.integer("type_id")] = 0;
    });
    for (auto& [name, objects] : images)
      set.images.push_back({file, {name}, std::nullopt, std::move(objects)});
  }

  BoxClasses& classes = set.classes;
  classes.only_ids = true;
  classes.named = std::ranges::all_of(labels, [](const auto& entry) {
    return xview_classes().contains(entry.first) || is_stray(entry.first);
  });
  if (classes.named) std::erase_if(labels, [](const auto& entry) { return is_stray(entry.first); });
  for (auto& [id, label] : labels) {
    label = std::ssize(classes.ids);
    classes.ids.push_back(id);
    classes.names.push_back(classes.named ? xview_classes().at(id) : std::to_string(id));
  }
  std::size_t strays = 0;
  for (ImageLabels& image : set.images) {
    strays += std::erase_if(image.objects,
                            [&](const Object& object) { return !labels.contains(object.label); });
    for (Object& object : image.objects) object.label = labels[object.label];
  }
  if (strays > 0)
    set.notes.push_back(fmt::format(
        "{} object(s) of the ids 75 and 82, which name no class of xView, are left out", strays));
  return set;
}

}  // namespace bitflock
