#include <array>

#include "bitflock/commands/commands.h"
#include "bitflock/commands/unused_settings.h"
#include "bitflock/train/metrics.h"
#include "bitflock/workspace/label_trial.h"

namespace bitflock {

std::string run_eval(const Job& job, Fleet& fleet, Progress& progress) {
  Inputs inputs(fleet);
  const Workspace work = Workspace::open(job, inputs, progress);
  work.require_images_to_score();
  require_effective(job.given, std::array{Recipe::Stage{job.command, work.job.settings}});
  doubt_preprocessing(work, work.data.scoring, true, fleet, progress);
  ScoreRequest request = work.scoring(work.source.model, work.teacher, fleet, progress);
  request.is_timed = true;
  const Metrics metrics = work.handler().score(request);
  return job.json ? json_line(to_json(metrics)) : metrics_table(metrics);
}

}  // namespace bitflock
