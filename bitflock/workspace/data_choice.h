#pragma once

// Which images of a data folder a command trains on and scores on.

#include "bitflock/data/dataset.h"
#include "bitflock/workspace/inputs.h"

namespace bitflock {

/// The job's data folder, and `data.val`. The split to score on has no copies of training images.
Listing list_job_data(const Job& job, const Sought& sought, Inputs& inputs);
/// Once it is known what is sought: has the inputs vouch for those two, passes on their notes, and
/// settles `data.white`.
void settle_job_data(Job& job, const Sought& sought, Inputs& inputs, Progress& progress);

struct DataChoice {
  Samples training;  // may be empty
  Samples scoring;   // empty if scoring is skipped
};

/// Says what was found, and fills `eval.split` and `eval.images`. Only a job that `trains` must
/// keep the two apart.
DataChoice choose_samples(const Dataset& dataset, Job& job, Progress& progress);

/// One line with the classes, and the images and labels in each split.
void note_what_was_found(const Dataset& dataset, Progress& progress);

}  // namespace bitflock
