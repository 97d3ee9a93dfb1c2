// The part of RunJournal that ends a run, well or badly.

#include "bitflock/base/replacing.h"
#include "bitflock/base/text.h"
#include "bitflock/passes/passes.h"
#include "bitflock/run/run_journal.h"
#include "bitflock/run/summary.h"
#include "bitflock/targets/target.h"
#include "bitflock/tasks/metadata.h"

namespace bitflock {
namespace {

bool makes_model(const Names& stages) {
  return std::ranges::any_of(stages,
                             [](const auto& name) { return stage_named(name).makes_model(); });
}

// Only the stage that made it can write it for such a target.
bool needs_own_spelling(const Graph& graph) {
  const auto name = graph.metadata.find(metadata_key("quant.target"));
  if (name == graph.metadata.end() || !is_quantized(graph)) return false;
  const Target& target = Target::named(name->second);
  return target.integer_only || target.last_opset.has_value();
}

}  // namespace

void RunJournal::write_report(const Json& summary) const {
  despite_failure("the run has no report", [&] { reporter_->write_page(folder_, summary); });
}

std::string RunJournal::finish() {
  set_activity("writing the summary");
  return fleet_.once([&] {
    // Until now, only the checkpoints had to reach the disk.
    write_log();
    reporter_->add_scores(steps_so_far(), outcome());
    provenance_.write(fleet_);
    write_report(summary_of("done", outcomes_, recipe_.stages.size()));
    State result = folder_.load(RunFolder::kResult);
    const bool has_model = makes_model(recipe_.stage_names());
    // Stages that only score have the model in their checkpoints too.
    if (has_model && result.empty() && !is_taken(folder_.path() / RunFolder::kModel)) {
      const std::optional<Handover> scored = handover();
      if (!scored || stage_named(outcome().stage).makes_model() ||
          needs_own_spelling(scored->graph))
        throw RunError("the model in '{}' was lost", job_.out);
      result[RunFolder::kModel] = serialize_onnx(freeze(scored->graph));
    }
    try {
      for (const auto& [name, bytes] : result) write_file(folder_.path() / name, bytes);
      if (std::ranges::any_of(outcomes_, [](const auto& own) { return !own.candidates.empty(); }))
        folder_.remove_model(RunFolder::kBest);
      // The summary is last, since a run that it calls done is not taken up again.
      write_summary("done");
    } catch (const std::exception&) {
      folder_.remove_model();
      throw;
    }
    folder_.succeed();
    return fmt::format(
        "{}wrote {}\n", outcome_tables(outcomes_),
        (folder_.path() / (has_model ? RunFolder::kModel : RunFolder::kSummary)).string());
  });
}

void RunJournal::abandon(const std::exception& cause) {
  if (!started_ || !folder_.is_locked()) return;
  const Error error = as_error(cause);
  const std::string_view status = status_after(error.exit_status());
  despite_failure("the run cannot keep what it knows of its end", [&] {
    if (dynamic_cast<const NoGoodResult*>(&cause) != nullptr) {
      folder_.remove_model();    // which one that was killed as it finished may have left
      write_summary("running");  // with all that was scored since the last checkpoint
      Json summary = summary_of(status, outcomes_, recipe_.stages.size());
      summary["error"] = error.what();
      write_report(summary);
    } else if (error.exit_status() == InputError::kStatus &&
               stand_ins().take_note_of(error.what())) {
      save_stand_ins();
      progress_.note(
          fmt::format("note: the work so far is kept. Once the image is replaced or removed, '{}' "
                      "goes on; with "
                      "data.on_error=skip, it does without all damaged images",
                      job_.resume_command));
    }
  });
  folder_.mark(status, status == "failed" ? error.what() : "");
  if (folder_.is_successor()) {
    progress_.note(
        fmt::format("note: this run has no result, and its files are in '{}'; all else in '{}' is "
                    "from before it",
                    folder_.path().string(), folder_.home().string()));
  }
}

std::string RunJournal::complete_finished() {
  return fleet_.once([&]() -> std::string {
    follow_successor();
    if (folder_.status() != "done") return "";
    std::string lines;
    if (makes_model(folder_.stages()) && !is_taken(folder_.path() / RunFolder::kModel)) {
      lock(true);
      const State result = folder_.load(RunFolder::kResult);
      if (result.empty() && folder_.has_checkpoint()) return "";
      if (result.empty())
        throw InputError(
            "'{}' has lost its model and its checkpoints; make it again with 'bitflock run {} "
            "--out "
            "NEW'",
            job_.out, shell_quoted((folder_.path() / RunFolder::kRecipe).native()));
      for (const auto& [name, bytes] : result) {
        if (is_taken(folder_.path() / name)) continue;
        write_file(folder_.path() / name, bytes);
        lines += fmt::format("wrote {}\n", (folder_.home() / name).string());
      }
    }
    folder_.succeed();
    return lines.empty() ? fmt::format("'{}' is finished; nothing to resume\n", job_.out) : lines;
  });
}

}  // namespace bitflock
