#pragma once

#include "bitflock/fleet/fleet.h"
#include "bitflock/run/job.h"

namespace bitflock {

// Every worker runs these alike. Each returns the text for standard output.

/// train, calibrate, qat and codebook, each a recipe of one stage, and run.
std::string run_stages(const Job& job, Fleet& fleet, Progress& progress);
std::string run_resume(const Job& job, Fleet& fleet, Progress& progress);
std::string run_doctor(const Job& job, Fleet& fleet, Progress& progress);
std::string run_eval(const Job& job, Fleet& fleet, Progress& progress);
std::string run_predict(const Job& job, Fleet& fleet, Progress& progress);
std::string run_inspect(const Job& job, Fleet& fleet, Progress& progress);

std::string run_encode(const Job& job, Fleet& fleet, Progress& progress);
std::string run_decode(const Job& job, Fleet& fleet, Progress& progress);
std::string run_report(const Job& job, Fleet& fleet, Progress& progress);

}  // namespace bitflock
