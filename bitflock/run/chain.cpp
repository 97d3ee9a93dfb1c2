// The commands that run stages, one after the other, in a run folder.

#include <set>

#include "bitflock/fleet/console.h"
#include "bitflock/fleet/worker.h"
#include "bitflock/run/commands.h"
#include "bitflock/run/stage.h"

namespace bitflock {
namespace {

class Chain {
 public:
  Chain(Recipe recipe, RunJournal& journal, Fleet& fleet, Progress& progress)
      : recipe_(std::move(recipe)),
        journal_(journal),
        fleet_(fleet),
        progress_(progress),
        inputs_(fleet, std::bind_front(&RunJournal::witness, &journal)) {}

  std::string run(bool check_images) {
    plan(check_images);
    try {
      journal_.start(recipe_);
      while (true) {
        const Handover result = run_stage();
        if (journal_.stage() + 1 == recipe_.stages.size()) return journal_.finish();
        journal_.next_stage(result);
      }
    } catch (const std::exception& error) {
      if (dynamic_cast<const Diverged*>(&error) != nullptr) set_advice("");
      journal_.abandon(as_error(error).exit_status());
      throw;
    }
  }

 private:
  std::unique_ptr<Stage> open(std::size_t index, const std::optional<Handover>& earlier,
                              Progress& progress) {
    const Recipe::Stage& stage = recipe_.stages[index];
    const Job job{.command = stage.name,
                  .model = recipe_.model,
                  .data = recipe_.data,
                  .settings = stage.settings};
    const bool trains =
        std::ranges::any_of(recipe_.stages, [](const auto& any) { return any.name != "eval"; });
    try {
      return std::make_unique<Stage>(job, earlier, trains, inputs_, progress);
    } catch (const InputError& error) {
      if (recipe_.stages.size() == 1) throw;
      throw InputError("in stage {} ({}): {}", index + 1, stage.name, error.what());
    }
  }

  // A mistake in the last stage shows before the first has run, and the recipe that is written
  // holds every value that will be used.
  void plan(bool check_images) {
    set_limits(fleet_, Limits::of(recipe_.stages[journal_.stage()].settings));
    for (const Recipe::Stage& stage : recipe_.stages)
      fleet_.require_same("the settings", [&] { return stage.settings.facts(); });
    std::optional<Handover> stand_in;
    std::set<std::vector<std::optional<Settings::Value>>> checked;
    Progress silence;
    for (std::size_t index = 0; index < recipe_.stages.size(); ++index) {
      const bool runs_next = index == 0 && journal_.stage() == 0;
      std::unique_ptr<Stage> stage = open(index, stand_in, runs_next ? progress_ : silence);
      const Settings& settings = recipe_.stages[index].settings = stage->settings();
      const std::vector scored = {settings.find("data.val"), settings.find("eval.split"),
                                  settings.find("eval.images")};
      if (check_images && checked.insert(scored).second) stage->check_images(progress_);
      stand_in = stage->stand_in();
      if (runs_next) first_ = std::move(stage);
    }
  }

  Handover run_stage() {
    const std::size_t index = journal_.stage();
    set_limits(fleet_, Limits::of(recipe_.stages[index].settings));
    if (recipe_.stages.size() > 1) {
      progress_.note(fmt::format("stage {} of {}: {}", index + 1, recipe_.stages.size(),
                                 recipe_.stages[index].name));
    }
    const std::unique_ptr<Stage> stage =
        first_ ? std::move(first_) : open(index, journal_.handover(), progress_);
    return stage->run(journal_);
  }

  Recipe recipe_;
  RunJournal& journal_;
  Fleet& fleet_;
  Progress& progress_;
  Inputs inputs_;
  std::unique_ptr<Stage> first_;  // planned on its real input, so it need not be opened again
};

std::string resume(const Job& job, RunJournal& journal, Fleet& fleet, Progress& progress) {
  if (journal.is_finished()) return fmt::format("'{}' is finished; nothing to resume\n", job.out);
  return Chain(journal.reopen(), journal, fleet, progress).run(false);
}

}  // namespace

std::string run_stages(const Job& job, Fleet& fleet, Progress& progress) {
  RunJournal journal(job, fleet, progress);
  if (journal.was_begun_by_this_command()) return resume(job, journal, fleet, progress);
  const Recipe recipe =
      job.command == "run"
          ? Recipe::parse(fleet.once([&] { return Recipe::read(job.recipe); }), job.recipe, job)
          : Recipe{job.model, job.data, {{job.command, job.settings}}};
  journal.claim(recipe);
  return Chain(recipe, journal, fleet, progress).run(true);
}

std::string run_resume(const Job& job, Fleet& fleet, Progress& progress) {
  RunJournal journal(job, fleet, progress);
  return resume(job, journal, fleet, progress);
}

}  // namespace bitflock
