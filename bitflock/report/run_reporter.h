#pragma once

#include "bitflock/run/run_journal.h"

namespace bitflock {

/// Writes a run's findings.json, report.html and TensorBoard files.
std::unique_ptr<Reporter> run_reporter(ThreadPool& threads, Progress& progress);

}  // namespace bitflock
