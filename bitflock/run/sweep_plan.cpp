#include "bitflock/run/sweep_plan.h"

#include <algorithm>

#include "bitflock/base/text.h"
#include "bitflock/run/run_folder.h"

namespace bitflock {

Json parse_plan(const std::string& text, const fs::path& folder) {
  const Json plan = Json::parse(text, nullptr, false);
  const auto is_run = [](const Json& run) {
    if (!run.contains("folder") || !run.contains("recipe") || !run["folder"].is_string())
      return false;
    const std::string name = run["folder"];
    return run["recipe"].is_string() && !name.empty() && name[0] != '.' &&
           name.find('/') == std::string::npos;
  };
  const std::string file = folder / RunFolder::kSweep;
  if (plan.contains("format") && plan["format"] != kSweepFormat)
    throw InputError("'{}' has format {}; upgrade bitflock to open it", file,
                     plan["format"].dump());
  if (!plan.contains("runs") || !plan["runs"].is_array() ||
      !std::ranges::all_of(plan["runs"], is_run))
    throw InputError("'{}' is damaged; resume each run by its own folder", file);
  return plan;
}

std::string plan_text(const fs::path& folder) {
  std::error_code unreadable;
  const fs::path file = folder / RunFolder::kSweep;
  return fs::exists(file, unreadable) ? decode_text(read_file(file, "sweep")) : "";
}

std::vector<fs::path> runs_of_sweep(const fs::path& folder) {
  const std::string text = plan_text(folder);
  if (text.empty()) return {};
  const Json plan = parse_plan(text, folder);
  std::vector<fs::path> runs;
  for (const Json& run : plan["runs"]) runs.push_back(folder / run["folder"].get<std::string>());
  return runs;
}

}  // namespace bitflock
