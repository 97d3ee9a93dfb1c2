#include "bitflock/run/run_folder.h"

#include <yaml-cpp/yaml.h>

#include <array>

#include "bitflock/base/text.h"
#include "bitflock/zoo/zoo.h"

namespace bitflock {
namespace {

constexpr int kFormat = 1;
constexpr const char* kModel = "model.onnx";
constexpr const char* kRecipe = "recipe.yaml";
constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kSummary = "summary.json";
constexpr std::array kFiles = {kModel, kRecipe, kMetrics, kSummary};

bool holds_run(const fs::path& folder) {
  std::error_code unreadable;
  const auto has = [&](const char* name) { return fs::exists(folder / name, unreadable); };
  // A run that failed before it had a model left nothing worth keeping.
  if (has(kSummary) && !has(kModel)) {
    const Json summary = Json::parse(read_file(folder / kSummary, "summary"), nullptr, false);
    if (summary.contains("status") && summary["status"] == "failed") return false;
  }
  return std::ranges::any_of(kFiles, has);
}

void emit(YAML::Emitter& yaml, const std::string& text) {
  yaml << YAML::DoubleQuoted << as_utf8(text);
}
void emit(YAML::Emitter& yaml, std::int64_t number) { yaml << number; }
void emit(YAML::Emitter& yaml, bool flag) { yaml << flag; }

void emit(YAML::Emitter& yaml, double number) {
  // The shortest digits that read back exactly. YAML 1.1 takes "1e-05" for text, but not "1.0e-05".
  std::string digits = fmt::format("{}", number);
  if (digits.find('.') == std::string::npos)
    digits.insert(std::min(digits.find('e'), digits.size()), ".0");
  yaml << digits;
}

template <class Item>
void emit(YAML::Emitter& yaml, const std::vector<Item>& items) {
  yaml << YAML::Flow << YAML::BeginSeq;
  for (const Item& item : items) emit(yaml, item);
  yaml << YAML::EndSeq;
}

std::string recipe_text(const Job& job) {
  const auto full = [](const std::string& path) {
    return path.starts_with(kZooPrefix) ? path : fs::absolute(path).lexically_normal().string();
  };
  YAML::Emitter yaml;
  yaml << YAML::BeginMap << "format" << kFormat << "stages" << YAML::Flow << Names{job.command};
  yaml << "inputs" << YAML::BeginMap << "model";
  emit(yaml, full(job.model));
  emit(yaml << "data", full(job.data));
  std::string group = "inputs";
  for (const SettingSpec& spec : setting_specs()) {
    const Names parts = split(spec.key, ".");
    const std::string own_group = parts.size() > 1 ? parts.front() : "";
    if (own_group != group && !group.empty()) yaml << YAML::EndMap;
    if (own_group != group && !own_group.empty()) yaml << own_group << YAML::BeginMap;
    group = own_group;
    yaml << parts.back();
    if (!job.settings.has(spec.key)) {
      yaml << YAML::Null;
    } else if (spec.type == SettingType::text && spec.choices.empty()) {
      emit(yaml, full(job.settings.text(spec.key)));
    } else {
      std::visit([&](const auto& value) { emit(yaml, value); }, job.settings.value(spec.key));
    }
  }
  yaml << YAML::EndMap << YAML::EndMap;
  return fmt::format("{}\n", yaml.c_str());
}

}  // namespace

RunFolder::RunFolder(const Job& job, Fleet& fleet)
    : path_(job.out), command_(job.command), fleet_(fleet) {
  fleet_.once([&] {
    for (const std::string& input :
         {job.model, job.settings.has("train.teacher") ? job.settings.text("train.teacher") : ""}) {
      std::error_code missing;
      if (fs::equivalent(input, model_path(), missing)) {
        throw InputError("the output would overwrite the input '{}'; give another --out", input);
      }
    }
    if (!job.force && holds_run(path_)) {
      throw InputError("'{}' already holds a run; give another --out, or --force to overwrite it",
                       job.out);
    }
  });
}

RunFolder::~RunFolder() {
  try {
    if (unfinished_) write_summary("failed", {});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first failure is the one
                                     // to report
  }
}

fs::path RunFolder::model_path() const { return path_ / kModel; }

void RunFolder::start(const Job& job) {
  fleet_.once([&] {
    make_output_folder(path_);
    fs::remove(model_path());
    unfinished_ = true;
    write_summary("running", {});
    write_file(path_ / kRecipe, recipe_text(job));
    write_file(path_ / kMetrics, "");
  });
}

void RunFolder::log(const StepRecord& record, std::int64_t steps) {
  constexpr std::int64_t kLines = 1000;
  if (record.step % std::max<std::int64_t>(1, steps / kLines) != 0 && record.step != steps) return;
  const Json line = {
      {"step", record.step}, {"loss", record.loss}, {"lr", record.rate}, {"epoch", record.epoch}};
  fleet_.once([&] { append_to_file(path_ / kMetrics, line.dump() + "\n"); });
}

void RunFolder::write_model(const std::string& bytes) {
  fleet_.once([&] { write_file(model_path(), bytes); });
}

void RunFolder::finish(const Outcome& outcome) {
  fleet_.once([&] {
    write_summary("done", outcome);
    unfinished_ = false;
  });
}

void RunFolder::write_summary(std::string_view status, const Outcome& outcome) const {
  const Json summary = {{"format", kFormat},
                        {"status", status},
                        {"command", command_},
                        {"steps", outcome.steps},
                        {"images_per_second", outcome.images_per_second},
                        {"metrics", to_json(outcome.metrics)},
                        {"baseline", to_json(outcome.baseline)},
                        {"size_bytes", outcome.size_bytes},
                        {"baseline_size_bytes", outcome.baseline_size_bytes}};
  write_file(path_ / kSummary, json_text(summary));
}

}  // namespace bitflock
