#include "bitflock/data/maps/class_table.h"

#include <array>
#include <charconv>
#include <set>

#include "bitflock/data/boxes/labels.h"
#include "bitflock/data/csv.h"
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

constexpr std::string_view kBetween = " \t,;:\"()[]";

struct Row {
  std::string name;
  std::vector<std::int64_t> colour;  // fewer than three numbers if it has none
  bool is_verbatim = false;          // no part of the name can be the class's number
};

std::string stripped(std::string_view text, std::string_view front, std::string_view back) {
  text.remove_prefix(std::min(text.find_first_not_of(front), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(back) + 1));
}

// Those of red, green, blue and the name, if the line is such a heading; else none.
std::vector<std::size_t> columns_named_in(const std::string& line) {
  const Words cells = cells_in(lower_case(line), ",;\t");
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

Row row_by_columns(const std::string& line, const std::vector<std::size_t>& columns) {
  Words cells = cells_in(line, ",;\t");
  cells.resize(std::max(cells.size(), std::ranges::max(columns) + 1));
  Row row{.name = cells[columns[3]], .is_verbatim = true};
  for (std::size_t channel = 0; channel < 3; ++channel) {
    if (const auto level = whole_number_in(cells[columns[channel]])) row.colour.push_back(*level);
  }
  return row;
}

// The colour is the last three numbers in a row, and the name is all that stands around it.
Row row_in(std::string_view line) {
  Row row;
  std::vector<std::int64_t> numbers;
  std::vector<std::size_t> starts;
  for (std::size_t at = line.find_first_not_of(kBetween), end = 0; at != std::string::npos;
       at = line.find_first_not_of(kBetween, end)) {
    end = std::min(line.find_first_of(kBetween, at), line.size());
    const std::optional<std::int64_t> number = whole_number_in(line.substr(at, end - at));
    if (!number) numbers.clear();
    if (number) numbers.push_back(*number);
    starts.push_back(at);
    if (numbers.size() < 3) continue;
    const std::string_view before = line.substr(0, starts[starts.size() - 3]);
    // CVAT has name:colour:parts:actions.
    const bool is_cvat = before.ends_with(':') && line.substr(end).starts_with(':');
    const std::string first = stripped(before, " \t,;\"", " \t,;:\"([");
    const std::string last = is_cvat ? "" : stripped(line.substr(end), " \t,;:\")]", " \t,;:\"");
    row = {std::string(trimmed(fmt::format("{} {}", first, last))),
           {numbers.end() - 3, numbers.end()},
           is_cvat};
    if (is_cvat) break;
  }
  return row;
}

// A number before or after every name is the class's own, unless names need it to differ.
void drop_numbers(Words& names) {
  constexpr std::string_view kEnds = " \t,;:\"";
  for (const bool in_front : {true, false}) {
    Words rests;
    for (const std::string& name : names) {
      const std::size_t cut = in_front ? name.find_first_of(kEnds) : name.find_last_of(kEnds);
      if (cut == std::string::npos ||
          !whole_number_in(in_front ? name.substr(0, cut) : name.substr(cut + 1)))
        break;
      rests.push_back(stripped(in_front ? name.substr(cut) : name.substr(0, cut), kEnds, kEnds));
    }
    if (std::set(rests.begin(), rests.end()).size() == names.size()) names = rests;
  }
}

}  // namespace

ClassTable ClassTable::read(const fs::path& path) {
  const std::string text = read_text(path, "class list");
  ClassTable table;
  std::vector<std::size_t> columns;
  bool is_verbatim = false;
  std::int64_t number = 0;
  for (const std::string& line : split(text, text.find('\n') == std::string::npos ? "\r" : "\n")) {
    ++number;
    if (line.starts_with('#') || line.find_first_not_of(kBetween) == std::string::npos) continue;
    const auto [name, rgb, verbatim] =
        columns.empty() ? row_in(line) : row_by_columns(line, columns);
    if (rgb.size() < 3 && table.names.empty() && columns.empty()) {
      columns = columns_named_in(line);
      continue;
    }
    const auto is_level = [](std::int64_t level) { return level >= 0 && level <= 255; };
    if (rgb.size() < 3 || !std::ranges::all_of(rgb, is_level))
      refuse_label(path, number, "a class needs its colour, as three numbers from 0 to 255");
    table.colours.push_back(static_cast<std::uint32_t>(rgb[0] << 16U | rgb[1] << 8U | rgb[2]));
    table.names.push_back(name.empty() ? std::to_string(table.names.size()) : name);
    is_verbatim |= verbatim;
  }
  if (!is_verbatim) drop_numbers(table.names);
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
