#pragma once

#include "bitflock/fleet/fleet.h"
#include "bitflock/run/job.h"

namespace bitflock {

// Every worker runs these alike. Each returns the text for standard output.

std::string run_train(const Job& job, Fleet& fleet, Progress& progress);
std::string run_calibrate(const Job& job, Fleet& fleet, Progress& progress);
std::string run_qat(const Job& job, Fleet& fleet, Progress& progress);
std::string run_eval(const Job& job, Fleet& fleet, Progress& progress);
std::string run_predict(const Job& job, Fleet& fleet, Progress& progress);
std::string run_inspect(const Job& job, Fleet& fleet, Progress& progress);

}  // namespace bitflock
