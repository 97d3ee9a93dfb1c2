#include "bitflock/report/run_record.h"

#include "bitflock/data/boxes/folder.h"
#include "bitflock/run/run_folder.h"
#include "bitflock/run/sweep_plan.h"

namespace bitflock {
namespace {

std::string text_in(const fs::path& file) {
  std::error_code unreadable;
  return fs::exists(file, unreadable) ? decode_text(read_file(file, "a run's file")) : "";
}

Json object_in(const fs::path& file) {
  const std::string text = text_in(file);
  if (text.empty()) return Json::object();
  const auto refuse_depth = [&](int depth, Json::parse_event_t, const Json&) {
    constexpr int kDeepest = 100;
    if (depth > kDeepest) throw InputError("'{}' is nested too deeply", file.string());
    return true;
  };
  Json object = Json::parse(text, refuse_depth, false);
  if (!object.is_object()) throw InputError("'{}' is damaged: it is no JSON object", file.string());
  if (object.value("format", Json(1)) != 1)
    throw InputError("'{}' has format {}; upgrade bitflock to open it", file.string(),
                     object["format"].dump());
  return object;
}

}  // namespace

RunRecord RunRecord::read(const fs::path& folder, const Json& summary) {
  RunRecord record{folder, plain_path(folder).filename()};
  record.summary = summary.is_null() ? object_in(folder / RunFolder::kSummary) : summary;
  if (!record.summary.contains("status"))
    throw InputError("'{}' holds no run: it has no {}", folder.string(), RunFolder::kSummary);
  record.provenance = object_in(folder / RunFolder::kProvenance);
  record.findings = object_in(folder / RunFolder::kFindings);
  // A run under way may be in the middle of a line.
  for (const std::string& line : split(text_in(folder / RunFolder::kMetrics), "\n")) {
    if (Json step = Json::parse(line, nullptr, false);
        step.contains("loss") && step["loss"].is_number())
      record.steps.push_back(std::move(step));
  }
  const fs::path recipe = folder / RunFolder::kRecipe;
  record.recipe_text = decode_text(Recipe::read(recipe));
  record.recipe = Recipe::parse(record.recipe_text, recipe, {});
  record.skipped = split(text_in(folder / RunFolder::kSkipped), "\n");
  std::erase(record.skipped, "");
  return record;
}

std::vector<RunRecord> RunRecord::all_in(const Names& folders) {
  std::vector<RunRecord> records;
  for (const std::string& folder : folders) {
    const std::size_t before = records.size();
    for (const fs::path& run : runs_of_sweep(folder)) {
      if (fs::exists(run / RunFolder::kSummary)) records.push_back(read(run));
    }
    if (records.size() == before) records.push_back(read(folder));
  }
  std::map<std::string, int> uses;
  for (const RunRecord& record : records) ++uses[record.name];
  for (RunRecord& record : records) {
    if (uses[record.name] > 1) record.name = record.folder;
  }
  return records;
}

}  // namespace bitflock
