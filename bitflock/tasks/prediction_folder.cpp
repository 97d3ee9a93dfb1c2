#include "bitflock/tasks/prediction_folder.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "bitflock/base/descriptor.h"
#include "bitflock/base/digest.h"
#include "bitflock/base/replacing.h"
#include "bitflock/tasks/prediction_record.h"

namespace bitflock {

PredictionFolder::~PredictionFolder() {
  std::error_code kept;
  if (!aside_.empty()) fs::remove_all(aside_, kept);
}

void PredictionFolder::claim(const std::vector<std::string>& names,
                             std::vector<std::string> inputs) {
  std::vector<fs::path> files;
  std::set<fs::path> folders;
  for (const std::string& name : names) {
    const fs::path file = path_ / name;
    if (!claimed_.insert(name).second)
      throw InputError("two inputs would both be written as '{}'; predict them into two folders",
                       file.string());
    folders.insert(file.parent_path());
    if (is_taken(file)) files.push_back(file);
  }
  for (const fs::path& folder : folders) {
    if (is_taken(folder)) make_output_folder(folder);  // which refuses one that cannot be used
  }
  std::ranges::copy(inputs_of(job_), std::back_inserter(inputs));
  require_replaceable(files, inputs);
  if (!job_.force && !files.empty()) {
    const PredictionRecord record(path_);
    std::erase_if(files,
                  [&](const fs::path& file) { return record.has(file.lexically_relative(path_)); });
    if (!files.empty())
      throw InputError(
          "'{}' holds files that predict did not write, or that have changed since: {}; give "
          "another --out, or --force to replace them",
          path_.string(), some_of(files, path_));
  }
  if (names.empty() || !aside_.empty()) return;
  make_output_folder(path_);
  std::string pattern = path_ / ".bitflock-XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr)
    throw RunError("cannot write in '{}': {}", path_.string(), last_error());
  aside_ = pattern;
}

void PredictionFolder::write(const std::string& name, std::string_view content) {
  if (!claimed_.contains(name)) throw std::logic_error(name + " has not been claimed");
  const fs::path file = aside_ / std::to_string(waiting_.size());
  write_file(file, content);
  waiting_.push_back({name, digest_of_file(file, "prediction")});
}

void PredictionFolder::finish() {
  PredictionRecord record(path_);
  for (const auto& [name, content] : waiting_) record.add(name, content);
  record.save();  // first, so that it knows the old files and the new whenever this ends
  for (std::size_t i = 0; i < waiting_.size(); ++i)
    move_file(aside_ / std::to_string(i), path_ / waiting_[i].name);
  std::error_code kept;
  fs::remove_all(std::exchange(aside_, {}), kept);
}

std::vector<std::string> without_predictions(const std::vector<std::string>& images,
                                             const fs::path& folder, Progress& progress) {
  std::map<fs::path, PredictionRecord> records;
  std::vector<std::string> kept;
  for (const std::string& image : images) {
    // They lie one folder below the one that predict was given.
    const fs::path within = fs::path(image).lexically_relative(folder);
    const fs::path out = folder / within.parent_path().parent_path();
    if (!within.has_parent_path() || !records.try_emplace(out, out).first->second.has(
                                         within.parent_path().filename() / within.filename()))
      kept.push_back(image);
  }
  if (kept.empty() || kept.size() == images.size()) return images;
  progress.note(fmt::format("note: {} picture(s) in '{}' are predict's own, and are left out",
                            images.size() - kept.size(), folder.string()));
  return kept;
}

}  // namespace bitflock
