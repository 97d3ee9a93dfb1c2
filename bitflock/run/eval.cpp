#include "bitflock/codec/layout.h"
#include "bitflock/run/codec.h"
#include "bitflock/run/commands.h"
#include "bitflock/run/outside_runtime.h"
#include "bitflock/run/outside_scores.h"
#include "bitflock/run/preprocessing_check.h"
#include "bitflock/run/report.h"
#include "bitflock/run/unused_settings.h"
#include "bitflock/run/workspace.h"

namespace bitflock {
namespace {

Metrics score(const Workspace& work, Fleet& fleet, Progress& progress) {
  if (OutsideRuntime::is_offered()) return score_outside(work, fleet, progress);
  const Model& model = work.subject.model;
  if (is_codec(model.graph)) return score_codec(model, work.data.scoring, true, fleet, progress);
  doubt_preprocessing(work, work.data.scoring, true, fleet, progress);
  return work.score(model, work.teacher, fleet, progress);
}

}  // namespace

std::string run_eval(const Job& job, Fleet& fleet, Progress& progress) {
  Inputs inputs(fleet);
  const Workspace work = Workspace::open(job, false, inputs, progress);
  require_effective(job.given, std::array{Recipe::Stage{job.command, work.job.settings}});
  work.require_images_to_score();
  const Metrics metrics = score(work, fleet, progress);
  return job.json ? to_json(metrics).dump() + "\n" : metrics_table(metrics);
}

}  // namespace bitflock
