#pragma once

#include "bitflock/data/array_samples.h"
#include "bitflock/tasks/source_model.h"
#include "bitflock/workspace/inputs.h"

namespace bitflock {

/// Tries the model on an image, or on the first of the `arrays`, and fills the settings that derive
/// from it. `listing` is as in `Recognition`.
SourceModel open_model(Graph graph, Settings& settings, Fleet& fleet,
                       const ExporterConfig& config = {}, const ArraySamples* arrays = nullptr,
                       const std::function<const Listing&(bool)>& listing = {}, Role role = {});

/// The job's zoo model, built for the data. It fills the settings that follow from that, and gives
/// the `new_weights` beside any pretrained ones.
Graph build_for_data(Job& job, const Listing& listing, Inputs& inputs, Names& new_weights);

// What the user, a model's files and its graph say of the images that it takes.

/// Fills what the settings leave open: from bitflock's metadata, and then from the exporter's.
Basis fill_from_files(Settings& settings, const Graph& graph, const ExporterConfig& config);

/// Carries out `data.normalize`, once the channels are known. `given` are the user's own settings.
void expand_normalize(Settings& settings, const Settings& given);

/// Fills the normalization if the model takes bytes, or begins by normalizing its input itself.
Basis fill_from_graph(Settings& settings, const Model& model, const Preprocessing& how,
                      ThreadPool& threads);

}  // namespace bitflock
