#pragma once

#include "bitflock/base/job.h"

namespace bitflock {

class Fleet;
class Progress;

/// Gives the text for standard output. Every worker runs it alike.
using RunCommand = std::string(const Job& job, Fleet& fleet, Progress& progress);

/// The first is for `run`, and for each stage that is a command: a recipe of that one stage.
RunCommand run_stages, run_resume, run_eval, run_predict, run_encode, run_decode, run_report,
    run_inspect, run_verify, run_doctor;

struct Command {
  /// What the first word after it is.
  enum class Operand : std::uint8_t { none, model, recipe, run };
  enum class Need : std::uint8_t { none, optional, required };

  std::string_view name;
  RunCommand* run;
  const char* help;
  const char* example;
  Operand operand = Operand::model;
  Need data = Need::none;
  Role role;
  const char* topics = "";  // of the settings that it reads, as `SettingUse` has them
  UsualSettings usual;
  const char* inputs = nullptr;  // what follows the operand
  const char* out = nullptr;     // what it writes, if that is no run
  bool prints_json = false;
  bool has_workers = true;

  [[nodiscard]] bool writes_run() const { return run == run_stages || run == run_resume; }
};

std::span<const Command> all_commands();
/// It must be one of those.
const Command& command_named(std::string_view name);

}  // namespace bitflock
