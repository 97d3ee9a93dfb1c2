#pragma once

#include <map>

#include "bitflock/base/settings.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// What TI's tools need beside a model, by the ending that follows its stem: the options to compile
/// it with, and for older releases its float form with Clip nodes and that one's import settings.
std::map<std::string, std::string> tidl_files(const Graph& graph, const std::string& stem,
                                              const Settings& settings);

}  // namespace bitflock
