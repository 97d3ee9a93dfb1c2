#include "bitflock/data/boxes/box_listing.h"
#include "bitflock/tasks/detect/anchors.h"
#include "bitflock/tasks/detect/box_classes.h"
#include "bitflock/tasks/detect/detect.h"
#include "bitflock/tasks/detect/postprocessing.h"
#include "bitflock/tasks/detect/recognition.h"
#include "bitflock/tasks/metadata.h"
#include "bitflock/zoo/darknet.h"

namespace bitflock {
namespace {

Key head_key(const Settings& settings) { return initial_key(settings).with(Purpose::probe); }

BoxClasses classes_of(const Head& head, const SourceModel& source, const Settings& settings) {
  BoxClasses classes{source.classes, settings.list<std::int64_t>("detect.class_ids"),
                     !source.classes.empty()};
  while (std::ssize(classes.names) < head.classes)
    classes.names.push_back(std::to_string(classes.names.size()));
  return classes;
}

void require_grids(const Head& head) {
  if (head.family == Head::Family::detr)
    throw InputError(
        "a DETR cannot learn from labels here; calibrate and qat need none, and train can follow a "
        "train.teacher");
  if (head.levels.empty())
    throw InputError(
        "the grids behind the model's output are unknown, so it cannot learn from labels; it can "
        "from a teacher, with train.distill=1");
}

// A DETR has a score for each of COCO's category ids, of which some are unused.
void name_classes_by_ids(const Head& head, const BoxClasses& data, SourceModel& source) {
  const auto count = std::ssize(data.names);
  if (head.family != Head::Family::detr || !source.classes.empty() || !data.named || count == 0 ||
      count >= head.classes)
    return;
  const Ints ids = data.ids.empty() ? usual_class_ids(data.names, count) : data.ids;
  if (std::ranges::min(ids) < 0 || std::ranges::max(ids) + 1 != head.classes) return;
  for (const std::int64_t id : counting(head.classes)) source.classes.push_back(std::to_string(id));
  for (std::size_t i = 0; i < ids.size(); ++i) source.classes[ids[i]] = data.names[i];
  source.guesses_class_order = true;
}

bool needs_new_head(const BoxClasses& data, const BoxClasses& model) {
  const std::optional<ClassMatch> match = match_classes(data, model);
  return !match || match->is_doubtful || data.names.size() != model.names.size();
}

bool has_other_keypoints(const Head& head, const BoxClasses& data) {
  return head.extras.kind == Extras::Kind::keypoints && data.keypoints != head.extras.keypoints();
}

bool has_shapes(const Listing& listing) {
  return std::ranges::any_of(listing.splits, [](const auto& split) {
    return split.second.boxes &&
           std::ranges::any_of(split.second.boxes->annotations.objects, [](const Objects& objects) {
             return std::ranges::any_of(objects, [](const Object& object) {
               return !object.outline.empty() || !object.keypoints.empty();
             });
           });
  });
}

// Returns whether the labels are of any use.
bool require_shapes(const Head& head, const Matching& matching) {
  using enum Extras::Kind;
  if (head.extras.kind == none || box_classes_in(matching.listing) == nullptr ||
      has_shapes(matching.listing))
    return true;
  const Job& job = matching.job;
  const char* lacking = head.extras.kind == keypoints ? "keypoints" : "polygons";
  const bool scores_boxes = head.extras.kind == mask;
  if (job.role.teaches || (job.role.scores && !scores_boxes && !job.settings.has("train.teacher")))
    throw InputError(
        "task {} needs labels with {}, and those in '{}' have none; task=detect needs only boxes",
        job.settings.text("task"), lacking, job.data);
  matching.progress.note(fmt::format("note: the labels have no {}, so {}", lacking,
                                     scores_boxes ? "only boxes are scored" : "they are not used"));
  return scores_boxes;
}

void give_new_head(Head& head, const BoxClasses& data, const Matching& matching) {
  Settings& settings = matching.job.settings;
  SourceModel& source = matching.source;
  require_grids(head);
  if (data.names.empty())
    throw InputError("the labels in '{}' hold no object to learn", matching.job.data);
  const std::int64_t count = std::ssize(data.names);
  Graph graph = source.model.graph;
  source.new_weights = replace_classes(
      graph, head,
      data.named ? classes_by_name(data, classes_of(head, source, settings)) : Ints(count, -1),
      graph.metadata.contains(kTrainedLayersKey), head_key(settings));
  write_classes(graph, source.classes = data.names);
  Head next = head;
  next.classes = count;
  if (has_other_keypoints(head, data)) {
    std::ranges::copy(replace_keypoints(graph, head, data.keypoints, head_key(settings).with(1000)),
                      std::back_inserter(source.new_weights));
    next.extras.count = data.keypoints * head.extras.for_each_keypoint;
  }
  refit_postprocessing(graph, head, next);
  try {
    const Tensors outputs =
        source.load(std::move(graph), runtime_for(settings, matching.fleet), matching.fleet);
    // Only as a check of the outputs: untrained layers would not show how the boxes are spelled.
    recognise_head({source.model.graph, outputs, head.input, count, true, next.extras}, settings);
    head = std::move(next);
    declare_outputs(source.model.graph, outputs);
  } catch (const InputError& error) {
    throw InputError("the model's outputs cannot take {} classes ({}); export it with that many",
                     count, error.what());
  }
  if (!matching.given.has("detect.class_ids"))
    settings.set(
        "detect.class_ids",
        fmt::format("{}", data.ids.empty() ? usual_class_ids(data.names, count) : data.ids));
}

// For data with as many classes as the model.
void keep_head(const Head& head, SourceModel& source, const BoxClasses& data, bool takes_ids,
               Settings& settings) {
  const std::optional<ClassMatch> match = match_classes(data, classes_of(head, source, settings));
  if (source.classes.empty() && data.named) source.classes = data.names;
  if (!takes_ids || !match || data.ids.empty()) return;
  Ints ids = data.ids;
  const Ints& labels = match->labels;
  for (std::size_t i = 0; i < ids.size(); ++i) ids[labels[i]] = data.ids[i];
  settings.set("detect.class_ids", fmt::format("{}", ids));
}

template <class Number>
Number quantile(std::vector<Number> values, double share) {
  const auto place =
      values.begin() + static_cast<std::ptrdiff_t>(share * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, place);
  return *place;
}

// Tiles are to show objects at the scale at which the model learns them.
void choose_tile(const Samples& samples, Size input, const Settings& given, Settings& settings) {
  constexpr std::int64_t kSmallest = 16;
  constexpr std::int64_t kLargest = 16384;
  if (given.has("detect.tile")) return;
  const Tiling native{input, 0,
                      given.has("detect.tile_above") ? given.integer("detect.tile_above") : 0};
  Ints whole_sides;
  std::vector<double> object_sides;
  for (std::int64_t index = 0; index < samples.size(); ++index) {
    const ImageHeader header = samples.header(index);
    if (!native.cuts(header)) whole_sides.push_back(header.size.longest());
    for (const Object& object : samples.objects(index))
      object_sides.push_back(std::max(object.box.width(), object.box.height()));
  }
  const bool by_chips = 2 * std::ssize(whole_sides) <= samples.size();
  std::int64_t tile = by_chips ? input.longest() : quantile(whole_sides, 0.5);
  if (by_chips && !object_sides.empty())
    tile = std::max<std::int64_t>(tile, std::llround(2.5 * quantile(object_sides, 0.99)));
  tile = std::clamp(tile, kSmallest, kLargest);
  settings.set("detect.tile", std::to_string(tile));
  if (!given.has("detect.tile_above"))
    settings.set("detect.tile_above", std::to_string(by_chips ? tile * 3 / 2 : 0));
}

void choose_anchors(Head& head, const Samples& samples, const Matching& matching) {
  Settings& settings = matching.job.settings;
  if (!head.has_output_for_each_level())
    throw InputError(
        "detect.fit_anchors needs a model that gives its raw grids; this one has no anchors, or "
        "has them built in");

  const Tiling tiling = Tiling::of(settings, head.input);
  std::vector<Anchor> sizes;
  for (std::int64_t index = 0; index < samples.size(); ++index) {
    const Box window = tiling.views(samples.header(index)).front().window;
    const Framing framing{Rect::of(window),
                          Rect::of(matching.source.how.place_of({window.height, window.width}))};
    for (const Object& object : samples.objects(index)) {
      const Rect box = framing.to_input(object.box);
      if (!object.crowd) sizes.push_back({box.width(), box.height()});
    }
  }
  if (sizes.empty()) return;
  const std::int64_t each = std::ssize(head.levels[0].anchors);
  const std::vector<Anchor> anchors =
      fit_anchors(sizes, each * std::ssize(head.levels), head_key(settings));
  for (std::int64_t level = 0; level < std::ssize(head.levels); ++level)
    std::copy_n(anchors.begin() + level * each, each, head.levels[level].anchors.begin());
  settings.set("detect.anchors", spelled_anchors(anchors));
  matching.progress.note(
      fmt::format("anchors from {} boxes: {}", sizes.size(), settings.spelled("detect.anchors")));
}

// Labels are assigned by the anchors that decoded rows have built in.
void read_anchors(Head& head, const SourceModel& source, Fleet& fleet) {
  if (!head.decoded || !head.has_anchors()) return;
  const FixedModel model({silenced(source.model.graph), source.model.runtime}, fleet.threads());
  const at::Tensor rows = head.rows(model(source.example)).cpu()[0];
  std::int64_t first = 0;
  for (Level& level : head.levels) {
    for (Anchor& anchor : level.anchors) {
      anchor = {rows[first][2].item<double>(), rows[first][3].item<double>()};
      first += level.cells();
    }
  }
}

bool learns_boxes(const Matching& matching) {
  return matching.job.role.teaches && box_classes_in(matching.listing) != nullptr;
}

}  // namespace

void fill_class_ids(const Head& head, const Names& classes, Settings& settings) {
  settings.fill("detect.class_ids", fmt::format("{}", usual_class_ids(classes, head.classes)));
  if (const Ints ids = settings.list<std::int64_t>("detect.class_ids");
      std::ssize(ids) != head.classes)
    throw InputError("detect.class_ids has {} numbers, but the model has {} classes", ids.size(),
                     head.classes);
}

Dataset match_boxes(Head& head, const Matching& matching) {
  const auto& [job, source, listing, given, fleet, progress] = matching;
  if (!listing.box_error.empty()) throw InputError("{}", listing.box_error);
  Settings& settings = job.settings;
  settings.fill("detect.class_ids",
                fmt::format("{}", usual_class_ids(source.classes, head.classes)));
  if (!require_shapes(head, matching)) {
    fill_pose_settings(head, nullptr, settings);
    return open_dataset(listing, {}, false, {}, ReadingOptions::of(settings));
  }
  const BoxClasses* data = box_classes_in(listing);
  if (data != nullptr) name_classes_by_ids(head, *data, source);
  const bool untrained = source.model.graph.metadata.contains(kTrainedLayersKey);
  if (learns_boxes(matching) && (untrained || has_other_keypoints(head, *data) ||
                                 needs_new_head(*data, classes_of(head, source, settings))))
    settings.fill("train.head", "new");
  if (settings.is("train.head", "new")) {
    if (data == nullptr)
      throw InputError("train.head=new needs labelled boxes, and '{}' has none", job.data);
    give_new_head(head, *data, matching);
    if (!untrained)
      progress.note(fmt::format("note: the model gets a new head for the data's {} classes",
                                data->names.size()));
  } else if (data != nullptr && std::ssize(data->names) == head.classes) {
    source.guesses_class_order = source.classes.empty() && data->named;
    keep_head(head, source, *data, learns_boxes(matching) && !given.has("detect.class_ids"),
              settings);
  }
  if (data != nullptr && has_other_keypoints(head, *data))
    throw InputError(
        "the data has {} keypoints, but the model {}; 'bitflock train' gives it a new head for "
        "them",
        data->keypoints, head.extras.keypoints());
  fill_pose_settings(head, data, settings);
  fill_class_ids(head, source.classes, settings);
  return open_boxes(listing, classes_of(head, source, settings), ReadingOptions::of(settings));
}

void fit_to_boxes(Head& head, const Samples& training, const Matching& matching) {
  Settings& settings = matching.job.settings;
  if (learns_boxes(matching)) {
    choose_tile(training, head.input, matching.given, settings);
    const bool fits = settings.is("train.head", "new") && head.has_output_for_each_level() &&
                      !matching.given.has("detect.anchors");
    settings.fill("detect.fit_anchors", fits ? "true" : "false");
    if (settings.boolean("detect.fit_anchors")) choose_anchors(head, training, matching);
  }
  const bool from_labels = settings.has("train.distill")
                               ? settings.real("train.distill") < 1
                               : learns_boxes(matching) && !settings.has("train.teacher");
  if (!from_labels || !matching.job.trains) return;
  require_grids(head);
  read_anchors(head, matching.source, matching.fleet);
}

}  // namespace bitflock
