#pragma once

// The files that name a dataset's classes. Each folder may have its own, in its own order.

#include <deque>
#include <map>
#include <set>

#include "bitflock/data/boxes/labels.h"

namespace bitflock {

inline constexpr std::int64_t kMostClasses = 100000;

struct ClassList {
  fs::path file;
  BoxClasses classes;                        // a data.yaml may have none
  std::int64_t first = 0;                    // the number of the first class
  std::vector<std::int64_t> keypoint_shape;  // their count, and the numbers of each
  std::string error;  // why it cannot be read, which matters only if it is needed
};

class ClassLists {
 public:
  ClassLists() = default;
  ClassLists(const ClassLists&) = delete;
  ClassLists(ClassLists&&) noexcept = default;

  /// A data.yaml that describes the dataset goes before the other lists. Those of each kind are
  /// added the least deep first.
  void add(ClassList list, bool describes_dataset);

  /// The nearest list for the labels in a folder, or null. Throws if two disagree about them.
  [[nodiscard]] const ClassList* of(const fs::path& folder) const;
  /// The nearest that describes a dataset, or null.
  [[nodiscard]] const ClassList* yaml_of(const fs::path& folder) const;
  /// Those of the first list that has any.
  [[nodiscard]] std::vector<std::string> outermost_names() const;
  /// In any list and any case.
  [[nodiscard]] bool has_name(const std::string& name) const;

 private:
  using Below = std::map<fs::path, std::vector<const ClassList*>>;  // for each folder

  std::deque<ClassList> lists_;
  Below yamls_;
  Below others_;
  std::set<std::string> plain_names_;
};

}  // namespace bitflock
