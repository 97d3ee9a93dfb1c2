#include "bitflock/tasks/detect/box_classes.h"

#include <fmt/ranges.h>

#include <array>

#include "bitflock/data/boxes/box_listing.h"
#include "bitflock/data/boxes/names.h"
#include "bitflock/data/class_names.h"
#include "bitflock/graph/builder.h"

namespace bitflock {
namespace {

// For each wanted name, the place of the one that is the same, or else has the same key.
Ints places_in(const Names& known, const Names& wanted, std::string (*key_of)(const std::string&)) {
  std::map<std::string, std::int64_t> exact;
  std::map<std::string, std::int64_t> alike;
  for (std::int64_t place = 0; place < std::ssize(known); ++place) {
    exact.emplace(known[place], place);
    alike.emplace(key_of(known[place]), place);
  }
  Ints places;
  for (const std::string& name : wanted)
    places.push_back(exact.contains(name) ? exact[name]
                                          : alike.try_emplace(key_of(name), -1).first->second);
  return places;
}

// Darknet calls some of COCO's classes as Pascal VOC does.
std::string usual_name(const std::string& name) {
  static const std::map<std::string, std::string> synonyms = {{"aeroplane", "airplane"},
                                                              {"motorbike", "motorcycle"},
                                                              {"sofa", "couch"},
                                                              {"tvmonitor", "tv"},
                                                              {"hairdryer", "hairdrier"}};
  const std::string plain = plain_name(name);
  return synonyms.contains(plain) ? synonyms.at(plain) : plain;
}

// Such as "0", "1" or "class1", "class2": they say no more than their order does.
bool are_numbers(const Names& names) {
  std::int64_t last = -1;
  return std::ranges::all_of(names, [&](const std::string& name) {
    const std::string plain = plain_name(name);
    const std::int64_t number =
        whole_number_in(plain.starts_with("class") ? plain.substr(5) : plain).value_or(-1);
    return std::exchange(last, number) < number;
  });
}

void require_match(const std::optional<ClassMatch>& match, const BoxClasses& data,
                   const BoxClasses& model) {
  if (!match && !data.highest_origin.empty())
    throw InputError(
        "{}: class {} is out of range, since the model has {} classes, counted from 0; name the "
        "labels' numbers in a data.yaml, as in 'names: {{1: cat, 2: dog}}'",
        data.highest_origin, data.names.size() - 1, model.names.size());
  if (!match)
    throw InputError(
        "the data has {} classes ({}), but the model detects {} others ({}); 'bitflock train' "
        "gives it a new head for them, and task=distill ignores the labels",
        data.names.size(), first_names(data.names), model.names.size(), first_names(model.names));
  if (!match->is_doubtful || are_numbers(data.names) != are_numbers(model.names)) return;
  const Ints places = places_in(model.names, data.names, usual_name);
  Names unknown;
  for (std::size_t i = 0; i < places.size(); ++i) {
    if (places[i] < 0) unknown.push_back(data.names[i]);
  }
  // Numbers on both sides go by their order, unless they are names: some are then the same.
  if (are_numbers(data.names) && unknown.size() == places.size()) return;
  // xView's files have only ids, which a model that has none of its own takes in their order.
  if (data.only_ids && unknown.size() == places.size() &&
      (model.ids == data.ids || model.ids == usual_class_ids({}, std::ssize(places))))
    return;
  Names unused;
  for (std::int64_t place = 0; place < std::ssize(model.names); ++place) {
    if (std::ranges::count(places, place) == 0) unused.push_back(model.names[place]);
  }
  throw InputError(
      "the data has classes that the model lacks ({}), and the model has others ({}); if they are "
      "the same, give them the model's names in the data, else 'bitflock train' with "
      "train.head=new gives it a new head for them, and task=distill ignores the labels",
      first_names(unknown), first_names(unused));
}

}  // namespace

Ints classes_by_name(const BoxClasses& data, const BoxClasses& model) {
  return places_in(model.names, data.names, plain_name);
}

std::optional<ClassMatch> match_classes(const BoxClasses& data, const BoxClasses& model) {
  const Ints places = counting(data.names.size());
  if (data.names == model.names) return ClassMatch{places};
  const Ints by_name = places_in(model.names, data.names, usual_name);
  if (model.named && std::ranges::count(by_name, -1) == 0) return ClassMatch{by_name};
  if (places.size() == model.names.size()) return ClassMatch{places, data.named && model.named};
  if (!data.highest_origin.empty() && places.size() < model.names.size()) return ClassMatch{places};
  return std::nullopt;
}

Dataset open_boxes(const Listing& listing, const BoxClasses& model, ReadingOptions reading) {
  Dataset dataset = open_dataset(listing, {}, false, {}, reading);
  for (const auto& [name, split] : listing.splits) {
    if (!split.boxes) continue;
    const BoxClasses& data = split.boxes->classes;
    const std::optional<ClassMatch> match = match_classes(data, model);
    require_match(match, data, model);
    const Ints labels = match.value_or(ClassMatch{}).labels;
    Annotations annotations = split.boxes->annotations;
    for (Objects& objects : annotations.objects) {
      for (Object& object : objects) object.label = labels[object.label];
    }
    dataset.splits.erase(name);
    dataset.splits[name == "all" && split.boxes->is_for_training ? "train" : name] =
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
