#pragma once

// Reading a model, in any of its forms.

#include "bitflock/base/job.h"
#include "bitflock/fleet/fleet.h"
#include "bitflock/graph/graph.h"
#include "bitflock/zoo/exporter_config.h"

namespace bitflock {

struct ModelFile {
  Graph graph;
  std::int64_t size_bytes = 0;  // with its external data
  Facts facts;
};

Facts facts_of_file(const std::string& bytes);

/// The job's model; for a built-in classifier or codec with `zoo.weights`, those.
std::string model_source(const Job& job);

/// The graph as the file has it. Only worker 0 needs the file; others that have it must agree.
ModelFile read_model(const std::string& path, Fleet& fleet);
/// Its working graph.
ModelFile load_model(const std::string& path, Fleet& fleet);

/// Of the job's model, or of its `zoo.weights`. Only worker 0 needs the files.
ExporterConfig exporter_config(const Job& job, Fleet& fleet);

/// Refuses a Darknet model that lacks weights, unless the job is to train it, and the weights of
/// another built-in model.
void require_trained(const Graph& graph, const Job& job);

}  // namespace bitflock
