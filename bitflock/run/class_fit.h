#pragma once

#include "bitflock/data/dataset.h"
#include "bitflock/run/job.h"
#include "bitflock/run/subject.h"

namespace bitflock {

/// Refuses a dataset whose classes are not the classifier's, or were not read. A model that has
/// no names for its outputs gets the data's.
void fit_classes(Subject& subject, const Dataset& dataset, const Job& job);

}  // namespace bitflock
