#include "bitflock/run/run_folder.h"

#include <fmt/ranges.h>
#include <fnmatch.h>
#include <sys/file.h>

#include <algorithm>
#include <ranges>
#include <thread>

#include "bitflock/base/activity.h"
#include "bitflock/base/text.h"
#include "bitflock/data/listing.h"
#include "bitflock/fleet/machine.h"

namespace bitflock {
namespace {

constexpr const char* kCheckpoints = "checkpoint";
constexpr const char* kInputs = "inputs";
constexpr const char* kCheckpointPattern = "[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9].ckpt";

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

std::vector<fs::path> RunFolder::results() const {
  std::vector<fs::path> files;
  // The summary is first, since it must not outlast what it describes.
  for (const char* name :
       {kSummary, kModel, kRecipe, kMetrics, "model.tidl.json", "model.clip.onnx", "model.clip.txt",
        kProvenance, kFindings, kReport, kSkipped, kSweep})
    std::ranges::copy(files_like(path_, name), std::back_inserter(files));
  for (const char* name : {"[0-9]*-*.onnx", "[0-9]*-*.tidl.json", "[0-9]*-*.clip.txt"})
    std::ranges::copy(files_like(path_ / kStageModels, name), std::back_inserter(files));
  return files;
}

Json RunFolder::summary() const {
  if (files_like(path_, kSummary).empty()) return Json::object();
  const Json summary = Json::parse(read_file(path_ / kSummary, "summary"), nullptr, false);
  return summary.is_object() ? summary : Json::object();
}

std::string RunFolder::status() const {
  const Json status = summary()["status"];
  return status.is_string() ? status.get<std::string>() : "";
}

void RunFolder::require_free(const Names& inputs, bool force) const {
  const std::vector<fs::path> files = results();
  for (const std::string& input : inputs) {
    std::error_code missing;
    if (std::ranges::any_of(files,
                            [&](const auto& own) { return fs::equivalent(input, own, missing); }))
      throw InputError("the output would overwrite the input '{}'; give another --out", input);
  }
  const auto saved = checkpoints();
  if (force || (files.empty() && saved.empty())) return;
  const std::string state = status();
  const bool has_work = saved.upper_bound(1) != saved.end() || !files_like(path_, kModel).empty();
  if (state == "failed" && !has_work) return;
  throw InputError(
      "'{}' already holds a run; {}give another --out, or --force to overwrite it", path_.string(),
      state == "done" || (saved.empty() && files_like(path_, kSweep).empty())
          ? ""
          : fmt::format("continue it with 'bitflock resume {}', ", shell_quoted(path_.native())));
}

void RunFolder::lock(double patience, bool make, Progress& progress) {
  const fs::path file = path_ / kRunLockFile;
  if (lock_ || (!make && files_like(path_, kRunLockFile).empty())) return;
  make_output_folder(path_);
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
                                path_.string(), last_error()));
      return;
    }
    if (std::chrono::steady_clock::now() > deadline) {
      fail(InputError("'{}' is locked: another run is using it ({}); wait for that one, or stop it",
                      path_.string(), trimmed(read_file(file, "lock"))));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  // Only for that message, so a failure does not matter.
  std::ignore = ::ftruncate(descriptor, 0);
  write_all(descriptor, fmt::format("process {} on {}\n", ::getpid(), host_name()));
}

void RunFolder::clear() const {
  for (const fs::path& file : results()) remove_file(file);
  for (const auto& [number, file] : checkpoints()) remove_file(file);
  std::error_code kept;
  for (const fs::path& file : files_like(path_ / kEvents, "events.out.tfevents.*.bitflock"))
    fs::remove(file, kept);
  fs::remove(path_ / kStageModels, kept);  // if it is empty
}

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

void RunFolder::save_inputs(const State& state) const {
  make_output_folder(path_ / kCheckpoints);
  write_checkpoint(path_ / kCheckpoints / kInputs, state);
}

State RunFolder::load_inputs() const {
  try {
    return read_checkpoint(path_ / kCheckpoints / kInputs);
  } catch (const InputError&) {
    return {};
  }
}

void RunFolder::mark(std::string_view status) const noexcept {
  try {
    if (!lock_ || this->status() != "running") return;
    Json marked = summary();
    marked["status"] = status;
    write_file(path_ / kSummary, json_text(marked));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first failure is reported
  }
}

}  // namespace bitflock
