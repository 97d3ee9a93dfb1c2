#include <fmt/ranges.h>

#include <numeric>

#include "bitflock/data/class_names.h"
#include "bitflock/data/maps/map_source.h"
#include "bitflock/tasks/dense/dense.h"
#include "bitflock/tasks/dense/map_recognition.h"

namespace bitflock {
namespace {

// Its own, else those of its kind. A lone head takes a lone set of targets by any name.
std::string role_of(const DenseHead& head, std::size_t heads, const Names& roles) {
  if (std::ranges::count(roles, head.name) > 0) return head.name;
  return heads == 1 && roles.size() == 1 ? roles[0] : std::string(name_of(head.kind));
}

FileList target_files(const SplitListing& split, const std::string& role) {
  const auto found = split.maps.find(role);
  return found == split.maps.end() ? FileList() : found->second;
}

// With the training split's files, if it has any. A head without channels takes any classes.
MapFiles reader_for(const DenseHead& head, const std::string& role, const Listing& listing,
                    Settings& settings) {
  MapFiles reader{.kind = head.kind, .grid = head.grid(), .reading = ReadingOptions::of(settings)};
  for (const char* name : {"train", "all", "val", "test"}) {
    if (reader.files.empty() && listing.splits.contains(name))
      reader.files = target_files(listing.splits.at(name), role);
  }
  if (head.kind == MapKind::depth) reader.depth_scale = fill_depth_scale(settings);
  reader.channels = settings.text("data.channels");
  if (head.channels == 1) reader.channels = "gray";
  if (head.channels == 3 && reader.channels == "gray") reader.channels = "rgb";
  if (!has_classes(head.kind)) return reader;
  ClassTable table = ClassTable::named(head.classes);
  if (head.kind == MapKind::motion && head.channels <= 2) table = {{"still", "moving"}};
  if (listing.tables.contains(role)) table = listing.tables.at(role);
  reader.coding = MaskCoding::of(reader.files, table, head.channels > 0 ? head.class_count() : 0,
                                 settings.has("data.ignore")
                                     ? std::optional(settings.list<std::int64_t>("data.ignore"))
                                     : std::nullopt);
  return reader;
}

// A power of each class's rarity, scaled so that the mean pixel still weighs 1.
std::vector<double> balancing_weights(const std::vector<double>& counts, double power) {
  constexpr double kRarest = 1e-3;
  const double total = std::max(1.0, std::accumulate(counts.begin(), counts.end(), 0.0));
  std::vector<double> weights;
  double mean = 0;
  for (const double count : counts)
    mean +=
        count / total * weights.emplace_back(std::pow(std::max(count / total, kRarest), -power));
  for (double& weight : weights) weight = mean > 0 ? weight / mean : 1;
  return weights;
}

// The model's output for each of the masks' classes; none if one that counts has no namesake.
Ints outputs_by_name(const DenseHead& head, const MaskCoding& coding, std::string& stranger) {
  const Names& names = coding.table.names;
  Ints outputs = places_among(head.classes, names);
  for (std::int64_t i = 0; i < std::ssize(names); ++i) {
    if (outputs[i] >= 0 || std::ranges::count(coding.ignored, i + coding.first) > 0) continue;
    stranger = names[i];
    return {};
  }
  return outputs;
}

void take_classes(DenseHead& head, MapFiles& reader, const Job& job, Progress& progress) {
  MaskCoding& coding = reader.coding;
  const Names& names = coding.table.names;
  const bool is_named = !head.classes.empty() && head.classes != numbered_names(head.class_count());
  std::string stranger;
  if (is_named && names != head.classes) coding.outputs = outputs_by_name(head, coding, stranger);
  if (coding.outputs.empty() && std::ssize(names) != head.class_count())
    throw InputError(
        "the masks in '{}' have {} classes, but the model's {} has {}; list the model's classes in "
        "classes.txt, name any that is to be left out in data.ignore, or do without the masks by "
        "task=distill",
        job.data, names.size(), head.name, head.class_count());
  if (!stranger.empty() && !job.is_resumed)
    throw InputError(
        "the masks in '{}' have the class '{}', but the model's {} has others ({}); use the "
        "model's names in the list of classes, train a built-in model for these, or do without "
        "the masks by task=distill",
        job.data, stranger, head.name, first_names(head.classes));
  if (coding.outputs.empty()) head.classes = names;
  if (coding.first == 1) progress.note("note: the masks count their classes from 1");
  if (coding.is_soft)
    progress.note("note: the masks have soft edges, and are cut at the middle gray");
  const Settings& settings = job.settings;
  const bool may_learn =
      job.role.teaches || (settings.has("train.distill") && settings.real("train.distill") < 1);
  if (const double power = settings.real("dense.class_balance"); power > 0 && may_learn)
    head.class_weights = balancing_weights(reader.class_counts(head.class_count()), power);
}

void check_weights(std::vector<DenseHead>& heads, Settings& settings) {
  settings.fill("dense.weights", fmt::format("{}", Ints(heads.size(), 1)));
  if (const std::size_t count = settings.list<double>("dense.weights").size();
      count != heads.size())
    throw InputError("dense.weights has {} number(s), but the model has {} head(s)", count,
                     heads.size());
  if (!settings.has("dense.class_weights")) return;
  const auto weights = settings.list<double>("dense.class_weights");
  const auto head = std::ranges::find_if(heads, has_classes, &DenseHead::kind);
  const std::int64_t classes = head == heads.end() ? 0 : head->class_count();
  if (classes == 0 || std::ssize(weights) != classes)
    throw InputError("dense.class_weights has {} number(s), but the model has {} classes",
                     weights.size(), classes);
  head->class_weights = weights;
}

// Where the data names none, it is the file before in the same folder, or else the image itself.
FileList previous_frames(const SplitListing& split) {
  const FileList named = target_files(split, std::string(kPreviousFrames));
  const auto in_order = [](const fs::path& a, const fs::path& b) {
    return ::strverscmp(a.c_str(), b.c_str()) < 0;
  };
  std::map<fs::path, std::set<fs::path, decltype(in_order)>> folders;
  Names frames;
  for (std::size_t i = 0; i < split.files.size(); ++i) {
    if (!named.empty() && !named[i].empty()) {
      frames.push_back(named[i]);
      continue;
    }
    const fs::path image = split.files[i];
    auto& beside = folders[image.parent_path()];
    if (beside.empty()) {
      const Names all = entries_of(image.parent_path(), has_image_extension).samples;
      beside.insert(all.begin(), all.end());
    }
    const auto place = beside.lower_bound(image);
    frames.push_back(place == beside.begin() ? image : *std::prev(place));
  }
  return FileList(frames);
}

}  // namespace

void describe_heads(Building& building) {
  const Listing& listing = building.listing;
  Job& job = building.job;
  Names& classes = building.classes;
  constexpr double kMiddleGray = 0.5;
  const Names roles = roles_in(listing);
  Names kinds;
  for (const std::string_view kind : kMapKinds) {
    if (std::ranges::count(roles, kind) > 0) kinds.emplace_back(kind);
  }
  if (roles.empty())
    throw InputError(
        "training {} needs masks or other targets, but '{}' has none that pair with its images; "
        "put them under the images' names in a folder such as masks/ or depth/",
        job.model, job.data);
  job.settings.fill("dense.heads", fmt::format("[{}]", fmt::join(kinds, ",")));
  const std::vector<DenseHead> listed = listed_heads(job.settings);
  std::vector<ZooHead>& heads = building.request.heads;
  for (const DenseHead& head : listed) {
    const MapFiles reader =
        reader_for(head, role_of(head, listed.size(), roles), listing, job.settings);
    if (reader.files.empty())
      throw InputError("dense.heads has {}, but '{}' holds targets only for {}", head.name,
                       job.data, fmt::join(roles, ", "));
    if (head.kind == MapKind::motion) building.frames = 2;
    if (head.kind == MapKind::segmentation && classes.empty()) classes = reader.coding.table.names;
    if (has_classes(head.kind)) {
      heads.push_back({head.name, std::ssize(reader.coding.table.names)});
    } else {
      heads.push_back({head.name, reader.channel_count(),
                       head.kind == MapKind::depth ? reader.mean_depth() : kMiddleGray});
    }
  }
}

Dataset match_maps(std::vector<DenseHead>& heads, const Matching& matching) {
  const Listing& listing = matching.listing;
  Progress& progress = matching.progress;
  Settings& settings = matching.job.settings;
  const Names roles = roles_in(listing);
  std::map<std::string, MapSource> sources;
  for (DenseHead& head : heads) {
    const std::string role = role_of(head, heads.size(), roles);
    MapFiles reader = reader_for(head, role, listing, settings);
    if (reader.files.empty() && !roles.empty())
      progress.note(fmt::format("note: the data has no targets for the model's {}", head.name));
    if (has_classes(head.kind) && !reader.files.empty())
      take_classes(head, reader, matching.job, progress);
    for (const auto& [name, split] : listing.splits) {
      reader.files = target_files(split, role);
      sources[name].heads.push_back(reader);
    }
  }
  check_weights(heads, settings);
  if (const auto first = std::ranges::find(heads, MapKind::segmentation, &DenseHead::kind);
      first != heads.end())
    matching.source.classes = first->classes;

  Dataset dataset{.classes = matching.source.classes, .listing = listing};
  const ReadingOptions reading = ReadingOptions::of(settings);
  for (const auto& [name, split] : listing.splits) {
    if (split.files.empty())
      throw InputError("task dense needs image files, and '{}' has none", matching.job.data);
    MapSource& source = sources[name];
    if (matching.source.how.frames > 1)
      source.previous = image_files(previous_frames(split), reading);
    dataset.splits[name] =
        Samples::mapped(image_files(split.files, reading), std::make_shared<MapSource>(source));
  }
  return dataset;
}

}  // namespace bitflock
