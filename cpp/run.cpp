#include "cpp/include/bitflock/bitflock.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "cpp/child.h"

namespace bitflock::api {
namespace {

namespace fs = std::filesystem;

constexpr std::array kWithoutRun = {"predict", "encode", "decode", "report"};

bool prints_json(const Job& job) {
  return job.command == "eval" || job.command == "inspect" || job.command == "verify" ||
         std::ranges::count(job.flags, "--dry-run") > 0;
}

// So that it is taken neither for a flag nor for a setting.
std::string path_word(const fs::path& path) { return fs::path(".") / path; }

std::string model_word(const std::string& model) {
  return model.starts_with("zoo:") || model.starts_with("hf:") ? model : path_word(model);
}

std::vector<std::string> words_of(const Job& job) {
  const bool resumes = job.command == "resume";
  std::vector<std::string> words = {job.program, job.command};
  if (!job.model.empty()) {
    if (resumes || job.command == "run") words.emplace_back("--model");
    words.push_back(model_word(job.model));
  }
  for (const fs::path& input : job.inputs) words.push_back(path_word(input));
  if (!job.out.empty()) {
    if (!resumes) words.emplace_back("--out");
    words.push_back(path_word(job.out));
  }
  if (!job.data.empty()) words.insert(words.end(), {"--data", path_word(job.data)});
  // The plus signs keep a key from being taken for a flag, or for a file of that name.
  for (const auto& [key, value] : job.settings)
    words.emplace_back("++").append(key).append("=").append(value);
  if (job.workers != 0) words.insert(words.end(), {"--workers", std::to_string(job.workers)});
  if (job.force) words.emplace_back("--force");
  if (prints_json(job)) words.emplace_back("--json");
  words.insert(words.end(), job.flags.begin(), job.flags.end());
  return words;
}

std::string summary_in(const fs::path& run) {
  std::ostringstream text;
  text << std::ifstream(run / "summary.json").rdbuf();
  return text.str();
}

std::map<std::string, double> metrics_in(const std::string& text, bool is_whole) {
  nlohmann::json json = nlohmann::json::parse(text, nullptr, false);
  std::map<std::string, double> metrics;
  if (!json.is_object()) return metrics;
  for (const auto& [name, value] : (is_whole ? json : json["metrics"]).items()) {
    if (value.is_number()) metrics[name] = value.get<double>();
  }
  return metrics;
}

}  // namespace
}  // namespace bitflock::api

namespace bitflock::inline v1 {

const char* version() noexcept { return BITFLOCK_VERSION; }

Result run(const Job& job) {
  const std::string output = api::output_of(api::words_of(job));
  Result result;
  if (api::prints_json(job)) {
    result.json = output;
  } else if (!job.out.empty() && std::ranges::count(api::kWithoutRun, job.command) == 0) {
    result.json = api::summary_in(job.out);
  }
  result.metrics = api::metrics_in(result.json, job.command == "eval");
  return result;
}

}  // namespace bitflock::inline v1
