#include "bitflock/tasks/prediction_folder.h"

#include <algorithm>

namespace bitflock {
Names distinct_names(std::size_t count, int spellings,
                     const std::function<std::string(std::size_t, int)>& spelling) {
  Names names;
  std::map<std::string, int> uses;
  for (std::size_t i = 0; i < count; ++i) ++uses[names.emplace_back(spelling(i, 0))];
  for (int level = 1; level < spellings; ++level) {
    const std::map<std::string, int> before = std::exchange(uses, {});
    for (std::size_t i = 0; i < count; ++i) {
      if (before.at(names[i]) > 1) names[i] = spelling(i, level);
      ++uses[names[i]];
    }
  }
  // Such as one file that is given twice.
  std::map<std::string, int> numbers;
  for (std::string& name : names) {
    const std::string shared = name;
    if (numbers.try_emplace(shared, 1).second) continue;
    while (!uses.emplace(name, 1).second) name = fmt::format("{}~{}", shared, ++numbers[shared]);
  }
  return names;
}

Names distinct_stems(const Names& files) {
  constexpr std::size_t kLongest = 200;
  Names paths;
  for (const std::string& file : files) paths.push_back(fs::absolute(file).lexically_normal());
  if (paths.empty()) return {};
  const auto [first, last] = std::ranges::minmax(paths);
  const std::size_t common =
      first.rfind('/', std::ranges::mismatch(first, last).in1 - first.begin() - 1) + 1;
  return distinct_names(files.size(), 3, [&](std::size_t index, int level) {
    const fs::path path = paths[index].substr(common);
    std::string name = level < 2 ? path.stem() : path.filename();
    for (fs::path folder = path.parent_path(); level > 0 && !folder.empty();
         folder = folder.parent_path()) {
      std::string longer = fmt::format("{}__{}", folder.filename().string(), name);
      if (longer.size() > kLongest) break;
      name = std::move(longer);
    }
    return name;
  });
}

void require_no_input_in(const fs::path& folder, const Names& files) {
  std::error_code missing;
  for (const std::string& file : files) {
    if (fs::equivalent(fs::absolute(file).parent_path(), folder, missing))
      throw InputError("the pictures would replace the input '{}'; give another --out", file);
  }
}

}  // namespace bitflock
