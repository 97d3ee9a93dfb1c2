#include "bitflock/run/sweep_runs.h"

#include <fmt/ranges.h>

#include "bitflock/base/text.h"
#include "bitflock/fleet/console.h"
#include "bitflock/run/chain.h"
#include "bitflock/run/report/run_page.h"
#include "bitflock/run/variations.h"

namespace bitflock {
namespace {

constexpr int kFormat = 1;

Json parse_plan(const std::string& text, const fs::path& folder) {
  const Json plan = Json::parse(text, nullptr, false);
  const auto is_run = [](const Json& run) {
    if (!run.contains("folder") || !run.contains("recipe") || !run["folder"].is_string())
      return false;
    const std::string name = run["folder"];
    return run["recipe"].is_string() && !name.empty() && name[0] != '.' &&
           name.find('/') == std::string::npos;
  };
  const std::string file = folder / RunFolder::kSweep;
  if (plan.contains("format") && plan["format"] != kFormat)
    throw InputError("'{}' has format {}; upgrade bitflock to open it", file,
                     plan["format"].dump());
  if (!plan.contains("runs") || !plan["runs"].is_array() ||
      !std::ranges::all_of(plan["runs"], is_run))
    throw InputError("'{}' is damaged; resume each run by its own folder", file);
  return plan;
}

// Empty without one.
std::string plan_text(const fs::path& folder) {
  std::error_code unreadable;
  const fs::path file = folder / RunFolder::kSweep;
  return fs::exists(file, unreadable) ? decode_text(read_file(file, "sweep")) : "";
}

std::string launch_id() { return Launched::of_this_process().value_or(Launched{}).id; }

class Sweep {
 public:
  Sweep(const Job& job, Fleet& fleet, Progress& progress)
      : job_(job), fleet_(fleet), progress_(progress), folder_(job.out) {}

  // Whether an earlier attempt of this very command has written the plan.
  bool was_begun() {
    if (Launched::of_this_process().value_or(Launched{}).attempt == 0) return false;
    const Json plan = Json::parse(fleet_.once([&] { return plan_text(job_.out); }), nullptr, false);
    return plan.contains("launch") && plan["launch"] == launch_id();
  }

  // Every run is checked before any folder is changed.
  void begin() {
    const std::vector<Variation> variations = variations_of(job_);
    Json runs = Json::array();
    Progress silence;
    for (const auto& [folder, values, job] : variations) {
      const Recipe recipe = recipe_of(job, fleet_);
      RunJournal(job_, fleet_, progress_).claim(recipe);
      RunJournal(job, fleet_, progress_).claim(recipe);
      Chain chain(recipe, {}, fleet_, silence);
      try {
        chain.plan(false);
      } catch (const InputError& error) {
        throw InputError("in run {}: {}", folder, error.what());
      }
      runs.push_back({{"folder", folder},
                      {"settings", std::map(values.begin(), values.end())},
                      {"status", "waiting"},
                      {"recipe", chain.recipe().text()}});
    }
    plan_ = {{"format", kFormat}, {"launch", launch_id()}, {"runs", runs}};
    fleet_.once([&] {
      lock();
      folder_.clear();
      for (const Variation& variation : variations) RunFolder(variation.job.out).clear();
      save();
    });
  }

  void reopen() {
    plan_ = parse_plan(fleet_.once([&] {
      lock();
      return plan_text(job_.out);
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
        go_on_with(name, run["recipe"]);
        run["status"] = "done";
      } catch (const Diverged& error) {  // which is a result, in a sweep over rates
        progress_.note(fmt::format("warning: {}", error.what()));
        run["status"] = "failed";
        diverged.push_back(name);
      }
      fleet_.once([&] { save(); });
    }
    set_advice("");
    const fs::path page = folder_.path() / RunFolder::kReport;
    const std::string table = fleet_.once([&] {
      const std::vector<RunRecord> records = RunRecord::all_in({job_.out});
      write_file(page, page_of_runs(records));
      return text_table(overview_of(records));
    });
    if (!diverged.empty())
      throw RunError("training diverged in {}; '{}' compares the runs", fmt::join(diverged, ", "),
                     page.string());
    return fmt::format("{}wrote {}\n", table, page.string());
  }

 private:
  void lock() { folder_.lock(lock_patience(fleet_), true, progress_); }
  void save() const { write_file(folder_.path() / RunFolder::kSweep, json_text(plan_)); }

  void go_on_with(const std::string& name, const std::string& recipe) {
    Job job = job_.command == "resume" ? job_ : Job{.command = "resume"};
    job.out = folder_.path() / name;
    job.resume_command = job_.resume_command;
    job.arguments = job_.arguments;
    const bool is_begun =
        !fleet_
             .once([&] {
               const RunFolder folder(job.out);
               return std::string(folder.has_checkpoint() || folder.status() == "done" ? "yes"
                                                                                       : "");
             })
             .empty();
    if (is_begun) {
      resume_run(job, fleet_, progress_);
      return;
    }
    const fs::path path = folder_.path() / RunFolder::kSweep;
    const Recipe parsed = Recipe::parse(recipe, path, job);
    for (const auto& [key, value] : job.given) {
      if (spec_of(key).changes_result)
        throw InputError("cannot resume with another {}; start a new sweep", key);
    }
    start_run(job, parsed, fleet_, progress_);
  }

  const Job& job_;
  Fleet& fleet_;
  Progress& progress_;
  RunFolder folder_;
  Json plan_;
};

}  // namespace

bool is_sweep(const fs::path& folder, Fleet& fleet) {
  return !fleet.once([&] { return plan_text(folder).substr(0, 1); }).empty();
}

std::vector<fs::path> runs_of_sweep(const fs::path& folder) {
  const std::string text = plan_text(folder);
  if (text.empty()) return {};
  const Json plan = parse_plan(text, folder);
  std::vector<fs::path> runs;
  for (const Json& run : plan["runs"]) runs.push_back(folder / run["folder"].get<std::string>());
  return runs;
}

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
