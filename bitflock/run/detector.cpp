#include "bitflock/run/detector.h"

#include <fmt/ranges.h>

#include "bitflock/run/box_classes.h"
#include "bitflock/tasks/detect/anchors.h"
#include "bitflock/tasks/detect/last_layers.h"
#include "bitflock/tasks/detect/recognition.h"
#include "bitflock/zoo/darknet.h"

namespace bitflock {
namespace {

Key initial_key(const Settings& settings) {
  return Key(settings.integer("seed")).with(Purpose::initialize).with(Purpose::probe);
}

// What only a detector's subject has.
template <class DetectorSubject>
auto& head_of(DetectorSubject& subject) {
  if (!subject.head) throw std::logic_error("the subject is no detector");
  return *subject.head;
}

BoxClasses classes_of(const Subject& subject, const Settings& settings) {
  BoxClasses classes{subject.classes, settings.list<std::int64_t>("detect.class_ids"),
                     !subject.classes.empty()};
  while (std::ssize(classes.names) < head_of(subject).classes)
    classes.names.push_back(std::to_string(classes.names.size()));
  return classes;
}

void require_grids(const Head& head) {
  if (head.levels.empty())
    throw InputError(
        "the grids behind the model's output are unknown, so it cannot learn from labels; it can "
        "from a teacher, with train.distill=1");
}

bool needs_new_head(const BoxClasses& data, const BoxClasses& model) {
  const std::optional<ClassMatch> match = match_classes(data, model);
  return !match || match->is_doubtful || data.names.size() != model.names.size();
}

void give_new_head(Workspace& work, const BoxClasses& data, const Settings& given, Fleet& fleet) {
  Settings& settings = work.job.settings;
  const Head old = head_of(work.subject);
  require_grids(old);
  if (data.names.empty())
    throw InputError("the labels in '{}' hold no object to learn", work.job.data);
  const BoxClasses model = classes_of(work.subject, settings);
  Graph graph = work.subject.model.graph;
  work.new_weights = replace_classes(
      graph, old, data.named ? classes_by_name(data, model) : Ints(data.names.size(), -1),
      graph.metadata.contains(kTrainedLayersKey), initial_key(settings));
  write_classes(graph, data.names);
  try {
    const Basis basis = work.subject.basis;
    work.subject = Subject::open(std::move(graph), settings, fleet);
    work.subject.basis = basis;
  } catch (const InputError& error) {
    throw InputError("the model's outputs cannot take {} classes ({}); export it with that many",
                     data.names.size(), error.what());
  }
  if (!given.has("detect.class_ids"))
    settings.set(
        "detect.class_ids",
        fmt::format("{}", data.ids.empty() ? usual_class_ids(data.names, std::ssize(data.names))
                                           : data.ids));
}

// For data with as many classes as the model.
void keep_head(Subject& subject, const BoxClasses& data, bool takes_ids, Settings& settings) {
  const std::optional<ClassMatch> match = match_classes(data, classes_of(subject, settings));
  if (subject.classes.empty() && data.named) subject.classes = data.names;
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

void choose_anchors(Workspace& work, Progress& progress) {
  Settings& settings = work.job.settings;
  Head& head = head_of(work.subject);
  if (!head.has_output_for_each_level())
    throw InputError(
        "detect.fit_anchors needs a model that gives its raw grids; this one has no anchors, or "
        "has them built in");
  const Samples& samples = work.data.training;
  const Tiling tiling = Tiling::of(settings, head.input);
  std::vector<Anchor> sizes;
  for (std::int64_t index = 0; index < samples.size(); ++index) {
    const Box window = tiling.views(samples.header(index)).front().window;
    const Framing framing{Rect::of(window),
                          Rect::of(work.subject.how.place_of({window.height, window.width}))};
    for (const Object& object : samples.objects(index)) {
      const Rect box = framing.to_input(object.box);
      if (!object.crowd) sizes.push_back({box.width(), box.height()});
    }
  }
  if (sizes.empty()) return;
  const std::int64_t each = std::ssize(head.levels[0].anchors);
  const std::vector<Anchor> anchors =
      fit_anchors(sizes, each * std::ssize(head.levels), initial_key(settings));
  for (std::int64_t level = 0; level < std::ssize(head.levels); ++level)
    std::copy_n(anchors.begin() + level * each, each, head.levels[level].anchors.begin());
  settings.set("detect.anchors", spelled_anchors(anchors));
  progress.note(
      fmt::format("anchors from {} boxes: {}", sizes.size(), settings.spelled("detect.anchors")));
}

// Labels are assigned by the anchors that decoded rows have built in.
void read_anchors(Subject& subject, Fleet& fleet) {
  Head& head = head_of(subject);
  if (!head.decoded || !head.has_anchors()) return;
  const at::Tensor rows =
      head.rows(FixedModel({silenced(subject.model.graph), subject.model.runtime},
                           fleet.lanes())(subject.example))
          .cpu()[0];
  std::int64_t first = 0;
  for (Level& level : head.levels) {
    for (Anchor& anchor : level.anchors) {
      anchor = {rows[first][2].item<double>(), rows[first][3].item<double>()};
      first += level.cells();
    }
  }
}

}  // namespace

void fill_class_ids(const Subject& subject, Settings& settings) {
  const std::int64_t classes = head_of(subject).classes;
  settings.fill("detect.class_ids", fmt::format("{}", usual_class_ids(subject.classes, classes)));
  if (const Ints ids = settings.list<std::int64_t>("detect.class_ids"); std::ssize(ids) != classes)
    throw InputError("detect.class_ids has {} numbers, but the model has {} classes", ids.size(),
                     classes);
}

void fill_thresholds(const Subject& subject, bool for_scoring, Settings& settings) {
  struct Protocol {
    const char* classes_per_box;
    const char* nms;
    const char* max_boxes;
  };
  // As each family's makers score it.
  static const std::map<std::string, Protocol> protocols = {
      {"yolov3", {"best", "0.45", "100"}}, {"yolov5", {"all", "0.7", "300"}},
      {"yolov7", {"all", "0.65", "300"}},  {"yolov8", {"all", "0.7", "300"}},
      {"yolo11", {"all", "0.7", "300"}},   {"yolox", {"best", "0.65", "100"}}};
  if (for_scoring) fill_scoring_from_metadata(settings, subject.model.graph);
  const Protocol& protocol = protocols.at(for_scoring ? settings.text("detect.head") : "yolov3");
  settings.fill("detect.confidence", for_scoring ? "0.001" : "0.25");
  settings.fill("detect.classes_per_box", protocol.classes_per_box);
  settings.fill("detect.nms", protocol.nms);
  settings.fill("detect.max_boxes", protocol.max_boxes);
}

void open_detection(Workspace& work, const Listing& listing, const Settings& given, bool trains,
                    Fleet& fleet, Progress& progress) {
  if (!listing.box_error.empty()) throw InputError("{}", listing.box_error);
  Settings& settings = work.job.settings;
  Subject& subject = work.subject;
  fill_thresholds(subject, true, settings);
  const bool is_named = !subject.classes.empty();
  settings.fill("detect.class_ids",
                fmt::format("{}", usual_class_ids(subject.classes, head_of(subject).classes)));
  const BoxClasses* data = classes_of(listing);
  const bool learns_boxes = work.job.command == "train" && data != nullptr;
  const bool untrained = subject.model.graph.metadata.contains(kTrainedLayersKey);
  settings.fill("train.head",
                learns_boxes && (untrained || needs_new_head(*data, classes_of(subject, settings)))
                    ? "new"
                    : "keep");
  const bool new_head = settings.text("train.head") == "new";
  if (new_head && data == nullptr)
    throw InputError("train.head=new needs labelled boxes, and '{}' has none", work.job.data);
  if (new_head) {
    give_new_head(work, *data, given, fleet);
    if (!untrained)
      progress.note(fmt::format("note: the model gets a new head for the data's {} classes",
                                data->names.size()));
  } else if (data != nullptr && std::ssize(data->names) == head_of(subject).classes) {
    keep_head(subject, *data, learns_boxes && !given.has("detect.class_ids"), settings);
    work.guesses_class_order = !is_named && data->named;
  }
  fill_class_ids(subject, settings);
  work.data = choose_samples(
      open_boxes(listing, classes_of(subject, settings), ReadingOptions::of(settings)), work.job,
      trains, progress);

  if (learns_boxes) {
    choose_tile(work.data.training, subject.how.size(), given, settings);
    const bool fits =
        new_head && head_of(subject).has_output_for_each_level() && !given.has("detect.anchors");
    settings.fill("detect.fit_anchors", fits ? "true" : "false");
    if (settings.boolean("detect.fit_anchors")) choose_anchors(work, progress);
  }
  const bool from_labels = settings.has("train.distill")
                               ? settings.real("train.distill") < 1
                               : learns_boxes && !settings.has("train.teacher");
  if (!from_labels || !trains) return;
  require_grids(head_of(subject));
  read_anchors(subject, fleet);
}

}  // namespace bitflock
