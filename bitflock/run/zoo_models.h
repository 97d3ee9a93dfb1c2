#pragma once

#include "bitflock/data/dataset.h"
#include "bitflock/run/inputs.h"

namespace bitflock {

/// Of fresh weights.
Key initial_key(const Job& job);

/// The listing's class folders, of which there must be two.
Dataset labelled_dataset(const Listing& listing, const Job& job, const Graph& model = {});

/// The job's zoo model, built for the data. It fills the settings that follow from that, and gives
/// the `new_weights` beside any pretrained ones.
ModelFile build_for_data(Job& job, const Listing& listing, Inputs& inputs, Names& new_weights);

}  // namespace bitflock
