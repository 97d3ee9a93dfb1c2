// Product quantization: clustering, and then fine-tuning of the codewords.

#include "bitflock/codebook/clustering.h"
#include "bitflock/codebook/tuning.h"
#include "bitflock/graph/codebooks.h"
#include "bitflock/stages/judge.h"
#include "bitflock/stages/stage.h"
#include "bitflock/stages/training_plan.h"
#include "bitflock/train/phases.h"

namespace bitflock {
namespace {

constexpr TrainingPreset kCodebookPreset{.stream = 3,
                                         .adamw = {"0.002", "0"},
                                         .sgd = {"0.001", "0"},
                                         .epochs = 8,
                                         .most_steps = 5000,
                                         .may_skip = true,
                                         .distills = true,
                                         .bfloat16_on_cpu = true};

// Each holds its activations in memory, twice.
constexpr std::int64_t kRefreshImages = 64;

struct CodebookOptions {
  Key key;
  std::int64_t images;
  std::int64_t iterations;
  bool is_annealed;
  bool by_output_error;
  bool permutes;
  bool refreshes;
  Schedule for_each_layer;

  static CodebookOptions of(const Settings& settings) {
    return {Key(settings.integer("seed")).with(Purpose::cluster),
            settings.integer("codebook.images"),
            settings.integer("codebook.iterations"),
            settings.is("codebook.clustering", "annealed"),
            settings.is("codebook.error", "output"),
            settings.boolean("codebook.permute"),
            settings.boolean("codebook.refresh"),
            Schedule::of(settings, settings.integer("codebook.layer_steps"))};
  }
};

// Its weights, and its bias if it has one of its own.
Names parameters_of(const PlannedLayer& layer, const Graph& graph, const Links& links) {
  const std::string bias = own_bias(*links.producer(layer.output), graph, links);
  return bias.empty() ? Names{layer.weights} : Names{layer.weights, bias};
}

void resolve_codebook(StageContext& context) {
  context.require_float_input("give the float model, and quantize the result");
  if (!context.original) context.original = context.input();
  Settings& settings = context.work.job.settings;
  settings.fill("train.batch_norm", "keep");
  settings.fill("train.layerwise", context.work.handler().defaults().layerwise_for_codebooks);
  resolve_training(context, kCodebookPreset);
}

class CodebookStage : public Stage {
 public:
  explicit CodebookStage(const StageContext& context)
      : context_(context),
        options_(CodebookOptions::of(context.settings())),
        plan_(
            plan_codebooks(context.input().graph, context.settings(),
                           [&](const Graph& graph) { return std::ssize(context.file_of(graph)); })),
        layers_(plan_.clustered()),
        exact_{plan_.graph, context.input().runtime},
        trainer_(context),
        training_(plan_training(context, kCodebookPreset,
                                context.reference().value_or(context.input()))) {
    for (const std::string& note : plan_.notes) context.progress.note(note);
    for (const PlannedLayer& layer : plan_.layers) {
      if (layer.is_exact) trainer_.frozen.add(layer.weights);
    }
  }

  Graph make(StageJournal& journal) override {
    if (layers_.empty()) return plan_.graph;
    if (options_.permutes) {
      exact_.graph = journal.remember("permuted model", [&] {
        return permute_channels(plan_, exact_.runtime, work_.drawn_slices(2), options_.key.with(0),
                                context_.fleet, context_.progress);
      });
    }
    if (training_.teacher && !work_.teacher && !context_.inherits_original)
      training_.teacher->graph = exact_.graph;
    std::vector<std::size_t> tuned;
    const std::int64_t layer_steps = options_.for_each_layer.steps;
    const Links links(exact_.graph);
    for (std::size_t index = 0; index < layers_.size() && layer_steps > 0; ++index) {
      if (!trainer_.frozen.contains(*links.producer(layers_[index].output), layers_[index].weights))
        tuned.push_back(index);
    }
    const std::int64_t steps = training_.schedule.steps;
    Phases phases(exact_.graph, std::ssize(tuned) * layer_steps + steps, context_.fleet, journal);
    cluster(phases);
    for (const std::size_t index : tuned)
      phases.run(layer_steps,
                 [&](Graph graph) { return tune_layer(std::move(graph), index, phases); });
    if (steps > 0)
      phases.run(steps, [&](const Graph& graph) {
        return trainer_.recover(graph, exact_, training_, phases);
      });
    require_alive(context_, phases.graph(), steps);
    return phases.graph();
  }
  [[nodiscard]] const Training* training() const override { return &training_; }
  [[nodiscard]] std::optional<Graph> float_twin() const override {
    return layers_.empty() ? std::nullopt : std::optional(exact_.graph);
  }

 private:
  void cluster(Phases& phases) const {
    Progress& progress = context_.progress;
    Tensors covariances;  // from the first layer on that is still to do
    for (std::int64_t index = 0; index < std::ssize(layers_); ++index) {
      phases.run(0, [&](Graph graph) {
        if (covariances.empty()) {
          covariances =
              options_.by_output_error
                  ? input_covariances(exact_, layers_, work_.drawn_slices(options_.images),
                                      context_.fleet, progress)
                  : Tensors(layers_.size());
          progress.begin("clustering", std::ssize(layers_), index);
          progress.count_in("layers");
        }
        const PlannedLayer& layer = layers_[index];
        set_activity(fmt::format("clustering '{}'", layer.label));
        const KMeansOptions how{layer.size.count, options_.iterations, options_.is_annealed,
                                options_.key.with(index + 1)};
        set_codebook(graph, layer.weights,
                     cluster_layer(exact_.graph, layer, covariances[index], how, context_.fleet));
        progress.advance(index + 1, "");
        return graph;
      });
    }
    if (!options_.refreshes) return;
    phases.run(0, [&](Graph graph) {
      return refresh_statistics(exact_, std::move(graph), layers_,
                                work_.drawn_slices(std::min(options_.images, kRefreshImages)),
                                context_.fleet, progress);
    });
  }

  // The layers behind it are the float model's meanwhile.
  Graph tune_layer(Graph graph, std::size_t index, Journal& journal) const {
    const Links links(exact_.graph);
    Graph student = graph;
    for (std::size_t later = index + 1; later < layers_.size(); ++later) {
      student.codebooks.erase(layers_[later].weights);
      for (const std::string& name : parameters_of(layers_[later], exact_.graph, links))
        student.initializers[name] = exact_.graph.initializers.at(name);
    }
    Training own = training_;
    own.student = {student, trainer_.runtime};
    const Names names = parameters_of(layers_[index], exact_.graph, links);
    for (const std::string& name : names) own.trainable.push_back({name, name == names[0]});
    own.schedule = options_.for_each_layer;
    measure_in_own_sizes(own);
    own.batches.key = own.batches.key.with(static_cast<std::int64_t>(index));
    own.judge = nullptr;
    const Graph tuned = train(own, *work_.task, context_.fleet, context_.progress, journal);
    for (const std::string& name : names) graph.initializers[name] = tuned.initializers.at(name);
    graph.codebooks[names[0]] = tuned.codebooks.at(names[0]);
    return graph;
  }

  const StageContext& context_;
  const Workspace& work_ = context_.work;
  CodebookOptions options_;
  CodebookPlan plan_;
  std::vector<PlannedLayer> layers_;  // that are clustered
  Model exact_;  // the input, with its channels ordered as the codebooks have them
  FloatTrainer trainer_;
  Training training_;
};

}  // namespace

StageRow codebook_row() {
  return {.name = "codebook",
          .role = {.compresses = true},
          .resolve = resolve_codebook,
          .plan = plan_as<CodebookStage>,
          .efforts = {{"codebook.images", 0, {"watching the layers' inputs"}},
                      {"codebook.iterations", 2, {"clustering"}},
                      {"codebook.layer_steps", 1}},
          .topics = "running scoring training float-training clustering",
          .help = "Shrink a model 20 to 40 times by product quantization, then fine-tune it",
          .example = "model.onnx --data images --out run codebook.size=1.5MB",
          .usual = {{"codebook.size=1.5MB", "The most that the file may take"},
                    {"codebook.blocks=large", "Twice as many weights share an index (small)"},
                    {"train.epochs=8", "Length of fine-tuning; 0 skips it"}}};
}

}  // namespace bitflock
