#include "bitflock/data/boxes/class_lists.h"

#include "bitflock/base/error.h"
#include "bitflock/data/boxes/names.h"

namespace bitflock {
namespace {

struct Nearest {
  std::vector<const ClassList*> lists;
  std::size_t closeness = 0;
};

// Those in the deepest folder above that has any, in itself or else below it.
Nearest nearest(const std::map<fs::path, std::vector<const ClassList*>>& below, fs::path folder) {
  while (!below.contains(folder)) {
    if (!folder.has_relative_path()) return {};
    folder = folder.parent_path();
  }
  const std::vector<const ClassList*>& all = below.at(folder);
  const auto deeper = std::ranges::find_if(
      all, [&](const ClassList* list) { return list->file.parent_path() != folder; });
  return {{all.begin(), deeper == all.begin() ? all.end() : deeper}, folder.native().size()};
}

[[noreturn]] void refuse_pair(const ClassList& one, const ClassList& other,
                              const fs::path& folder) {
  throw InputError(
      "'{}' and '{}' number the classes differently, and either may be meant for the labels in "
      "'{}'; keep only the right one there",
      one.file.string(), other.file.string(), folder.string());
}

// labelImg's lists grow as classes are added, so one may be the start of another.
const ClassList* agreed(const Nearest& found, const fs::path& folder) {
  const ClassList* longest = nullptr;
  for (const ClassList* list : found.lists) {
    if (!list->error.empty()) throw InputError("{}", list->error);
    if (longest == nullptr) longest = list;
    const auto [own, others] = std::ranges::mismatch(list->classes.names, longest->classes.names,
                                                     {}, plain_name, plain_name);
    if (own == list->classes.names.end()) continue;
    if (others != longest->classes.names.end()) refuse_pair(*longest, *list, folder);
    longest = list;
  }
  return longest;
}

// A data.yaml may rename the classes of a labelling tool's list, but not move them.
bool moves_a_class(const ClassList& yaml, const ClassList& list) {
  std::map<std::string, std::set<std::int64_t>> numbers;
  std::int64_t number = yaml.first;
  for (const std::string& name : yaml.classes.names) numbers[plain_name(name)].insert(number++);
  number = list.first;
  return std::ranges::any_of(list.classes.names, [&](const std::string& name) {
    const std::set<std::int64_t>& others = numbers[plain_name(name)];
    return !others.contains(number++) && !others.empty();
  });
}

}  // namespace

void ClassLists::add(ClassList list, bool describes_dataset) {
  const ClassList& added = lists_.emplace_back(std::move(list));
  for (const std::string& name : added.classes.names) plain_names_.insert(plain_name(name));
  for (fs::path above = added.file; above.has_relative_path();)
    (describes_dataset ? yamls_ : others_)[above = above.parent_path()].push_back(&added);
}

const ClassList* ClassLists::yaml_of(const fs::path& folder) const {
  const Nearest found = nearest(yamls_, folder);
  return found.lists.empty() ? nullptr : found.lists.front();
}

const ClassList* ClassLists::of(const fs::path& folder) const {
  const Nearest yamls = nearest(yamls_, folder);
  const Nearest others = nearest(others_, folder);
  const bool lies_above =
      !yamls.lists.empty() &&
      yamls.lists.front()->file.parent_path().native().size() == yamls.closeness;
  const ClassList* yaml =
      lies_above || yamls.closeness >= others.closeness ? agreed(yamls, folder) : nullptr;
  if (yaml == nullptr || yaml->classes.names.empty()) return agreed(others, folder);
  for (const ClassList* other : others.lists) {
    // A .names file may be a model's, and a list outside the yaml's folder another dataset's.
    if (other->file.extension() != ".names" && others.closeness >= yamls.closeness &&
        yaml->classes.named && moves_a_class(*yaml, *other))
      refuse_pair(*yaml, *other, folder);
  }
  return yaml;
}

std::vector<std::string> ClassLists::outermost_names() const {
  for (const ClassList& list : lists_) {
    if (!list.error.empty()) throw InputError("{}", list.error);
    if (!list.classes.names.empty())
      return list.classes.named ? list.classes.names : std::vector<std::string>{};
  }
  return {};
}

bool ClassLists::has_name(const std::string& name) const {
  return plain_names_.contains(plain_name(name));
}

}  // namespace bitflock
