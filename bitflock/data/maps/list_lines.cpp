#include "bitflock/data/maps/list_lines.h"

#include <utility>

#include "bitflock/base/text.h"
#include "bitflock/data/image.h"
#include "bitflock/data/maps/roles.h"

namespace bitflock {

using Words = std::vector<std::string>;

// A path may have blanks in it, so one ends only with its extension.
Words paths_in(const std::string& line) {
  Words paths;
  for (const std::string& field : split(line, "\t,;\"")) {
    std::string path;
    for (const std::string& word : split(field, " ")) {
      path += (path.empty() ? "" : " ") + word;
      if (has_image_extension(path)) paths.push_back(std::exchange(path, ""));
    }
  }
  return paths;
}

Words lines_of(const fs::path& list) {
  return split(decode_text(read_file(list, "list of images")), "\r\n");
}

bool lists_pairs(const fs::path& list) {
  return std::ranges::any_of(lines_of(list),
                             [](const std::string& line) { return paths_in(line).size() > 1; });
}

Words roles_of_columns(const std::string& heading) {
  Words roles;
  for (std::string name : split(heading, "\t,;")) {
    std::erase(name, '"');
    roles.push_back(NamedFile::of(name + "/0.png", {}).role);
  }
  return roles;
}

Words roles_in_line(const std::string& line, const Words& columns) {
  Words roles;
  const Words cells = split(line, "\t,;");
  for (std::size_t column = 0; column < cells.size(); ++column)
    roles.resize(roles.size() + paths_in(cells[column]).size(),
                 column < columns.size() ? columns[column] : "");
  return roles;
}

}  // namespace bitflock
