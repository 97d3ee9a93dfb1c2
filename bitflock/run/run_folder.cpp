#include "bitflock/run/run_folder.h"

#include <fmt/ranges.h>
#include <fnmatch.h>
#include <sys/file.h>

#include <ranges>

#include "bitflock/base/replacing.h"
#include "bitflock/base/text.h"
#include "bitflock/fleet/machine.h"
#include "bitflock/stages/stage.h"
#include "bitflock/targets/target.h"

namespace bitflock {
namespace {

constexpr const char* kCheckpoints = "checkpoint";
constexpr const char* kCleared = ".cleared";  // in a successor: what it replaces is gone
constexpr const char* kCheckpointPattern = "[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9].ckpt";

constexpr std::array kBesideCheckpoints = {RunFolder::kInputs, RunFolder::kResult,
                                           RunFolder::kDamaged};

bool is_users(const fs::path& file, const Writer& writer) {
  std::error_code missing;
  return !writer.mark.empty() && fs::is_regular_file(file, missing) &&
         read_file(file, "model").find(writer.mark) == std::string::npos;
}

// A model, and what any target writes beside it.
std::vector<fs::path> with_companions(const fs::path& folder, const fs::path& model) {
  std::vector<fs::path> names = {model};
  for (const Target& target : Target::all()) {
    for (const Writer& writer : target.writers) {
      const fs::path name = fs::path(model).replace_extension(writer.ending);
      if (!is_users(folder / name, writer)) names.push_back(name);
    }
  }
  return names;
}

std::vector<fs::path> files_like(const fs::path& folder, const std::string& pattern) {
  const UsingFile use("listing", folder);
  std::vector<fs::path> files;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, missing)) {
    if (::fnmatch(pattern.c_str(), entry.path().filename().c_str(), 0) == 0)
      files.push_back(entry.path());
  }
  return files;
}

void remove_file(const fs::path& file) {
  const UsingFile use("removing", file);
  std::error_code error;
  fs::remove(file, error);
  if (error) throw RunError("cannot remove '{}': {}", file.string(), error.message());
}

// Empty unless it has the keys: a user's own file may have the same name.
Json object_with(const Names& keys, const fs::path& file) {
  if (std::error_code missing; !fs::is_regular_file(file, missing)) return Json::object();
  Json json = Json::parse(decode_text(read_file(file, "a run's file")), nullptr, false);
  if (!std::ranges::all_of(keys, [&](const auto& key) { return json.contains(key); }))
    return Json::object();
  return json;
}

std::vector<fs::path> files_below(const fs::path& folder) {
  const UsingFile use("listing", folder);
  std::vector<fs::path> files;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder, missing)) {
    if (!entry.is_directory(missing)) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

void remove_folder(const fs::path& folder) {
  const UsingFile use("removing", folder);
  std::error_code error;
  fs::remove_all(folder, error);
  if (error) throw RunError("cannot remove '{}': {}", folder.string(), error.message());
}

}  // namespace

RunFolder::~RunFolder() {
  if (lock_) std::ignore = ::ftruncate(lock_->number(), 0);
}

std::map<std::int64_t, fs::path> RunFolder::checkpoints() const {
  std::map<std::int64_t, fs::path> numbered;
  for (const fs::path& file : files_like(path_ / kCheckpoints, kCheckpointPattern))
    numbered[std::stoll(file.stem())] = file;
  return numbered;
}

fs::path RunFolder::stage_model(std::size_t index, const std::string& stage) {
  return fs::path(kStageModels) / fmt::format("{}-{}.onnx", index + 1, stage);
}

std::vector<fs::path> RunFolder::results(const Names& new_stages) const {
  // The summary is first, since it must not outlast what it describes.
  std::vector<fs::path> names = {kSummary,  kSweep,  kRecipe,     kMetrics,
                                 kFindings, kReport, kProvenance, kSkipped};
  std::set<fs::path> models = {kModel};
  for (const Names& run : {summary().contains("stages") ? stages() : Names{},
                           new_stages.size() > 1 ? new_stages : Names{}}) {
    for (std::size_t i = 0; i < run.size(); ++i) models.insert(stage_model(i, run[i]));
  }
  const auto searches = [](const std::string& stage) { return stage_named(stage).searches; };
  if (std::ranges::any_of(stages(), searches) || std::ranges::any_of(new_stages, searches)) {
    names.emplace_back(kChosen);
    models.insert(kBest);
  }
  for (const fs::path& model : models)
    std::ranges::copy(with_companions(path_, model), std::back_inserter(names));
  // Where a run has been, these may be left of one that was killed as it began.
  if (!is_taken(path_ / kRunLockFile)) {
    for (const char* name : kBesideCheckpoints) names.push_back(fs::path(kCheckpoints) / name);
    for (std::size_t i = 0, count = names.size(); i < count; ++i)
      names.push_back(partial_of(names[i]));
  }
  std::vector<fs::path> files;
  for (const fs::path& name : names) {
    if (is_taken(path_ / name)) files.push_back(path_ / name);
  }
  for (const auto& [number, file] : checkpoints()) files.push_back(file);
  return files;
}

Json RunFolder::summary() const {
  return object_with({"format", "status", "command"}, path_ / kSummary);
}

std::string RunFolder::status() const {
  const Json status = summary()["status"];
  return status.is_string() ? status.get<std::string>() : "";
}

Names RunFolder::stages() const {
  Json own = summary();
  Json listed = own.contains("stages") ? own["stages"] : Json::array({{{"stage", own["command"]}}});
  Names names;
  for (Json& stage : listed) {
    if (stage.contains("stage") && stage["stage"].is_string() &&
        find_stage(stage["stage"].get<std::string>()) != nullptr)
      names.push_back(stage["stage"]);
  }
  return names;
}

bool RunFolder::holds_sweep() const {
  return !object_with({"format", "runs"}, path_ / kSweep).empty();
}

bool RunFolder::holds_run() const {
  return has_checkpoint() || !summary().empty() || holds_sweep();
}

std::vector<fs::path> RunFolder::at_stake(const Names& stages) const {
  const auto saved = checkpoints();
  const bool has_work = saved.upper_bound(1) != saved.end() || is_taken(path_ / kModel);
  std::vector<fs::path> files;
  if (has_work || status() != "failed") files = results(stages);
  std::ranges::copy(files_below(path_ / kSuccessor), std::back_inserter(files));
  return files;
}

void RunFolder::require_no_result_among(const Names& inputs, const Names& stages) const {
  require_replaceable(results(stages), inputs);
  if (is_successor()) RunFolder(home_).require_no_result_among(inputs, stages);
}

void RunFolder::require_free(const Names& inputs, const Names& stages, bool force) const {
  require_no_result_among(inputs, stages);
  require_replaceable(files_below(path_ / kSuccessor), inputs);
  Names folders = {kCheckpoints, kSuccessor};
  if (stages.size() > 1) folders.emplace_back(kStageModels);
  for (const std::string& name : folders) {
    if (std::error_code missing; is_taken(path_ / name) && !fs::is_directory(path_ / name, missing))
      throw InputError("'{}' is a file, where a run needs a folder; give another --out",
                       (path_ / name).string());
  }
  const std::vector<fs::path> files = force ? std::vector<fs::path>{} : at_stake(stages);
  if (files.empty()) return;
  RunFolder newest(path_);
  if (!newest.follow() && !holds_run())
    throw InputError(
        "'{}' is no run's folder, and a run would replace its {}; give another --out, or --force "
        "to replace just those",
        path_.string(), some_of(files, path_));
  const bool can_go_on =
      newest.is_successor() || (status() != "done" && (has_checkpoint() || holds_sweep()));
  throw InputError(
      "'{}' already holds a run; {}give another --out, or --force to overwrite it", path_.string(),
      can_go_on
          ? fmt::format("continue it with 'bitflock resume {}', ", shell_quoted(path_.native()))
          : "");
}

void RunFolder::require_free_for(const Writer& writer) const {
  const fs::path file = (path_ / kModel).replace_extension(writer.ending);
  if (is_users(file, writer))
    throw InputError(
        "the run would replace '{}', which it did not write; give another --out, or --force",
        file.string());
}

void RunFolder::lock(double patience, bool make, Progress& progress) {
  const fs::path file = home_ / kRunLockFile;
  if (lock_ || (!make && files_like(home_, kRunLockFile).empty())) return;
  make_output_folder(home_);
  const UsingFile use("locking", file);
  const int descriptor = lock_.emplace(file, O_RDWR | O_CREAT).number();
  const auto fail = [&](const Error& error) {
    lock_.reset();
    throw error;
  };
  if (descriptor < 0) fail(RunError("cannot write '{}': {}", file.string(), last_error()));
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(patience);
  while (::flock(descriptor, LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) {
      progress.note(fmt::format("warning: '{}' cannot be locked ({}), so start no second run in it",
                                home_.string(), last_error()));
      return;
    }
    if (std::chrono::steady_clock::now() > deadline) {
      fail(InputError("'{}' is locked: another run is using it ({}); wait for that one, or stop it",
                      home_.string(), trimmed(read_file(file, "lock"))));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  // Only for that message, so a failure does not matter.
  std::ignore = ::ftruncate(descriptor, 0);
  write_all(descriptor, fmt::format("process {} on {}\n", ::getpid(), host_name()));
}

bool RunFolder::follow() {
  const fs::path next = home_ / kSuccessor;
  if (RunFolder(next).holds_run() || is_taken(next / kCleared)) path_ = next;
  return is_successor();
}

void RunFolder::begin(bool as_successor, Progress& progress) {
  if (follow() && is_half_moved()) succeed();
  path_ = home_;
  if (!as_successor) {
    clear();
    return;
  }
  path_ /= kSuccessor;
  remove_folder(path_);
  make_output_folder(path_);
  progress.note(fmt::format(
      "note: '{}' keeps what it holds until this is done, which works in '{}' meanwhile",
      home_.string(), path_.string()));
}

bool RunFolder::is_half_moved() const { return is_successor() && is_taken(path_ / kCleared); }

void RunFolder::succeed() {
  if (!is_successor()) return;
  if (!is_half_moved()) {
    RunFolder(home_).clear();
    for (const fs::path& run : files_like(path_, "*")) {
      if (!RunFolder(run).holds_run()) continue;  // then it is no run of a sweep
      RunFolder(home_ / run.filename()).clear();
      remove_folder(home_ / run.filename() / kSuccessor);
    }
    write_file(path_ / kCleared, "");
  }
  std::vector<fs::path> files = files_below(path_);
  std::erase(files, path_ / kCleared);
  std::erase(files, path_ / kRunLockFile);
  // What calls a run done comes last.
  for (const char* last : {kSummary, kSweep})
    std::ranges::stable_partition(files, [&](const auto& file) { return file.filename() != last; });
  for (const fs::path& file : files) {
    try {
      move_file(file, home_ / file.lexically_relative(path_));
    } catch (const Error&) {
      if (file.parent_path().filename() != kEvents) throw;  // which a run can do without
    }
  }
  remove_folder(std::exchange(path_, home_));
}

void RunFolder::clear() const {
  for (const fs::path& file : results({})) remove_file(file);
  std::error_code kept;
  for (const char* name : kBesideCheckpoints) fs::remove(path_ / kCheckpoints / name, kept);
  for (const fs::path& file : files_like(path_ / kEvents, "events.out.tfevents.*.bitflock"))
    fs::remove(file, kept);
  ::rmdir((path_ / kStageModels).c_str());  // if it is empty
}

void RunFolder::remove_model(const char* name) const {
  for (const fs::path& file : with_companions(path_, name)) remove_file(path_ / file);
}

void RunFolder::remove_report() const { remove_file(path_ / kReport); }

void RunFolder::save_checkpoint(const State& state) {
  const fs::path folder = path_ / kCheckpoints;
  for (const fs::path& file :
       files_like(folder, fmt::format("{}{}", kCheckpointPattern, kPartialSuffix)))
    remove_file(file);
  const auto older = checkpoints();
  const std::int64_t number = older.empty() ? 1 : older.rbegin()->first + 1;
  write_checkpoint(folder / fmt::format("{:09}.ckpt", number), state);
  for (const auto& [old_number, file] : older) {
    if (old_number != last_good_) remove_file(file);
  }
  last_good_ = number;
}

State RunFolder::load_checkpoint(Progress& progress) {
  Names damage;
  const auto saved = checkpoints();
  for (const auto& [number, file] : saved | std::views::reverse) {
    try {
      State state = read_checkpoint(file);
      for (const std::string& found : damage)
        progress.note(fmt::format("warning: {}; using the checkpoint before it", found));
      last_good_ = number;
      return state;
    } catch (const DamagedCheckpoint& error) {
      damage.emplace_back(error.what());
    }
  }
  throw InputError("no checkpoint is whole: {}; start again with 'bitflock run {} --out NEW'",
                   fmt::join(damage, ", and "), shell_quoted((path_ / kRecipe).native()));
}

void RunFolder::save(const char* name, const State& state) const {
  make_output_folder(path_ / kCheckpoints);
  write_checkpoint(path_ / kCheckpoints / name, state);
}

State RunFolder::load(const char* name) const {
  try {
    return read_checkpoint(path_ / kCheckpoints / name);
  } catch (const InputError&) {
    return {};
  }
}

void RunFolder::mark(std::string_view status, std::string_view error) const noexcept {
  try {
    if (!lock_ || this->status() != "running") return;
    Json marked = summary();
    marked["status"] = status;
    if (!error.empty()) marked["error"] = error;
    write_file(path_ / kSummary, json_text(marked));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first failure is reported
  }
}

}  // namespace bitflock
