#include "bitflock/codec/distributions.h"
#include "bitflock/codec/quality.h"
#include "bitflock/codec/tables.h"
#include "bitflock/tasks/codec/codec.h"
#include "bitflock/tasks/metadata.h"
#include "bitflock/tasks/table.h"
#include "bitflock/zoo/codecs.h"

namespace bitflock {
namespace {

// CompressAI's, by quality.
constexpr std::array kSquaredErrorLambdas = {"0.0018", "0.0035", "0.0067", "0.013",
                                             "0.025",  "0.0483", "0.0932", "0.18"};
constexpr std::array kSsimLambdas = {"2.4",   "4.58", "8.73",   "16.64",
                                     "31.73", "60.5", "115.37", "220"};

bool by_ssim(const Settings& settings) { return settings.text("codec.metric") == "ms-ssim"; }

void fill_loss(Settings& settings, Settings stored) {
  stored.fill("codec.metric", "mse");
  settings.fill("codec.metric", stored.text("codec.metric"));
  if (!settings.has("codec.quality") && stored.has("codec.lambda") &&
      by_ssim(stored) == by_ssim(settings))
    settings.fill("codec.lambda", stored.spelled("codec.lambda"));
  settings.fill("codec.quality", "3");
  settings.fill("codec.lambda", (by_ssim(settings) ? kSsimLambdas : kSquaredErrorLambdas)
                                    .at(settings.integer("codec.quality") - 1));
}

Graph build_for(Job& job) {
  Settings& settings = job.settings;
  const auto kind = static_cast<CodecKind>(
      std::ranges::find(kCodecNames, job.model.substr(kZooPrefix.size())) - kCodecNames.begin());
  const CodecWidths usual = usual_widths(kind, settings.integer("codec.quality"));
  settings.fill("codec.widths", fmt::format("[{},{}]", usual.inner, usual.latents));
  const Ints widths = settings.list<std::int64_t>("codec.widths");
  if (widths.size() != 2)
    throw InputError("setting codec.widths must be [N,M], not {}",
                     settings.spelled("codec.widths"));
  return build_codec(kind, {widths[0], widths[1]}, initial_key(settings));
}

void fix(Settings& settings, const char* key, const char* value) {
  settings.fill(key, value);
  if (settings.value(key) != Settings::parse(key, value))
    throw InputError("a codec takes {}={}, not {}", key, value, settings.spelled(key));
}

Preprocessing crops_for(CodecKind kind, at::Device device, Settings& settings) {
  for (const auto& [key, value] : {std::pair{"task", "codec"},
                                   {"data.channels", "rgb"},
                                   {"data.mean", "0"},
                                   {"data.std", "1"},
                                   {"data.resize", "none"},
                                   {"data.crop_ratio", "1"},
                                   {"train.head", "keep"},
                                   {"train.batch_norm", "keep"},
                                   {"train.distill", "0"}})
    fix(settings, key, value);
  if (settings.has("train.teacher"))
    throw InputError("a codec learns from its images, and takes no train.teacher");
  settings.fill("data.size", "256");
  Preprocessing how = Preprocessing::of(settings);
  if (how.height % side_multiple(kind) != 0 || how.width % side_multiple(kind) != 0)
    throw InputError("data.size={} does not fit this codec, whose crops' sides are multiples of {}",
                     settings.spelled("data.size"), side_multiple(kind));
  if (by_ssim(settings) && std::min(how.height, how.width) < kLeastSsimSide)
    throw InputError("codec.metric=ms-ssim needs a data.size of at least {}", kLeastSsimSide);
  settings.fill("train.batch", "16");
  constexpr std::int64_t kSlicePixels = 1 << 16;
  const std::int64_t quarter = (settings.integer("train.batch") + 3) / 4;
  settings.fill(
      "train.slice",
      std::to_string(device.is_cpu() ? std::clamp<std::int64_t>(
                                           kSlicePixels / how.height / how.width, 1, quarter)
                                     : quarter));
  return how;
}

std::vector<Trainable> trainable_parameters(const Graph& codec, const Names& frozen) {
  Names names = codec_parameters(codec);
  const Node none{.name = "."};
  for (const std::string& pattern : frozen) {
    const auto is_named = [&](const std::string& name) { return names_layer(pattern, none, name); };
    if (std::erase_if(names, is_named) == 0)
      throw InputError(
          "train.freeze: '{}' matches none of the codec's weights that are left, such as g_a or "
          "h_s.0",
          pattern);
  }
  if (names.empty()) throw InputError("train.freeze leaves no weight to train");
  std::vector<Trainable> trainable;
  for (const std::string& name : names) trainable.push_back({name, name.ends_with(".weight")});
  return trainable;
}

class ImageCodec : public TaskHandler {
 public:
  [[nodiscard]] TaskDefaults defaults() const override {
    return {.epochs = "100",
            .clip = "1",
            .preset = TrainingPreset{.stream = 4,
                                     .adamw = {"0.0001", "0"},
                                     .sgd = {"0.0001", "0"},
                                     .may_skip = true,
                                     .bfloat16_on_cpu = true},
            .against_mosaic = "task codec does not take"};
  }
  Dataset match_data(const Matching& matching) override {
    if (matching.listing.arrays)
      throw InputError("a codec takes images, but '{}' holds arrays", matching.job.data);
    return TaskHandler::match_data(matching);
  }

  [[nodiscard]] std::unique_ptr<Task> task(const SourceModel& /*source*/,
                                           const Settings& settings) const override {
    return codec_task(settings.real("codec.lambda"), by_ssim(settings));
  }
  [[nodiscard]] std::optional<TrainingForm> training_form(const Graph& graph,
                                                          const Settings& settings) const override {
    const auto result = [graph](const Graph& trained) {
      Graph learnt = graph;
      for (const std::string& name : codec_parameters(graph))
        learnt.initializers[name] = trained.initializers.at(name);
      return with_tables(with_fitted_quantiles(std::move(learnt)));
    };
    return TrainingForm{bitflock::training_form(graph),
                        trainable_parameters(graph, settings.list<std::string>("train.freeze")),
                        result, graph.metadata.contains(kTablesKey)};
  }

  [[nodiscard]] Metrics score(const ScoreRequest& request) const override {
    return score_codec(request);
  }
  [[nodiscard]] std::string predict(const PredictRequest& request) const override {
    return predict_codec(request);
  }
  [[nodiscard]] Illustrations illustrate(const IllustrateRequest& request) const override {
    return illustrate_codec(request);
  }
};

std::optional<SourceModel> open_codec(Job& job, const Graph& given, Fleet& fleet) {
  Settings& settings = job.settings;
  const bool is_built_in = given.nodes.empty() && job.model.starts_with(kZooPrefix) &&
                           std::ranges::count(kCodecNames, job.model.substr(kZooPrefix.size())) > 0;
  if (!is_codec(given) && !is_built_in) {
    if (settings.is("task", "codec") || settings.is("data.resize", "none"))
      throw InputError("task codec and data.resize=none need a codec, such as zoo:mbt2018-mean");
    return std::nullopt;
  }
  if (job.role.compresses)
    throw InputError("{} does not take a codec, whose coding is in integers already", job.command);
  Settings stored;
  if (!is_built_in) fill_from_metadata(stored, given);
  fill_loss(settings, stored);
  const Graph graph = is_built_in ? build_for(job) : given;
  fill_from_metadata(stored, graph);
  for (const char* key : {"data.white", "quant.target"}) {
    if (stored.has(key)) settings.fill(key, stored.spelled(key));
  }
  return SourceModel{.model = {graph, runtime_for(settings, fleet)},
                     .handler = std::make_shared<ImageCodec>(),
                     .how = crops_for(codec_kind(graph), fleet.device(), settings),
                     .basis = {Basis::Kind::own_file},
                     .caption = "codec: " + graph.metadata.at(kCodecKey)};
}

}  // namespace

TaskRow codec_row() {
  return {.name = "codec",
          .recognise = [](const Recognition&) { return std::unique_ptr<TaskHandler>(); },
          .open = open_codec,
          .is_self_supervised = true};
}

}  // namespace bitflock
