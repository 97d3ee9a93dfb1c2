#include "bitflock/data/boxes/coco_shapes.h"

#include <numeric>

#include "bitflock/base/error.h"
#include "bitflock/data/boxes/yolo_rows.h"
#include "bitflock/data/runs.h"

namespace bitflock {
namespace {

std::vector<Polygon> outline_in(const nlohmann::json& value) {
  using Counts = std::vector<std::int64_t>;
  if (value.is_object() && !value.empty()) {
    const auto sides = value.at("size").get<std::array<std::int64_t, 2>>();
    const nlohmann::json& counts = value.at("counts");
    const Size size = {sides[0], sides[1]};
    return outline_of(
        runs_from_counts(
            counts.is_string() ? counts_in(counts.get<std::string>()) : counts.get<Counts>(), size),
        size);
  }
  std::vector<Polygon> outline;
  // Some tools leave out the outer list.
  for (const auto& part :
       !value.empty() && value.front().is_number() ? nlohmann::json::array({value}) : value) {
    const auto numbers = part.get<std::vector<double>>();
    if (numbers.size() % 2 != 0) throw InputError("its polygon has an odd count of numbers");
    if (numbers.size() >= 6) outline.push_back(polygon_in(numbers));
  }
  return outline;
}

}  // namespace

void read_shapes(const JsonRecord& record, Shapes shapes, Object& object) {
  const char* key = shapes == Shapes::outlines ? "segmentation" : "keypoints";
  if (shapes == Shapes::none || !record.has(key)) return;
  try {
    if (shapes == Shapes::outlines) {
      object.outline = outline_in(record.value.at(key));
      return;
    }
    const auto numbers = record.value.at(key).get<std::vector<double>>();
    if (numbers.size() % 3 != 0) throw InputError("its keypoints do not have three numbers each");
    for (std::size_t i = 0; i < numbers.size(); i += 3)
      object.keypoints.push_back({{numbers[i], numbers[i + 1]}, numbers[i + 2] > 0 ? 1.0 : 0.0});
    if (record.has("area")) object.area = number_in(record.text("area")).value_or(0);
  } catch (const InputError& error) {
    record.refuse(error.what());
  } catch (const nlohmann::json::exception&) {
    record.refuse(fmt::format("its \"{}\" is not in COCO's form", key));
  }
}

std::vector<std::int64_t> flipped_keypoints_of(const JsonRecord& record) {
  std::vector<std::string> names;
  for (const auto& name : record.value.value("keypoints", nlohmann::json::array()))
    names.push_back(lower_case(name.is_string() ? name.get<std::string>() : ""));
  std::vector<std::int64_t> flipped(names.size());
  std::iota(flipped.begin(), flipped.end(), 0);
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::size_t side = names[i].find("left");
    if (side == std::string::npos) continue;
    const auto other = std::ranges::find(names, std::string(names[i]).replace(side, 4, "right"));
    if (other != names.end()) std::swap(flipped[i], flipped[other - names.begin()]);
  }
  if (std::ranges::is_sorted(flipped)) flipped.clear();
  return flipped;
}

}  // namespace bitflock
