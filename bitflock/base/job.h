#pragma once

#include <exception>

#include "bitflock/base/settings.h"

namespace bitflock {

/// What a command or a stage does with its model. That decides how the model and data are opened.
struct Role {
  bool teaches = false;  // the data's task, so it may build a model or give it a new head
  bool compresses = false;
  bool scores = false;  // and does nothing else

  [[nodiscard]] bool reports_score() const { return teaches || compresses || scores; }
};

/// What the user asked for.
struct Job {
  std::string command;
  std::string model;                // a file, or zoo:NAME
  std::vector<std::string> inputs;  // of predict, encode, decode and report
  std::string data;
  std::string recipe;  // of run
  std::string out;     // the run folder, also of resume
  bool force = false;
  bool json = false;
  bool dry_run = false;
  Role role;
  bool trains = false;                 // it learns from images, or another stage of its run does
  bool is_resumed = false;             // of a stage: its input was accepted when the run began
  bool is_final = true;                // of a stage: no later one goes on from its result
  std::vector<std::string> sweeps;     // each as key=a,b,c
  Settings::Changes given;             // on the command line
  Settings settings{given};            // those, and the defaults
  std::string resume_command;          // as the user would type it
  std::vector<std::string> arguments;  // of the command line
};

}  // namespace bitflock
