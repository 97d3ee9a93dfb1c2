#include "bitflock/data/label_columns.h"

#include <fmt/ranges.h>

#include "bitflock/base/error.h"
#include "bitflock/base/text.h"
#include "bitflock/data/class_folders.h"
#include "bitflock/data/csv.h"

namespace bitflock {
namespace {

using Words = std::vector<std::string>;
using IsImage = std::function<bool(const std::string&)>;

// Between blanks, a file's name ends with its extension, and a class's with the next number.
Words cells_between_blanks(const std::string& line) {
  Words words = split(line, " \t");
  std::erase(words, "");
  const auto last = std::ranges::find_if(words, has_image_extension);
  if (last == words.end()) return words;
  const auto rest = last + 1;
  const auto end = rest == words.end() ? rest : std::find_if(rest + 1, words.end(), [](auto& word) {
    return number_in(word).has_value();
  });
  return {fmt::to_string(fmt::join(words.begin(), rest, " ")),
          fmt::to_string(fmt::join(rest, end, " "))};
}

std::vector<CsvRow> table_in(std::string_view bytes) {
  std::vector<CsvRow> rows = rows_in(decode_text(bytes));
  for (CsvRow& row : rows) {
    if (row.cells.size() == 1) row.cells = cells_between_blanks(row.cells[0]);
  }
  return rows;
}

std::string plain(const std::string& heading) {
  std::string word = lower_case(heading);
  std::erase_if(word, [](char letter) { return letter == '_' || letter == ' '; });
  return word;
}

class Table {
 public:
  /// Keeps the rows from the first image on. The one before them has the columns' names.
  Table(std::vector<CsvRow> rows, const IsImage& is_image, std::size_t images) {
    std::map<std::size_t, std::size_t> hits;
    for (const CsvRow& row : rows) {
      for (std::size_t column = 0; column < row.cells.size(); ++column) {
        // Any column of numbers may seem to name the images, such as pandas' index.
        if (is_image(row.cells[column]) && (!number_in(row.cells[column]) || is_id(rows, column)))
          ++hits[column];
      }
    }
    if (hits.empty()) return;
    image_ = std::ranges::max_element(hits, {}, [](const auto& hit) { return hit.second; })->first;
    if (2 * hits[image_] < std::min(rows.size() - 1, images)) return;
    const auto first = std::ranges::find_if(rows, [&](const CsvRow& row) {
      return image_ < row.cells.size() &&
             (has_image_extension(row.cells[image_]) || is_image(row.cells[image_]));
    });
    if (first != rows.begin() && std::prev(first)->cells.size() >= first->cells.size())
      headings_ = std::prev(first)->cells;
    width_ = std::max(headings_.size(), first->cells.size());
    rows_.assign(first, rows.end());
    for (CsvRow& row : rows_) row.cells.resize(width_);
  }

  [[nodiscard]] std::vector<LabelRow> read(const fs::path& file,
                                           const std::set<std::string>& classes) const {
    const auto split = headed({"split", "set", "subset", "dataset", "partition"});
    std::vector<std::size_t> others;
    for (std::size_t column = 0; column < width_; ++column) {
      if (column != image_ && column != split && values_in(column).size() > 1 &&
          (headings_.empty() || !headings_[column].empty()))
        others.push_back(column);
    }
    const auto label = label_column(others, classes);
    const bool one_hot = !label && is_one_hot(others);
    if (!label && !one_hot && std::ranges::any_of(others, [&](auto any) { return repeats(any); }))
      throw InputError(
          "'{}' lists the images, but it is unclear which column has their class; "
          "call that one 'label' in the first row",
          file.string());
    std::vector<LabelRow> found;
    for (const auto& [line, cells] : rows_) {
      LabelRow& row = found.emplace_back(line, cells[image_], label ? cells[*label] : "",
                                         split ? std::string(split_meant(cells[*split])) : "");
      // As ImageNet has them on Kaggle, each with a box.
      if (label && label == headed({"predictionstring"}))
        row.label = row.label.substr(0, row.label.find(' '));
      if (row.label == "-1") row.label.clear();
      for (std::size_t column = 0; one_hot && column < width_; ++column) {
        if (column != image_ && number_in(cells[column]) == 1 && !headings_[column].empty())
          found.push_back({line, cells[image_], headings_[column], found.back().split});
      }
    }
    return found;
  }

 private:
  static bool is_id(const std::vector<CsvRow>& rows, std::size_t column) {
    if (column >= rows[0].cells.size()) return false;
    const std::string word = plain(rows[0].cells[column]);
    return word == "id" || word == "name" || word.starts_with("im") || word.starts_with("file");
  }

  [[nodiscard]] std::optional<std::size_t> headed(const Words& names) const {
    for (const std::string& name : names) {
      const auto found = std::ranges::find(headings_, name, plain);
      if (found != headings_.end() && std::cmp_not_equal(found - headings_.begin(), image_))
        return found - headings_.begin();
    }
    return std::nullopt;
  }

  [[nodiscard]] std::set<std::string> values_in(std::size_t column) const {
    std::set<std::string> values;
    for (const CsvRow& row : rows_) values.insert(row.cells[column]);
    return values;
  }

  // As classes do, and captions, addresses and checksums do not.
  [[nodiscard]] bool repeats(std::size_t column) const {
    return 4 * values_in(column).size() <= 3 * rows_.size();
  }

  [[nodiscard]] std::optional<std::size_t> label_column(
      const std::vector<std::size_t>& others, const std::set<std::string>& classes) const {
    for (const std::size_t column : others) {
      if (std::ranges::includes(classes, values_in(column))) return column;
    }
    if (const auto named = headed({"label", "labels", "class", "classname", "category", "classid",
                                   "labelid", "categoryid", "target", "predictionstring"}))
      return named;
    const bool follows_image = headings_.empty() && !others.empty() && others[0] == image_ + 1;
    if (others.size() != 1 && !follows_image) return std::nullopt;
    const std::string& first = rows_[0].cells[others[0]];
    return repeats(others[0]) || (headings_.empty() && whole_number_in(first))
               ? std::optional(others[0])
               : std::nullopt;
  }

  [[nodiscard]] bool is_one_hot(const std::vector<std::size_t>& columns) const {
    return !headings_.empty() && columns.size() > 1 &&
           std::ranges::all_of(columns, [&](std::size_t column) {
             return std::ranges::all_of(values_in(column), [](const std::string& value) {
               return number_in(value) == 0 || number_in(value) == 1;
             });
           });
  }

  std::vector<CsvRow> rows_;
  Words headings_;
  std::size_t width_ = 0;
  std::size_t image_ = 0;
};

}  // namespace

std::vector<LabelRow> read_label_rows(const fs::path& file, const IsImage& is_image,
                                      std::size_t images, const std::set<std::string>& classes) {
  // A large table of something else is not read to its end.
  constexpr std::uint64_t kStart = 1 << 20;
  const auto names_image = [&](const CsvRow& row) {
    return std::ranges::any_of(row.cells, [&](const std::string& cell) {
      return has_image_extension(cell) || is_image(cell);
    });
  };
  if (size_of_file(file, "table") > kStart &&
      std::ranges::none_of(table_in(read_file_part(file, "table", 0, kStart)), names_image))
    return {};
  return Table(table_in(read_file(file, "table")), is_image, images).read(file, classes);
}

}  // namespace bitflock
