#pragma once

#include "bitflock/run/label_trial.h"

namespace bitflock {

/// Where only the order of the data's names says which output is which class, this refuses an
/// order that the model's answers contradict, and names the one that they show. A
/// wrong normalization can swap classes too, so that one must get `least_share` of them right.
void require_class_order(const Workspace& work, const Normalization& normalization,
                         const LabelTrial& trial, double least_share = 0);

}  // namespace bitflock
