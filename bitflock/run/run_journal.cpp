#include "bitflock/run/run_journal.h"

#include <fmt/ranges.h>

#include <ranges>

#include "bitflock/base/text.h"
#include "bitflock/fleet/console.h"
#include "bitflock/fleet/machine.h"
#include "bitflock/graph/codebooks.h"
#include "bitflock/run/summary.h"
#include "bitflock/targets/target.h"

namespace bitflock {
namespace {

// The parts of a checkpoint.
constexpr const char* kProgress = "progress";
constexpr const char* kRecipe = "recipe";
constexpr const char* kLog = "log";
constexpr const char* kMachine = "machine";
constexpr const char* kModel = "handover/model";
constexpr const char* kOriginal = "handover/original";
constexpr std::string_view kStage = "stage/";
constexpr std::string_view kTraining = "training/";
// Beside the facts of the inputs.
constexpr const char* kLaunch = "launch";

constexpr double kCheckpointSeconds = 60;
constexpr double kCheckpointShare = 0.02;  // of the run's time, at most

Facts machine_facts() {
  Facts facts = build_facts();
  facts.add("the kind of CPU", machine_kind());
  return facts;
}

void require_free_companions(const RunFolder& folder, const Recipe& recipe) {
  for (const Recipe::Stage& stage : recipe.stages) {
    if (!stage.settings.has("quant.target")) continue;
    for (const Writer& writer : Target::of(stage.settings).writers) folder.require_free_for(writer);
  }
}

State files_of(const fs::path& name, const std::string& bytes,
               const StageJournal::Companions& companions) {
  State files = {{name, bytes}};
  for (const auto& [ending, content] : companions(name.stem()))
    files[fs::path(name).replace_extension(ending)] = content;
  return files;
}

}  // namespace

std::string_view status_after(int exit_status) {
  return exit_status > Stopped::kStatusBase ? "stopped" : "failed";
}

// The workers of a killed command are gone in a moment; those on a host that was cut off last
// until their timeout.
double lock_patience(const Fleet& fleet) {
  const auto launched = Launched::of_this_process();
  return launched && launched->attempt > 0 ? fleet.patience() + 10 : 1.5;
}

RunJournal::RunJournal(const Job& job, Fleet& fleet, Progress& progress)
    : job_(job),
      fleet_(fleet),
      progress_(progress),
      folder_(job.out),

      inputs_(fleet),
      outcomes_(1) {
  set_activity("opening the run folder");
}

void RunJournal::lock(bool make) { folder_.lock(lock_patience(fleet_), make, progress_); }

void RunJournal::follow_successor() {
  if (!folder_.follow()) return;
  lock(true);
  if (folder_.is_half_moved()) folder_.succeed();
}

bool RunJournal::was_begun_by_this_command() {
  const auto launched = Launched::of_this_process();
  if (!launched || launched->attempt == 0) return false;
  return !fleet_
              .once([&] {
                lock(false);
                follow_successor();
                const bool begun = folder_.has_checkpoint() &&
                                   folder_.load(RunFolder::kInputs)[kLaunch] == launched->id;
                return std::string(begun ? "yes" : "");
              })
              .empty();
}

void RunJournal::claim(const Recipe& recipe) {
  Names inputs = recipe.inputs();
  inputs.push_back(job_.recipe);
  fleet_.once([&] {
    lock(false);
    folder_.require_free(inputs, recipe.stage_names(), job_.force);
    if (!job_.force) require_free_companions(folder_, recipe);
  });
}

// Part by part, since one exchange carries at most 2 GiB.
void RunJournal::share_checkpoint() {
  set_activity("reading the checkpoint");
  State state;
  const std::string names = fleet_.once([&] {
    if (!folder_.has_checkpoint())
      throw InputError(
          "'{}' holds no checkpoint to resume from; start the run with its own command", job_.out);
    lock(true);
    state = folder_.load_checkpoint(progress_);
    if (const std::string change = change_in(Facts(state[kMachine]), machine_facts());
        !change.empty()) {
      progress_.note(fmt::format(
          "warning: the result may differ in its last bits from an unbroken run's{}", change));
    }
    return fmt::format("{}", fmt::join(std::views::keys(state), "\n"));
  });
  for (const std::string& name : split(names, "\n")) {
    std::string bytes = fleet_.once([&] { return std::move(state[name]); });
    (name.starts_with(kTraining) ? saved_training_[name.substr(kTraining.size())] : kept_[name]) =
        std::move(bytes);
  }
}

Recipe RunJournal::reopen() {
  share_checkpoint();
  reopened_ = true;
  const Json progress = Json::parse(kept_.at(kProgress));
  outcomes_.clear();
  for (const Json& stored : progress.at("stages")) outcomes_.push_back(outcome_in(stored));

  const fs::path path = folder_.path() / RunFolder::kRecipe;
  const std::string edited =
      fleet_.once([&] { return fs::exists(path) ? Recipe::read(path) : kept_.at(kRecipe); });
  Recipe recipe = Recipe::parse(edited, path, job_.command == "resume" ? job_ : Job{});
  const Recipe before = Recipe::parse(kept_.at(kRecipe), path, {});
  const std::string change = change_in(before.fixed_facts(), recipe.fixed_facts());
  if (!change.empty())
    throw InputError("cannot resume with other settings{}; for a new run, use 'bitflock run {}'",
                     change, shell_quoted(path.native()));
  fleet_.once([&] { folder_.require_no_result_among(recipe.inputs(), recipe.stage_names()); });
  inputs_.expect({.digests = progress.at("inputs").get<Names>(),
                  .run = folder_.path(),
                  .begins_to_skip = recipe.skips_damaged() && !before.skips_damaged()});
  return recipe;
}

void RunJournal::witness(const std::string& name, const Facts& facts) {
  provenance_.add_input(name, facts);
  inputs_.add(name, facts);
}

void RunJournal::start(Recipe recipe, const Names& skipped, std::unique_ptr<Reporter> reporter) {
  reporter_ = std::move(reporter);
  set_activity("writing the run folder");
  recipe_ = std::move(recipe);
  outcome().stage = recipe_.stages[stage()].name;
  kept_[kMachine] = machine_facts().bytes();
  State facts = inputs_.take_facts();
  fleet_.once([&] {
    kept_[kRecipe] = recipe_.text();
    if (reopened_) {
      folder_.remove_report();  // which told of a failure
    } else {
      lock(true);
      // Another run may have come and gone since the claim.
      folder_.require_free({}, recipe_.stage_names(), job_.force);
      // Only now is a target known that the model itself names.
      if (!job_.force) require_free_companions(folder_, recipe_);
      folder_.begin(!folder_.at_stake(recipe_.stage_names()).empty(), progress_);
      facts[kLaunch] = Launched::of_this_process().value_or(Launched{}).id;
      folder_.save(RunFolder::kInputs, facts);
    }
    save_stand_ins();
  });
  provenance_.begin(folder_.path() / RunFolder::kProvenance, job_, reopened_, fleet_);
  set_advice(job_.resume_command);
  started_ = true;
  // The first checkpoint makes it a run: all else can be written again from that.
  if (!reopened_) save();
  fleet_.once([&] {
    write_summary("running");
    write_file(folder_.path() / RunFolder::kRecipe, kept_[kRecipe]);
    write_log();
    if (!skipped.empty())
      write_file(folder_.path() / RunFolder::kSkipped,
                 fmt::format("{}\n", fmt::join(skipped, "\n")));
    reporter_->begin(folder_.path() / RunFolder::kEvents, steps_so_far());
  });
  next_checkpoint_time_ = fleet_.seconds() + kCheckpointSeconds;
  if (reopened_) {
    progress_.note(
        fmt::format("resuming {}{}", outcome().stage,
                    outcome().steps > 0 ? fmt::format(" after step {}", outcome().steps) : ""));
  }
}

void RunJournal::save(State training) {
  const double began = fleet_.seconds();
  fleet_.once([&] {
    Json progress = {{"inputs", inputs_.digests()}, {"stages", Json::array()}};
    for (const Outcome& outcome : outcomes_) progress["stages"].push_back(stored(outcome));
    State state = kept_;
    state[kProgress] = progress.dump();
    for (auto& [name, bytes] : training)
      state[fmt::format("{}{}", kTraining, name)] = std::move(bytes);
    folder_.save_checkpoint(state);
    write_summary("running");
  });
  next_checkpoint_time_ =
      fleet_.seconds() +
      std::max(kCheckpointSeconds, (fleet_.seconds() - began) / kCheckpointShare);
}

void RunJournal::write_summary(std::string_view status) const {
  provenance_.write(fleet_);
  write_file(folder_.path() / RunFolder::kSummary,
             json_text(summary_of(status, outcomes_, recipe_.stages.size())));
}

void RunJournal::write_log() { write_file(folder_.path() / RunFolder::kMetrics, kept_[kLog]); }

void RunJournal::despite_failure(std::string_view loss, const std::function<void()>& work) const {
  try {
    work();
  } catch (const std::exception& error) {
    progress_.note(fmt::format("warning: {}: {}", loss, as_error(error).what()));
  }
}

void RunJournal::save_stand_ins() const {
  if (inputs_.stand_ins().in_use())
    folder_.save(RunFolder::kDamaged, {{"images", inputs_.stand_ins().stored()}});
}

std::optional<Handover> RunJournal::handover() const {
  if (stage() == 0) return std::nullopt;
  Handover handover{unpack_graph(kept_.at(kModel), kModel), outcomes_[stage() - 1].size_bytes};
  if (kept_.contains(kOriginal)) handover.original = unpack_graph(kept_.at(kOriginal), kOriginal);
  handover.quantized =
      std::ranges::any_of(recipe_.stages | std::views::take(stage()),
                          [](const auto& earlier) { return stage_named(earlier.name).quantizes; });
  return handover;
}

Graph RunJournal::remember(const std::string& name, const std::function<Graph()>& make) {
  const std::string part = fmt::format("{}{}", kStage, name);
  if (!kept_.contains(part)) {
    std::string bytes = pack_graph(make());
    set_activity("saving the " + name);
    fleet_.unify(name, bytes);
    kept_[part] = std::move(bytes);
    save();
  }
  // Also when it was just made, so that a resumed run goes on from the very same graph.
  return unpack_graph(kept_.at(part), name);
}

// The last one waits beside the checkpoints, so that a run that fails leaves no model.
void RunJournal::write_model(const std::string& bytes, const Companions& companions) {
  set_activity("writing the model");
  fleet_.once([&] {
    const bool is_final = recipe_.is_final(stage());
    const fs::path name =
        is_final ? RunFolder::kModel : RunFolder::stage_model(stage(), outcome().stage);
    const State files = files_of(name, bytes, companions);
    if (is_final) {
      folder_.save(RunFolder::kResult, files);
      return;
    }
    make_output_folder(folder_.path() / RunFolder::kStageModels);
    for (const auto& [file, content] : files) write_file(folder_.path() / file, content);
  });
}

void RunJournal::write_best(const std::string& bytes, const Companions& companions,
                            const std::vector<StageChoice>& stages) {
  set_activity("writing the best model so far");
  fleet_.once([&] {
    for (const auto& [file, content] : files_of(RunFolder::kBest, bytes, companions))
      write_file(folder_.path() / file, content);
    Recipe chosen = recipe_;
    const auto place = chosen.stages.begin() + static_cast<std::ptrdiff_t>(stage());
    chosen.stages.insert(chosen.stages.erase(place), stages.begin(), stages.end());
    write_file(folder_.path() / RunFolder::kChosen, chosen.text());
  });
}

void RunJournal::write_findings(const Workspace& work, const Exhibit& exhibit) {
  set_activity("looking into the model for the report");
  fleet_.once([&] {
    despite_failure("the report lacks its view of the model",
                    [&] { reporter_->write_findings(folder_, steps_so_far(), work, exhibit); });
  });
}

void RunJournal::next_stage(const Handover& handover) {
  set_activity("saving the result of " + outcome().stage);
  std::erase_if(kept_, [](const auto& part) {
    return part.first.starts_with(kStage) || part.first == kOriginal;
  });
  fleet_.unify("model", kept_[kModel] = pack_graph(handover.graph));
  if (handover.original)
    fleet_.unify("float model", kept_[kOriginal] = pack_graph(*handover.original));
  fleet_.once([&] { reporter_->add_scores(steps_so_far(), outcome()); });
  outcomes_.push_back({recipe_.stages[stage() + 1].name});
  save();
}

std::int64_t RunJournal::steps_so_far() const {
  std::int64_t steps = 0;
  for (const Outcome& stage : outcomes_) steps += stage.steps;
  return steps;
}

void RunJournal::log(const StepRecord& record) {
  constexpr std::int64_t kLines = 1000;
  outcome().steps = record.step;
  outcome().images += record.images;
  outcome().seconds += record.seconds;
  if (record.step % std::max<std::int64_t>(1, record.steps / kLines) != 0 &&
      record.step != record.steps &&
      (record.figures.empty() || record.figures.front().first.ends_with("_loss")))
    return;
  const std::int64_t step = steps_so_far();
  Json line = {{"step", step}, {"loss", record.loss}, {"lr", record.rate}, {"epoch", record.epoch}};
  for (const auto& [name, value] : record.figures) line[name] = value;
  if (recipe_.stages.size() > 1) line["stage"] = outcome().stage;
  fleet_.once([&] {
    const std::string text = line.dump() + "\n";
    kept_[kLog] += text;
    append_to_file(folder_.path() / RunFolder::kMetrics, text);
    reporter_->add_step(step, record);
  });
}

bool RunJournal::checkpoint_due(std::int64_t step) const {
  return settings().has("checkpoint.steps") ? step % settings().integer("checkpoint.steps") == 0
                                            : fleet_.seconds() >= next_checkpoint_time_;
}

void RunJournal::save_training(State state) { save(std::move(state)); }

State RunJournal::take_saved_training() { return std::exchange(saved_training_, {}); }

}  // namespace bitflock
