
#include <sys/resource.h>

#include "bitflock/base/text.h"
#include "bitflock/commands/pipeline.h"
#include "bitflock/commands/unused_settings.h"
#include "bitflock/run/sweep_plan.h"

namespace bitflock {
namespace {

constexpr std::int64_t kSteps = 2;  // the first warms up

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Takes the journal's place, and times each activity.
class Rehearsal : public StageJournal, public Progress {
 public:
  Outcome& outcome() override { return outcome_; }
  Graph remember(const std::string& name, const std::function<Graph()>& make) override {
    if (!graphs_.contains(name)) graphs_[name] = make();
    return graphs_[name];
  }
  void log(const StepRecord& record) override { steps.push_back(record); }
  [[nodiscard]] bool checkpoint_due(std::int64_t /*step*/) const override { return false; }
  void save_training(State /*state*/) override {}
  State take_saved_training() override { return {}; }

  void begin(std::string_view activity, std::int64_t /*total*/, std::int64_t /*done*/) override {
    activity_ = activity;
    since_ = now();
  }
  void advance(std::int64_t /*done*/, std::string_view /*detail*/) override {
    const double before = std::exchange(since_, now());
    seconds[activity_] += since_ - before;
  }

  std::vector<StepRecord> steps;
  std::map<std::string, double> seconds;

 private:
  Outcome outcome_;
  std::map<std::string, Graph> graphs_;
  std::string activity_;
  double since_ = 0;
};

// The last is that of scoring.
std::vector<Effort> efforts_of(const std::string& stage) {
  std::vector<Effort> efforts = stage_named(stage).efforts;
  efforts.push_back({"eval.images", 0, {"scoring"}});
  return efforts;
}

Settings shortened(const Settings& full, const std::vector<Effort>& efforts,
                   const PlannedStage::Extent& extent) {
  Settings::Changes changes;
  for (const SettingSpec& spec : setting_specs())
    changes[std::string(spec.key)] = full.find(spec.key);
  for (const char* key :
       {"train.epochs", "train.keep", "train.schedule", "train.stop_patience", "quant.max_drop"})
    changes.erase(key);
  changes["train.steps"] = std::min(extent.steps, kSteps);
  changes["quant.guard"] = false;
  for (const Effort& effort : efforts)
    changes[effort.key] = std::min(full.integer(effort.key),
                                   effort.brief > 0 ? effort.brief : full.integer("train.batch"));
  return Settings(changes);
}

// The time of the whole stage, from what its `brief` form took.
double seconds_for(const Settings& full, const Settings& brief, const std::vector<Effort>& efforts,
                   const PlannedStage::Extent& extent, const Rehearsal& timed, double took) {
  double extra_step_factor = 0;
  for (const Effort& effort : efforts) {
    const std::int64_t images =
        &effort == &efforts.back() ? extent.scored_images : extent.training_images;
    const auto amount = [&](const Settings& settings) {
      const std::int64_t most = effort.brief > 0 ? INT64_MAX : std::max<std::int64_t>(images, 1);
      return static_cast<double>(std::clamp<std::int64_t>(settings.integer(effort.key), 1, most));
    };
    const double more = amount(full) / amount(brief) - 1;
    if (effort.activities.empty()) extra_step_factor = more;
    for (const std::string& activity : effort.activities)
      took += timed.seconds.contains(activity) ? more * timed.seconds.at(activity) : 0;
  }
  const std::int64_t extra_steps = std::ssize(timed.steps) - brief.integer("train.steps");
  for (std::int64_t i = 0; i < std::ssize(timed.steps); ++i)
    took += timed.steps[i].seconds * (i < extra_steps ? extra_step_factor : -1);
  if (extent.steps == 0) return took;
  const StepRecord& last = timed.steps.back();
  return took +
         last.seconds * static_cast<double>(extent.step_images) / static_cast<double>(last.images);
}

// Of the decoded images that training would keep.
std::int64_t cache_bytes(const Settings& settings, const PlannedStage::Extent& extent) {
  if (extent.step_images <= extent.training_images) return 0;
  const std::int64_t most = settings.integer("data.cache") << 20U;
  return extent.training_images > most / extent.image_bytes
             ? most
             : extent.training_images * extent.image_bytes;
}

std::int64_t peak_memory(Fleet& fleet) {
  std::int64_t peak = 0;
  for (const auto& [worker, bytes] : fleet.ask_each([] {
         rusage usage{};
         ::getrusage(RUSAGE_SELF, &usage);
         return std::to_string(usage.ru_maxrss * 1024);
       }))
    peak = std::max<std::int64_t>(peak, std::stoll(bytes));
  return peak;
}

void require_usable_folder(const Job& job, const Recipe& recipe, Fleet& fleet, Progress& progress) {
  RunJournal(job, fleet, progress).claim(recipe);
  fleet.once([&] {
    std::error_code unreadable;
    fs::path nearest = fs::absolute(job.out);
    while (!fs::exists(nearest, unreadable) && nearest.has_relative_path())
      nearest = nearest.parent_path();
    if (!fs::is_directory(nearest, unreadable) || ::access(nearest.c_str(), W_OK) != 0)
      throw InputError(
          "cannot use '{}' as the output folder: '{}' is no folder that can be written to", job.out,
          nearest.string());
  });
}

// Adds the run's stages to the `estimate`, and returns them with their settings resolved.
std::vector<Recipe::Stage> rehearse(const Variation& run, const Recipe& recipe, Json& estimate,
                                    Fleet& fleet, Progress& progress) {
  double began = now();
  Pipeline pipeline(recipe, Pipeline::Mode::dry, Inputs(fleet), progress, run.job.given);
  pipeline.plan(true);
  std::optional<Handover> handover;
  for (std::size_t index = 0; index < recipe.stages.size(); ++index) {
    const auto& [name, full] = pipeline.recipe().stages[index];
    const PlannedStage::Extent& extent = pipeline.extents()[index];
    const Settings brief = shortened(full, efforts_of(name), extent);
    progress.note(fmt::format("trying {}", name));
    Rehearsal timed;
    handover = pipeline.open(index, brief, handover, timed)->run(timed);
    const double seconds = static_cast<double>(extent.repeats) *
                           seconds_for(full, brief, efforts_of(name), extent, timed, now() - began);
    began = now();
    Json& stage = estimate["stages"].emplace_back(Json{{"stage", name},
                                                       {"steps", extent.steps * extent.repeats},
                                                       {"seconds", std::round(10 * seconds) / 10},
                                                       {"size_bytes", handover->size_bytes}});
    if (!run.folder.empty()) stage["run"] = run.folder;
    estimate["seconds"] = estimate["seconds"].get<double>() + stage["seconds"].get<double>();
    estimate["memory_bytes"] = std::max(estimate["memory_bytes"].get<std::int64_t>(),
                                        peak_memory(fleet) + cache_bytes(full, extent));
  }
  return pipeline.recipe().stages;
}

std::string text_of(const Json& estimate, const Fleet& fleet) {
  std::vector<Names> rows = {{"stage", "steps", "time", "model (bytes)"}};
  for (const Json& stage : estimate["stages"]) {
    rows.push_back(
        {(stage.contains("run") ? stage.value("run", "") + ": " : "") + stage.value("stage", ""),
         stage["steps"].dump(), clock_time(stage["seconds"]), stage["size_bytes"].dump()});
  }
  return fmt::format(
      "{}about {} with {}, and {} MiB of memory for each worker\nnothing was written\n",
      text_table(rows), clock_time(estimate["seconds"]), fleet.describe(),
      estimate["memory_bytes"].get<std::int64_t>() / (1 << 20));
}

}  // namespace

std::string dry_run(const Job& job, Fleet& fleet, Progress& progress) {
  Json estimate = {{"format", 1}, {"seconds", 0.0}, {"memory_bytes", 0}, {"stages", Json::array()}};
  const std::vector<Variation> runs = variations_of(job);
  std::vector<Recipe::Stage> stages;
  for (const Variation& run : runs) {
    const Recipe recipe = recipe_of(run.job, fleet);
    if (!job.out.empty()) require_usable_folder(job, recipe, fleet, progress);
    if (!job.out.empty()) RunJournal(run.job, fleet, progress).claim(recipe);
    std::ranges::move(rehearse(run, recipe, estimate, fleet, progress), std::back_inserter(stages));
  }
  require_effective(runs.front().job.given, stages);
  return job.json ? json_line(estimate) : text_of(estimate, fleet);
}

}  // namespace bitflock
