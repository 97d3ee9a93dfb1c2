#include "bitflock/data/maps/map_listing.h"
#include "bitflock/tasks/dense/dense.h"
#include "bitflock/tasks/dense/map_recognition.h"

namespace bitflock {
namespace {

class DenseModel : public TaskHandler {
 public:
  explicit DenseModel(std::vector<DenseHead> heads) : heads_(std::move(heads)) {}

  [[nodiscard]] TaskDefaults defaults() const override {
    // Scaling would blur a picture that is to be sharpened, and its target keeps its colours.
    return {.batch = 8,
            .epochs = "30",
            .augment = draws() ? "[crop,flip]" : "[affine,flip,color]",
            .fine_tuning_rate = "0.0005",
            .labels = "masks or other targets, named as their images",
            .against_mosaic = "task dense does not take"};
  }
  Dataset match_data(const Matching& matching) override { return match_maps(heads_, matching); }

  [[nodiscard]] std::unique_ptr<Task> task(const SourceModel& /*source*/,
                                           const Settings& /*settings*/) const override {
    return dense_task(heads_);
  }
  [[nodiscard]] double chance(std::int64_t /*images*/) const override {
    return has_classes(heads_[0].kind) ? 50 / static_cast<double>(heads_[0].class_count()) : 0;
  }
  // A model that draws pictures would draw them in the other order too.
  [[nodiscard]] bool shows_channel_order() const override { return !draws(); }

  [[nodiscard]] std::string predict(const PredictRequest& request) const override {
    return predict_maps(heads_, request);
  }
  [[nodiscard]] Illustrations illustrate(const IllustrateRequest& request) const override {
    return illustrate_maps(heads_, request);
  }

 private:
  [[nodiscard]] bool draws() const {
    return std::ranges::count(heads_, MapKind::image, &DenseHead::kind) > 0;
  }

  std::vector<DenseHead> heads_;
};

// A model that gives maps is dense if it is said to be, looks it, or has targets to match.
std::unique_ptr<TaskHandler> recognise_dense(const Recognition& seen) {
  if (!seen.takes_images) return nullptr;
  SourceModel& source = seen.source;
  Settings& settings = seen.settings;
  const Graph& graph = source.model.graph;
  std::vector<DenseHead> heads =
      maps_among(graph, seen.outputs, source.how.size(), source.how.model_takes_nhwc);
  if (heads.empty() && seen.is_asked)
    throw InputError(
        "task dense needs outputs with values for each pixel, and '{}' {} or another has none; use "
        "task=distill",
        graph.outputs[0].name, graph.outputs[0].shape_text());
  if (heads.empty()) return nullptr;
  const Names roles = roles_in(seen.listing(true));
  const bool crops = settings.is("data.resize", "crop");
  const bool looks_it = !roles.empty() || (looks_like_segmenter(heads) && !crops);
  if (!seen.is_wanted || (!seen.is_asked && !looks_it)) return nullptr;
  name_heads(heads, graph, roles, settings);
  settings.fill("data.resize", "stretch");
  if (crops)
    throw InputError(
        "data.resize=crop would leave a part of each map out; use stretch or letterbox");
  if (const auto first = std::ranges::find(heads, MapKind::segmentation, &DenseHead::kind);
      first != heads.end()) {
    seen.take_classes(first->class_count());
    first->classes = source.classes;
  }
  if (std::ranges::count(heads, MapKind::depth, &DenseHead::kind) > 0) fill_depth_scale(settings);
  return std::make_unique<DenseModel>(std::move(heads));
}

std::optional<Sought> seek_maps(const Graph& /*graph*/, const Job& job, bool is_asked) {
  if (!is_asked && !is_list_file(job.data)) return std::nullopt;
  Sought sought{.maps = true};
  for (const DenseHead& head : listed_heads(job.settings)) {
    if (head.name != name_of(head.kind)) sought.heads.push_back(head.name);
  }
  return sought;
}

Size size_for_maps(Size first, bool alike) {
  constexpr std::int64_t kLongest = 512;
  constexpr std::int64_t kStep = 16;
  const std::int64_t longest = std::min(kLongest, first.longest());
  const auto side = [&](std::int64_t own) {
    return std::max(kStep, (own * longest / first.longest() + kStep / 2) / kStep * kStep);
  };
  if (!alike) return {side(first.longest()), side(first.longest())};
  return first.longest() <= kLongest ? first : Size{side(first.height), side(first.width)};
}

void describe_dense(Building& building) {
  building.fill_from_images(open_dataset(building.listing, {}, false), size_for_maps);
  describe_heads(building);
}

}  // namespace

TaskRow dense_row() {
  return {.name = "dense",
          .recognise = recognise_dense,
          .seeks = seek_maps,
          .describe_model = describe_dense,
          .implied_by = "dense.heads",
          .takes_two_frames = true};
}

}  // namespace bitflock
