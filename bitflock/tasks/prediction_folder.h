#pragma once

#include <set>

#include <functional>
#include "bitflock/base/activity.h"
#include "bitflock/base/files.h"
#include "bitflock/base/job.h"
#include "bitflock/base/progress.h"
#include "bitflock/graph/graph.h"

namespace bitflock {

/// Where `predict` writes. Files wait aside until all are whole. Only one worker touches them.
class PredictionFolder {
 public:
  explicit PredictionFolder(const Job& job) : job_(job), path_(job.out) {}
  PredictionFolder(const PredictionFolder&) = delete;
  PredictionFolder& operator=(const PredictionFolder&) = delete;
  ~PredictionFolder();

  [[nodiscard]] const fs::path& path() const { return path_; }
  /// Before any work, for the files that will be written. Refuses to replace one of the `inputs`,
  /// and, unless forced, a file that is not as an earlier `predict` left it.
  void claim(const std::vector<std::string>& names, std::vector<std::string> inputs);
  void write(const std::string& name, std::string_view content);
  /// Gives all their names.
  void finish();

 private:
  struct Waiting {
    std::string name;
    std::string digest;
  };

  const Job& job_;
  fs::path path_;
  fs::path aside_;  // its files are numbered as `waiting_` has them
  std::set<std::string> claimed_;
  std::vector<Waiting> waiting_;
};

/// The images of a `folder` but for those that `predict` has drawn there, unless there are no
/// others.
std::vector<std::string> without_predictions(const std::vector<std::string>& images,
                                             const fs::path& folder, Progress& progress);

// What the tasks share that write files for each image.

/// A name for each of `count` things. Each starts as `spelling(index, 0)`, and all that share one
/// go on to their next spelling, so that none keeps a name that could be another's.
Names distinct_names(std::size_t count, int spellings,
                     const std::function<std::string(std::size_t, int)>& spelling);

/// The files' stems. Those that share one have their folders in front, and then their extensions.
Names distinct_stems(const Names& files);

/// Refuses to write into a folder that holds one of the files.
void require_no_input_in(const std::filesystem::path& folder, const Names& files);

}  // namespace bitflock
