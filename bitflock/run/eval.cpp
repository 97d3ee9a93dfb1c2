#include "bitflock/run/commands.h"
#include "bitflock/run/report.h"
#include "bitflock/run/workspace.h"
#include "bitflock/train/evaluate.h"

namespace bitflock {

std::string run_eval(const Job& job, Fleet& fleet, Progress& progress) {
  const Workspace work = Workspace::open(job, false, fleet, progress);
  const Samples& samples = work.data.scoring;
  if (samples.size() == 0)
    throw InputError("there are no images to score; check eval.images and eval.split");
  if (!samples.labelled() && !work.teacher) {
    progress.note(
        "note: without labels there is no accuracy; train.teacher=FLOAT.onnx compares with a float "
        "model");
  }
  const Metrics metrics = evaluate({work.subject.model}, work.teacher, *work.task,
                                   work.slices(samples), fleet, progress)
                              .models.front();
  return job.json ? to_json(metrics).dump() + "\n" : metrics_table(metrics);
}

}  // namespace bitflock
