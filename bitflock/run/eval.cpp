#include "bitflock/run/commands.h"
#include "bitflock/run/report.h"
#include "bitflock/run/workspace.h"

namespace bitflock {

std::string run_eval(const Job& job, Fleet& fleet, Progress& progress) {
  Inputs inputs(fleet);
  const Workspace work = Workspace::open(job, false, inputs, progress);
  work.require_images_to_score();
  const Metrics metrics = work.score(work.subject.model, work.teacher, fleet, progress);
  return job.json ? to_json(metrics).dump() + "\n" : metrics_table(metrics);
}

}  // namespace bitflock
