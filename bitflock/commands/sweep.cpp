
#include <fmt/ranges.h>

#include "bitflock/base/digest.h"
#include "bitflock/base/text.h"
#include "bitflock/commands/pipeline.h"
#include "bitflock/commands/unused_settings.h"
#include "bitflock/fleet/console.h"
#include "bitflock/report/run_page.h"
#include "bitflock/run/sweep_plan.h"

namespace bitflock {
namespace {

// That of the successor, if there is one.
std::string newest_plan(const fs::path& out, Fleet& fleet) {
  return fleet.once([&] {
    RunFolder folder(out);
    folder.follow();
    return plan_text(folder.path());
  });
}

Names texts_in(const Json& list) {
  Names texts;
  for (const Json& item : list) texts.push_back(item.is_string() ? item.get<std::string>() : "");
  return texts;
}

// Whether the setting can change which files a run reads, or what it finds in them.
bool chooses_inputs(const std::string& key) {
  return key == "task" || key == "data.on_error" || key == "dense.heads" || spec_of(key).is_path();
}

std::string launch_id() { return Launched::of_this_process().value_or(Launched{}).id; }

class Sweep {
 public:
  Sweep(const Job& job, Fleet& fleet, Progress& progress)
      : job_(job), fleet_(fleet), progress_(progress), folder_(job.out) {}

  // Whether an earlier attempt of this very command has written the plan.
  bool was_begun() {
    if (Launched::of_this_process().value_or(Launched{}).attempt == 0) return false;
    const Json plan = Json::parse(newest_plan(job_.out, fleet_), nullptr, false);
    return plan.contains("launch") && plan["launch"] == launch_id();
  }

  // Every run is checked before any folder is changed.
  void begin() {
    const std::vector<Variation> variations = variations_of(job_);
    Json runs = Json::array();
    std::vector<Recipe::Stage> stages;
    Names names;
    Progress silence;
    for (const auto& [folder, values, job] : variations) {
      const Recipe recipe = recipe_of(job, fleet_);
      RunJournal(job_, fleet_, progress_).claim(recipe);
      RunJournal(job, fleet_, progress_).claim(recipe);
      Names inputs;
      const auto witness = [&](const std::string& /*name*/, const Facts& facts) {
        inputs.push_back(digest(facts.bytes()));
      };
      Pipeline pipeline(recipe, Pipeline::Mode::fresh, Inputs(fleet_, witness), silence);
      try {
        pipeline.plan(false);
      } catch (const InputError& error) {
        throw InputError("in run {}: {}", folder, error.what());
      }
      runs.push_back({{"folder", folder},
                      {"settings", std::map(values.begin(), values.end())},
                      {"status", "waiting"},
                      {"inputs", inputs},
                      {"recipe", pipeline.recipe().text()}});
      std::ranges::copy(pipeline.recipe().stages, std::back_inserter(stages));
      names = recipe.stage_names();
    }
    require_effective(variations.front().job.given, stages);
    plan_ = {{"format", kSweepFormat}, {"launch", launch_id()}, {"runs", runs}};
    fleet_.once([&] {
      lock();
      folder_.require_free({}, {}, job_.force);
      const auto replaces = [&](const Variation& run) {
        return !RunFolder(run.job.out).at_stake(names).empty();
      };
      folder_.begin(!folder_.at_stake({}).empty() || std::ranges::any_of(variations, replaces),
                    progress_);
      for (const Variation& run : variations) RunFolder(folder_.path() / run.folder).clear();
      save();
    });
  }

  void reopen() {
    plan_ = parse_plan(fleet_.once([&] {
      lock();
      if (folder_.follow() && folder_.is_half_moved()) folder_.succeed();
      return plan_text(folder_.path());
    }),
                       job_.out);
  }

  std::string run() {
    Names diverged;
    for (std::size_t number = 1; Json& run : plan_["runs"]) {
      const std::string name = run["folder"];
      set_advice(job_.resume_command);
      progress_.note(fmt::format("run {} of {}: {}", number++, plan_["runs"].size(), name));
      try {
        go_on_with(run);
        run["status"] = "done";
      } catch (const NoGoodResult& error) {  // which is a result, in a sweep over rates
        progress_.note(fmt::format("warning: {}", error.what()));
        run["status"] = "failed";
        diverged.push_back(name);
      }
      fleet_.once([&] { save(); });
      previous_ = folder_.path() / name;
    }
    set_advice("");
    const std::string table = fleet_.once([&] {
      const std::vector<RunRecord> records = RunRecord::all_in({folder_.path()});
      write_file(folder_.path() / RunFolder::kReport, page_of_runs(records));
      // What it was to replace stays, unless every run has a result.
      if (diverged.empty()) folder_.succeed();
      return text_table(overview_of(records));
    });
    const std::string page =
        fleet_.once([&] { return (folder_.path() / RunFolder::kReport).string(); });
    if (!diverged.empty())
      throw RunError("the result was ruined or training diverged in {}; '{}' compares the runs",
                     fmt::join(diverged, ", "), page);
    return fmt::format("{}wrote {}\n", table, page);
  }

 private:
  void lock() { folder_.lock(lock_patience(fleet_), true, progress_); }
  void save() const { write_file(folder_.path() / RunFolder::kSweep, json_text(plan_)); }

  // A plan that lacks them goes by what the first run has read.
  Names input_digests(const Json& run) {
    if (run.contains("inputs")) return texts_in(run["inputs"]);
    const Json swept = run.value("settings", Json::object());
    for (const auto& setting : swept.items()) {
      if (chooses_inputs(setting.key())) return {};
    }
    return texts_in(Json::parse(fleet_.once([&] {
      Json digests = Json::array();
      if (previous_.empty()) return digests.dump();
      Json provenance = RunRecord::read(runs_of_sweep(folder_.path()).front()).provenance;
      for (Json& input : provenance["inputs"]) digests.push_back(input["digest"]);
      return digests.dump();
    })));
  }

  void go_on_with(const Json& run) {
    Job job = job_.command == "resume" ? job_ : Job{.command = "resume"};
    job.out = folder_.path() / run["folder"].get<std::string>();
    job.resume_command = job_.resume_command;
    job.arguments = job_.arguments;
    const std::string state = fleet_.once([&] {
      const RunFolder folder(job.out);
      return folder.has_checkpoint() ? std::string("begun") : folder.status();
    });
    if (state == "begun") resume_run(job, fleet_, progress_);
    if (state == "begun" || state == "done") return;
    const fs::path path = folder_.path() / RunFolder::kSweep;
    const Recipe planned = Recipe::parse(run["recipe"], path, {});
    const Recipe recipe = Recipe::parse(run["recipe"], path, job);
    const std::string change = change_in(planned.fixed_facts(), recipe.fixed_facts());
    if (!change.empty())
      throw InputError("cannot resume with other settings{}; start a new sweep", change);
    job.given.clear();
    start_run(job, recipe, fleet_, progress_,
              ExpectedInputs{input_digests(run), previous_, "sweep",
                             recipe.skips_damaged() && !planned.skips_damaged()});
  }

  const Job& job_;
  Fleet& fleet_;
  Progress& progress_;
  RunFolder folder_;
  Json plan_;
  fs::path previous_;  // the folder of the run before
};

}  // namespace

bool is_sweep(const fs::path& folder, Fleet& fleet) { return !newest_plan(folder, fleet).empty(); }

std::string start_sweep(const Job& job, Fleet& fleet, Progress& progress) {
  Sweep sweep(job, fleet, progress);
  if (sweep.was_begun()) {
    sweep.reopen();
  } else {
    sweep.begin();
  }
  return sweep.run();
}

std::string resume_sweep(const Job& job, Fleet& fleet, Progress& progress) {
  Sweep sweep(job, fleet, progress);
  sweep.reopen();
  return sweep.run();
}

}  // namespace bitflock
