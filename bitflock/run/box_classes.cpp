#include "bitflock/run/box_classes.h"

#include <fmt/ranges.h>

#include "bitflock/base/text.h"

namespace bitflock {
namespace {

template <class Item>
Ints places_in(const std::vector<Item>& known, const std::vector<Item>& wanted) {
  std::map<Item, std::int64_t> numbers;
  for (std::size_t place = 0; place < known.size(); ++place) numbers.emplace(known[place], place);
  Ints places;
  for (const Item& item : wanted) places.push_back(numbers.contains(item) ? numbers[item] : -1);
  return places;
}

bool is_complete(const Ints& places) { return std::ranges::count(places, -1) == 0; }

Names plain_names(Names names) {
  for (std::string& name : names) {
    name = lower_case(name);
    std::erase_if(name, [](char letter) { return letter == ' ' || letter == '_'; });
  }
  return names;
}

std::string some_of(const Names& names) {
  constexpr std::size_t kShown = 4;
  return fmt::format("{}{}",
                     fmt::join(std::span(names).first(std::min(kShown, names.size())), ", "),
                     names.size() > kShown ? ", ..." : "");
}

}  // namespace

const BoxClasses* classes_of(const Listing& listing) {
  for (const char* name : {"train", "all", "val", "test"}) {
    const auto found = listing.splits.find(name);
    if (found != listing.splits.end() && found->second.boxes) return &found->second.boxes->classes;
  }
  return nullptr;
}

Ints classes_by_name(const BoxClasses& data, const BoxClasses& model) {
  const Ints exact = places_in(model.names, data.names);
  return is_complete(exact) ? exact : places_in(plain_names(model.names), plain_names(data.names));
}

std::optional<ClassMatch> match_classes(const BoxClasses& data, const BoxClasses& model) {
  Ints places(data.names.size());
  std::iota(places.begin(), places.end(), 0);
  if (data.names == model.names) return ClassMatch{places};
  const Ints by_name = classes_by_name(data, model);
  if (model.named && is_complete(by_name)) return ClassMatch{by_name};
  if (places.size() == model.names.size()) {
    // Darknet calls some of COCO's classes by other names.
    std::size_t alike = 0;
    for (std::size_t i = 0; i < places.size(); ++i) alike += by_name[i] == places[i] ? 1 : 0;
    return ClassMatch{places, data.named && model.named && 2 * alike <= places.size()};
  }
  if (!data.highest_origin.empty() && places.size() < model.names.size()) return ClassMatch{places};
  const Ints by_id = places_in(model.ids, data.ids);
  std::size_t agreeing = 0;
  for (std::size_t i = 0; i < by_id.size(); ++i) agreeing += by_id[i] == by_name[i] ? 1 : 0;
  if (!by_id.empty() && is_complete(by_id) && 2 * agreeing >= by_id.size())
    return ClassMatch{by_id};
  return std::nullopt;
}

Dataset open_boxes(const Listing& listing, const BoxClasses& model, ReadingOptions reading) {
  Dataset dataset = open_dataset(listing, {}, false, {}, reading);
  for (const auto& [name, split] : listing.splits) {
    if (!split.boxes) continue;
    const BoxClasses& data = split.boxes->classes;
    const std::optional<ClassMatch> match = match_classes(data, model);
    if (!match && !data.highest_origin.empty()) {
      throw InputError("{}: class {} is out of range, since the model has {} classes",
                       data.highest_origin, data.names.size() - 1, model.names.size());
    }
    if (!match) {
      throw InputError(
          "the data has {} classes ({}), but the model detects {} others ({}); 'bitflock train' "
          "gives it a new head for them, and task=distill ignores the labels",
          data.names.size(), some_of(data.names), model.names.size(), some_of(model.names));
    }
    Annotations annotations = split.boxes->annotations;
    for (Objects& objects : annotations.objects) {
      for (Object& object : objects) object.label = match->labels[object.label];
    }
    dataset.splits[name] =
        Samples::annotated(image_files(split.files, reading), std::move(annotations));
  }
  return dataset;
}

Ints usual_class_ids(const Names& names, std::int64_t classes) {
  constexpr std::array kUnusedByCoco = {0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83};
  const bool is_coco = classes == 80 && (names.empty() || names[0] == "person");
  Ints ids;
  for (std::int64_t id = 0; std::ssize(ids) < classes; ++id) {
    if (!is_coco || std::ranges::count(kUnusedByCoco, id) == 0) ids.push_back(id);
  }
  return ids;
}

}  // namespace bitflock
