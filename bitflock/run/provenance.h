#pragma once

#include "bitflock/base/files.h"
#include "bitflock/base/job.h"
#include "bitflock/base/json.h"
#include "bitflock/fleet/fleet.h"

namespace bitflock {

/// provenance.json: what a run was made from, and by which commands on which machines.
class Provenance {
 public:
  void add_input(const std::string& name, const Facts& facts);
  /// A verb. This command follows those in the file if it `resumes`.
  void begin(fs::path file, const Job& job, bool resumes, Fleet& fleet);
  /// With the workers' times so far. Only one worker calls it.
  void write(const Fleet& fleet) const;

 private:
  fs::path file_;
  Json inputs_ = Json::array();
  Json commands_ = Json::array();
  double began_ = 0;
  std::vector<Fleet::TimeUse> times_before_;  // of earlier runs of a sweep
};

}  // namespace bitflock
