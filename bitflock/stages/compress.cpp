// The search for the cheapest good file. Each candidate is made by the very stages that a recipe
// would run, so the recipe of the winner gives the same bytes.

#include <numeric>

#include "bitflock/stages/inner_journal.h"
#include "bitflock/stages/judge.h"
#include "bitflock/stages/planned_stage.h"
#include "bitflock/stages/pruning.h"
#include "bitflock/stages/quantizing.h"
#include "bitflock/stages/rating.h"
#include "bitflock/tasks/table.h"

namespace bitflock {
namespace {

constexpr const char* kPruned = "pruned model";
constexpr const char* kBest = "best model";
constexpr const char* kBestTwin = "best model in float";

// Inner stages would each say again what has been said of the model and its data.
class SaidOnce : public Progress {
 public:
  explicit SaidOnce(Progress& outer) : outer_(outer) {}

  void note(std::string_view text) override {
    if (said_.emplace(text).second && !is_muted) outer_.note(text);
  }
  void begin(std::string_view activity, std::int64_t total, std::int64_t done) override {
    outer_.begin(activity, total, done);
  }
  void count_in(std::string_view unit) override { outer_.count_in(unit); }
  void advance(std::int64_t done, std::string_view detail) override {
    outer_.advance(done, detail);
  }

  bool is_muted = false;

 private:
  Progress& outer_;
  std::set<std::string> said_;
};

void resolve_compress(StageContext& context) {
  context.require_float_input("give the float model");
  resolve_pruning(context);
  Settings& settings = context.work.job.settings;
  if (!has_caps(settings) && task_of(settings).reads_outputs) settings.fill("quant.max_drop", "1");
  require_metric_for_max_drop(settings);
  settings.fill("data.augment", context.work.handler().defaults().augment);
  settings.fill("quant.judge_images", std::to_string(images_to_hold_out(context, true)));
  resolve_quantizing(context);
}

class CompressStage : public Stage {
 public:
  explicit CompressStage(const StageContext& context)
      : context_(context), voice_(context.progress), macs_(multiply_adds_in(context, whole())) {
    goal_ = goal_of(context.settings());
    // So that settings which these would refuse are refused now.
    open({1, Means::qat}, context.earlier);
    if (goal_.tries > 0 && goal_.narrowest < 1)
      first_pruning_ = open({goal_.narrowest, Means::pruning}, context.earlier);
  }

  Graph make(StageJournal& journal) override {
    InnerJournal inner(journal, context_.fleet);
    Outcome& outcome = journal.outcome();
    outcome.baseline_macs = macs_;
    for (const Json& stored : outcome.candidates) tried_.push_back(Candidate::from(stored));
    first_cost_ = cost_of(whole(), macs_);
    while (const std::optional<Attempt> attempt = next()) {
      tried_.push_back(try_out(*attempt, inner, journal));
      outcome.candidates.push_back(tried_.back().stored());
      inner.end_stage();
    }
    const Candidate* best = goal_.best_of(tried_);
    if (best == nullptr) refuse();
    outcome.candidates[best - tried_.data()]["chosen"] = true;
    outcome.macs = best->macs;
    context_.progress.note("chosen: " + best->attempt.text());
    twin_ = best->attempt.keep < 1 ? inner.get(kBestTwin) : whole();
    return inner.get(kBest);
  }
  [[nodiscard]] const Training* training() const override {
    return first_pruning_ ? first_pruning_->training() : nullptr;
  }
  [[nodiscard]] std::int64_t repeats() const override { return first_pruning_ ? goal_.tries : 1; }
  [[nodiscard]] std::optional<Graph> float_twin() const override { return twin_; }

 private:
  [[nodiscard]] const Graph& whole() const { return context_.input().graph; }

  [[nodiscard]] Goal goal_of(const Settings& settings) const {
    Goal goal{.seeks_least_cost = settings.has("quant.max_drop") || !has_caps(settings),
              .narrowest = least_keep(context_),
              .tries = settings.integer("compress.tries"),
              .mixes_precision = settings.has("quant.max_drop") || settings.boolean("quant.guard")};
    if (settings.has("compress.max_bytes"))
      goal.most_bytes = settings.integer("compress.max_bytes");
    if (!settings.has("compress.max_macs") || settings.integer("compress.max_macs") >= macs_)
      return goal;
    const std::int64_t most = settings.integer("compress.max_macs");
    goal.widest = std::floor(1e4 * static_cast<double>(most) / static_cast<double>(macs_)) / 1e4;
    if (goal.tries == 0)
      throw InputError("compress.max_macs={} needs pruning, which compress.tries=0 rules out",
                       most);
    if (goal.widest < goal.narrowest)
      throw InputError(
          "compress.max_macs={} is out of reach: pruning leaves at least {:.0f} of the model's {}",
          most, std::ceil(goal.narrowest * static_cast<double>(macs_)), macs_);
    return goal;
  }

  // A dry run goes through one pruning and one calibration.
  [[nodiscard]] std::optional<Attempt> next() const {
    if (!work_.job.dry_run) return goal_.next_after(tried_);
    const double keep = first_pruning_ ? std::clamp(0.5, goal_.narrowest, goal_.widest) : 1;
    if (tried_.empty() && keep < 1) return Attempt{keep, Means::pruning};
    if (!tried_.empty() && tried_.back().attempt.means != Means::pruning) return std::nullopt;
    return Attempt{keep, Means::calibration};
  }

  [[nodiscard]] Job job_for(const Attempt& attempt) const {
    Job job = work_.job;
    job.given.clear();
    Settings& settings = job.settings;
    settings.set("prune.keep", fmt::format("{}", attempt.keep));
    if (attempt.means != Means::mixed_precision) {
      settings.forget("quant.max_drop");
      settings.set("quant.guard", "false");
    }
    job.command = "calibrate";
    if (attempt.means == Means::pruning) {
      job.command = "prune";
      job.is_final = false;
    } else if (attempt.means == Means::qat) {
      job.command = "qat";
      // These were meant for the recovery from pruning.
      for (const char* key : {"train.lr", "train.layerwise"}) settings.forget(key);
      for (const char* key : {"train.steps", "train.epochs"}) {
        if (settings.has(key) && settings.integer(key) == 0) settings.forget(key);
      }
    } else if (settings.has("quant.max_drop") && attempt.keep < 1 && !work_.teacher) {
      // It counts from the pruned model, which has used up a part.
      const Rating used = tried_[tried_.size() - 2].rating.value_or(Rating{});
      const double left = std::min(used.spare, settings.real("quant.max_drop"));
      settings.set("quant.max_drop", fmt::format("{:.2f}", left));
    }
    return job;
  }

  std::unique_ptr<PlannedStage> open(const Attempt& attempt, const std::optional<Handover>& input) {
    voice_.is_muted = true;
    auto stage = std::make_unique<PlannedStage>(job_for(attempt), input, context_.inputs, voice_);
    voice_.is_muted = false;
    return stage;
  }

  // Where the target has tables of costs, the geometric mean of their times.
  [[nodiscard]] double cost_of(const Graph& graph, std::int64_t macs) const {
    const std::vector<double> times = expected_latency(work_, graph, context_.fleet).milliseconds;
    if (times.empty()) return static_cast<double>(std::max<std::int64_t>(macs, 1));
    return std::pow(std::reduce(times.begin(), times.end(), 1.0, std::multiplies()),
                    1 / static_cast<double>(times.size()));
  }

  Candidate try_out(const Attempt& attempt, InnerJournal& inner, StageJournal& journal) {
    context_.progress.note("trying " + attempt.text());
    const bool prunes = attempt.means == Means::pruning;
    const bool follows_pruning = attempt.keep < 1 && !prunes;
    const std::unique_ptr<PlannedStage> stage =
        open(attempt, follows_pruning ? Handover{inner.get(kPruned)} : context_.earlier);
    PlannedStage::Product product;
    try {
      product = stage->make(inner);
    } catch (const NoGoodResult& error) {
      if (work_.job.dry_run) throw;
      context_.progress.note(fmt::format("{} has failed: {}", attempt.text(), error.what()));
      return {attempt};
    }
    const Graph& graph = prunes ? product.shipped.graph : product.working;
    const std::int64_t macs = inner.outcome().macs;
    Candidate made{attempt, rater_.rate(product.shipped, attempt.keep < 1), macs,
                   std::ssize(product.bytes), cost_of(graph, macs) / first_cost_};
    if (work_.job.dry_run) made = {attempt, Rating{}, macs};  // which meets any goal
    tell_of(made);
    if (prunes) inner.put(kPruned, graph);
    std::vector<Candidate> all = tried_;
    all.push_back(made);
    if (goal_.best_of(all) != &all.back()) return made;
    inner.put(kBest, graph);
    std::vector<StageChoice> recipe = {stage->choice()};
    if (follows_pruning) {
      inner.put(kBestTwin, inner.get(kPruned));
      recipe.insert(recipe.begin(),
                    open({attempt.keep, Means::pruning}, context_.earlier)->choice());
    }
    journal.write_best(product.bytes, stage->companions_of(product), recipe);
    return made;
  }

  void tell_of(const Candidate& made) const {
    const Rating rating = made.rating.value_or(Rating{});
    context_.progress.note(fmt::format(
        "{}: a drop of {:.2f}{}, at {:.2f} of the cost and {} bytes", made.attempt.text(),
        rating.drop, made.is_accurate() ? "" : ", which is too much", made.cost, made.bytes));
  }

  [[noreturn]] void refuse() const {
    const Settings& settings = context_.settings();
    const Candidate& last = tried_.back();
    if (last.attempt.means == Means::calibration && last.bytes > goal_.most_bytes)
      throw NoGoodResult(
          "compress.max_bytes={} cannot be met: after {}, the file has {} bytes; allow more, or "
          "give a lower quant.weight_bits",
          goal_.most_bytes, last.attempt.text(), last.bytes);
    std::string advice = "allow more";
    if (has_caps(settings)) advice += ", or raise compress.max_bytes or compress.max_macs";
    if (settings.has("quant.max_drop"))
      throw NoGoodResult("quant.max_drop={} cannot be met on {} held-out images, up to {}; {}",
                         settings.real("quant.max_drop"), context_.judged.size(),
                         last.attempt.text(), advice);
    throw NoGoodResult("no candidate is close to the float model, up to {}; {}",
                       last.attempt.text(),
                       has_caps(settings) ? "raise compress.max_bytes or compress.max_macs"
                                          : "try another quant.target");
  }

  const StageContext& context_;
  const Workspace& work_ = context_.work;
  SaidOnce voice_;
  std::int64_t macs_;
  Goal goal_;
  Rater rater_{context_};
  std::unique_ptr<PlannedStage> first_pruning_;  // which tells how long one takes
  double first_cost_ = 1;
  std::vector<Candidate> tried_;
  std::optional<Graph> twin_;
};

}  // namespace

StageRow compress_row() {
  std::vector<Effort> efforts = calibration_efforts();
  efforts.push_back(pruning_effort());
  return {
      .name = "compress",
      .role = {.compresses = true},
      .resolve = resolve_compress,
      .plan = plan_as<CompressStage>,
      .quantizes = true,
      .searches = true,
      .efforts = efforts,
      .topics =
          "running scoring quantizing training float-training quantized-training pruning "
          "searching",
      .help = "Find the cheapest file that is still accurate, by pruning and quantization",
      .example = "model.onnx --data images --out run",
      .usual = {{"quant.max_drop=0.5", "The points that it may lose (1)"},
                {"quant.target=openvino", "Or onnxruntime (default), tensorrt, tidl, litert, qnn"},
                {"compress.max_bytes=2MB", "Instead, the most accurate file within this size"},
                {"compress.tries=2", "How many widths are tried, which bounds the time (3)"}}};
}

}  // namespace bitflock
