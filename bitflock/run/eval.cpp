#include "bitflock/codec/layout.h"
#include "bitflock/run/codec.h"
#include "bitflock/run/commands.h"
#include "bitflock/run/report.h"
#include "bitflock/run/workspace.h"

namespace bitflock {

std::string run_eval(const Job& job, Fleet& fleet, Progress& progress) {
  Inputs inputs(fleet);
  const Workspace work = Workspace::open(job, false, inputs, progress);
  work.require_images_to_score();
  const Model& model = work.subject.model;
  const Metrics metrics = is_codec(model.graph)
                              ? score_codec(model, work.data.scoring, true, fleet, progress)
                              : work.score(model, work.teacher, fleet, progress);
  return job.json ? to_json(metrics).dump() + "\n" : metrics_table(metrics);
}

}  // namespace bitflock
