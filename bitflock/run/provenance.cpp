#include "bitflock/run/provenance.h"

#include <fmt/chrono.h>

#include <cmath>

#include "bitflock/base/digest.h"
#include "bitflock/base/text.h"
#include "bitflock/fleet/machine.h"

namespace bitflock {
namespace {

double in_milliseconds(double seconds) { return std::round(1000 * seconds) / 1000; }

// A damaged record is no reason not to resume.
Json commands_in(const fs::path& file) {
  if (!fs::exists(file)) return Json::array();
  const Json stored = Json::parse(read_file(file, "provenance"), nullptr, false);
  return stored.contains("commands") && stored["commands"].is_array() ? stored["commands"]
                                                                      : Json::array();
}

}  // namespace

void Provenance::add_input(const std::string& name, const Facts& facts) {
  inputs_.push_back({{"name", as_utf8(name)}, {"digest", digest(facts.bytes())}});
}

void Provenance::begin(fs::path file, const Job& job, bool resumes, Fleet& fleet) {
  file_ = std::move(file);
  const auto machines = fleet.ask_each(machine_kind);
  began_ = fleet.seconds();
  times_before_ = fleet.time_uses();
  fleet.once([&] {
    std::string line = "bitflock";
    for (const std::string& word : job.arguments) line += " " + shell_quoted(word);
    Json workers = Json::array();
    for (const auto& [name, kind] : machines)
      workers.push_back({{"name", name}, {"machine", kind}});
    if (resumes) commands_ = commands_in(file_);
    commands_.push_back({{"command", as_utf8(line)},
                         {"started", fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)))},
                         {"seconds", 0},
                         {"versions",
                          {{"bitflock", BITFLOCK_VERSION},
                           {"program_digest", program_digest()},
                           {"libtorch", libtorch_version()},
                           {"compiler", __VERSION__},
                           {"system", system_version()}}},
                         {"resources", fleet.describe()},
                         {"workers", workers}});
  });
}

void Provenance::write(const Fleet& fleet) const {
  Json commands = commands_;
  Json& own = commands.back();
  own["seconds"] = in_milliseconds(fleet.seconds() - began_);
  for (std::size_t i = 0; i < times_before_.size(); ++i) {
    const Fleet::TimeUse& now = fleet.time_uses()[i];
    own["workers"][i].update(
        {{"working_seconds", in_milliseconds(now.working - times_before_[i].working)},
         {"waiting_seconds", in_milliseconds(now.waiting - times_before_[i].waiting)}});
  }
  write_file(file_, json_text({{"format", 1}, {"inputs", inputs_}, {"commands", commands}}));
}

}  // namespace bitflock
