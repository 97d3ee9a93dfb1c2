#include "bitflock/commands/pipeline.h"

#include "bitflock/commands/unused_settings.h"
#include "bitflock/fleet/console.h"
#include "bitflock/fleet/worker.h"
#include "bitflock/report/run_reporter.h"

namespace bitflock {
namespace {

std::string run_in(RunJournal& journal, Recipe recipe, const Settings::Changes& given, Fleet& fleet,
                   Progress& progress) {
  const auto mend = [&, data = recipe.data](Listing& listing, const std::string& path, bool skips) {
    StandIns& stand_ins = journal.stand_ins();
    return path == data ? stand_ins.fill(listing, path, skips, fleet) : stand_ins.in_use();
  };
  Pipeline pipeline(
      std::move(recipe), journal.is_reopened() ? Pipeline::Mode::resumed : Pipeline::Mode::fresh,
      Inputs(fleet, std::bind_front(&RunJournal::witness, &journal), mend), progress, given);
  pipeline.plan(!journal.is_reopened(), journal.stage());
  require_effective(given, pipeline.recipe().stages);
  return pipeline.run(journal);
}

std::string resume(RunJournal& journal, Fleet& fleet, Progress& progress) {
  const std::string finished = journal.complete_finished();
  return finished.empty() ? run_in(journal, journal.reopen(), {}, fleet, progress) : finished;
}

}  // namespace

std::unique_ptr<PlannedStage> Pipeline::open(std::size_t index, const Settings& settings,
                                             const std::optional<Handover>& earlier,
                                             Progress& progress) {
  const auto makes_model = [](const Recipe::Stage& any) {
    return stage_named(any.name).makes_model();
  };
  const Job job{.command = recipe_.stages[index].name,
                .model = recipe_.model,
                .data = recipe_.data,
                .dry_run = mode_ == Mode::dry,
                .role = stage_named(recipe_.stages[index].name).role,
                .trains = std::ranges::any_of(recipe_.stages, makes_model),
                .is_resumed = mode_ == Mode::resumed,
                .is_final = recipe_.is_final(index),
                .given = given_,
                .settings = settings};
  try {
    return std::make_unique<PlannedStage>(job, earlier, inputs_, progress);
  } catch (const InputError& error) {
    if (recipe_.stages.size() == 1) throw;
    throw InputError("in stage {} ({}): {}", index + 1, job.command, error.what());
  }
}

void Pipeline::plan(bool looks_at_images, std::size_t next) {
  set_limits(fleet_, Limits::of(recipe_.stages[next].settings));
  for (const Recipe::Stage& stage : recipe_.stages)
    fleet_.require_same("the settings", [&] { return stage.settings.facts(); });
  std::optional<Handover> stand_in;
  std::set<std::vector<std::optional<Settings::Value>>> checked;
  Progress silence;
  for (std::size_t index = 0; index < recipe_.stages.size(); ++index) {
    const bool runs_next = index == 0 && next == 0;
    Settings& settings = recipe_.stages[index].settings;
    std::unique_ptr<PlannedStage> stage =
        open(index, settings, stand_in, runs_next ? progress_ : silence);
    settings = stage->settings();
    const std::vector scored = {settings.find("data.val"), settings.find("eval.split"),
                                settings.find("eval.images")};
    if (looks_at_images && checked.insert(scored).second) stage->check_images(progress_);
    stand_in = stage->stand_in();
    extents_.push_back(stage->extent());
    if (runs_next) first_ = std::move(stage);
  }
  if (looks_at_images) first_->check_preprocessing(progress_);
}

std::string Pipeline::run(RunJournal& journal) {
  try {
    journal.start(recipe_, inputs_.skipped(), run_reporter(fleet_.threads(), progress_));
    while (true) {
      const Handover result = run_stage(journal);
      if (journal.stage() + 1 == recipe_.stages.size()) return journal.finish();
      journal.next_stage(result);
    }
  } catch (const std::exception& error) {
    if (dynamic_cast<const NoGoodResult*>(&error) != nullptr) set_advice("");
    journal.abandon(error);
    throw;
  }
}

Handover Pipeline::run_stage(RunJournal& journal) {
  const std::size_t index = journal.stage();
  const auto& [name, settings] = recipe_.stages[index];
  set_limits(fleet_, Limits::of(settings));
  if (recipe_.stages.size() > 1)
    progress_.note(fmt::format("stage {} of {}: {}", index + 1, recipe_.stages.size(), name));
  const std::unique_ptr<PlannedStage> stage =
      first_ ? std::move(first_) : open(index, settings, journal.handover(), progress_);
  return stage->run(journal);
}

Recipe recipe_of(const Job& job, Fleet& fleet) {
  const auto read = [&](const fs::path& path) {
    return fleet.once([&] { return Recipe::read(path); });
  };
  Recipe recipe = job.command == "run" ? Recipe::parse(read(job.recipe), job.recipe, job, read)
                                       : Recipe{job.model, job.data, {{job.command, job.settings}}};
  require_read(job.given, recipe.stages, recipe.model);
  return recipe;
}

std::string start_run(const Job& job, const Recipe& recipe, Fleet& fleet, Progress& progress,
                      const std::optional<ExpectedInputs>& expected) {
  RunJournal journal(job, fleet, progress);
  journal.claim(recipe);
  if (expected) journal.expect(*expected);
  return run_in(journal, recipe, job.given, fleet, progress);
}

std::string resume_run(const Job& job, Fleet& fleet, Progress& progress) {
  RunJournal journal(job, fleet, progress);
  return resume(journal, fleet, progress);
}

std::string run_stages(const Job& job, Fleet& fleet, Progress& progress) {
  if (job.dry_run) return dry_run(job, fleet, progress);
  if (!job.sweeps.empty()) return start_sweep(job, fleet, progress);
  if (RunJournal journal(job, fleet, progress); journal.was_begun_by_this_command())
    return resume(journal, fleet, progress);
  return start_run(job, recipe_of(job, fleet), fleet, progress);
}

std::string run_resume(const Job& job, Fleet& fleet, Progress& progress) {
  return is_sweep(job.out, fleet) ? resume_sweep(job, fleet, progress)
                                  : resume_run(job, fleet, progress);
}

}  // namespace bitflock
