#include "bitflock/data/maps/class_table.h"

#include <fmt/ranges.h>

#include <array>
#include <charconv>

#include "bitflock/base/text.h"
#include "bitflock/data/boxes/labels.h"
#include "bitflock/data/listing.h"

namespace bitflock {
namespace {

constexpr std::array<std::pair<std::int64_t, const char*>, 19> kCityscapes = {
    {{7, "road"},
     {8, "sidewalk"},
     {11, "building"},
     {12, "wall"},
     {13, "fence"},
     {17, "pole"},
     {19, "traffic light"},
     {20, "traffic sign"},
     {21, "vegetation"},
     {22, "terrain"},
     {23, "sky"},
     {24, "person"},
     {25, "rider"},
     {26, "car"},
     {27, "truck"},
     {28, "bus"},
     {31, "train"},
     {32, "motorcycle"},
     {33, "bicycle"}}};

using Words = std::vector<std::string>;

struct Row {
  Words name;
  std::vector<std::int64_t> numbers;  // the last three are the colour

  void add(const std::string& field) {
    if (const std::optional<std::int64_t> number = whole_number_in(field)) {
      numbers.push_back(*number);
    } else if (!field.empty()) {
      name.push_back(field);
    }
  }
};

Words cells_in(std::string line) {
  std::erase(line, '"');
  return split(line, ",;\t");
}

// Those of red, green, blue and the name, if the line is such a heading; else none.
std::vector<std::size_t> columns_named_in(const std::string& line) {
  const Words cells = cells_in(lower_case(line));
  std::vector<std::size_t> columns;
  for (const Words& names : {Words{"r", "red"},
                             {"g", "green"},
                             {"b", "blue"},
                             {"name", "class", "class_name", "label"}}) {
    const auto found = std::ranges::find_first_of(cells, names);
    if (found == cells.end()) return {};
    columns.push_back(found - cells.begin());
  }
  return columns;
}

Row row_in(const std::string& line, const std::vector<std::size_t>& columns) {
  Row row;
  if (columns.empty()) {
    for (const std::string& field : split(line, " \t,;:\"()[]")) row.add(field);
    return row;
  }
  Words cells = cells_in(line);
  cells.resize(std::max(cells.size(), std::ranges::max(columns) + 1));
  for (std::size_t channel = 0; channel < 3; ++channel) row.add(cells[columns[channel]]);
  if (!cells[columns[3]].empty()) row.name = {cells[columns[3]]};
  return row;
}

}  // namespace

ClassTable ClassTable::read(const fs::path& path) {
  const std::string text = read_text(path, "class list");
  ClassTable table;
  std::vector<std::size_t> columns;
  std::int64_t number = 0;
  for (const std::string& line : split(text, text.find('\n') == std::string::npos ? "\r" : "\n")) {
    ++number;
    Row row = row_in(line, columns);
    if (line.starts_with('#') || (row.name.empty() && row.numbers.empty())) continue;
    if (row.numbers.size() < 3 && table.names.empty() && columns.empty()) {
      columns = columns_named_in(line);
      continue;
    }
    const auto is_level = [](std::int64_t level) { return level >= 0 && level <= 255; };
    if (row.numbers.size() < 3 || !std::ranges::all_of(std::span(row.numbers).last(3), is_level))
      refuse_label(path, number, "a class needs its colour, as three numbers from 0 to 255");
    const auto rgb = std::span(row.numbers).last(3);
    table.colours.push_back(static_cast<std::uint32_t>(rgb[0] << 16U | rgb[1] << 8U | rgb[2]));
    if (row.name.empty()) row.name = {std::to_string(table.names.size())};
    table.names.push_back(fmt::format("{}", fmt::join(row.name, " ")));
  }
  return table.names.empty() ? named(read_class_names(path)) : table;
}

ClassTable ClassTable::named(std::vector<std::string> names) {
  ClassTable table{std::move(names)};
  for (const std::string& name : table.names) {
    const char* end = name.data() + name.size();
    if (name.size() != 7 || name[0] != '#' ||
        std::from_chars(&name[1], end, table.colours.emplace_back(), 16).ptr != end)
      return {table.names};
  }
  return table;
}

ClassTable ClassTable::cityscapes() {
  ClassTable table;
  for (const auto& [id, name] : kCityscapes) table.names.emplace_back(name);
  return table;
}

std::int64_t cityscapes_train_id(std::int64_t label_id) {
  const auto* found =
      std::ranges::find(kCityscapes, label_id, &decltype(kCityscapes)::value_type::first);
  return found == kCityscapes.end() ? -1 : found - kCityscapes.begin();
}

// The number's bits are dealt out to the channels in turn, from their highest bit down.
std::uint32_t voc_colour(std::uint32_t number) {
  std::uint32_t colour = 0;
  for (std::uint32_t bit = 0; bit < 8; ++bit)
    colour |= (number >> bit & 1U) << (23 - bit % 3 * 8 - bit / 3);
  return colour;
}

}  // namespace bitflock
